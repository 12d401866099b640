# The implementation of include/shoal, on top of the core. `//...` leaves it out: `make test-install`
# tests it as it is installed.

load("//tools:rules.bzl", "shoal_library")

package(default_visibility = [
    "//:__pkg__",
    "//backend/package:__pkg__",
])

shoal_library(
    name = "api",
    srcs = [
        "cuda_group.cc",
        "memory.cc",
        "process_group.cc",
        "store.cc",
        "stream.cc",
    ],
    tags = ["manual"],
    deps = [
        ":conversions",
        "//allocator",
        "//backend/cuda:cuda_group",
        "//rendezvous:file_store",
        "//stream:copy",
    ],
)

shoal_library(
    name = "conversions",
    srcs = ["conversions.cc"],
    hdrs = ["conversions.h"],
    tags = ["manual"],
    deps = [
        "//allocator:memory",
        "//backend:process_group",
        "//base:failure",
        "//include:headers",
        "//stream",
        "@absl",
    ],
)

shoal_library(
    name = "gloo",
    srcs = ["gloo.cc"],
    tags = ["manual"],
    deps = [
        ":conversions",
        "//collectives/gloo:gloo_network",
    ],
)
