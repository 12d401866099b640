load("//tools:rules.bzl", "shoal_library")

package(default_visibility = [
    "//backend/cuda:__pkg__",
    "//benchmarks:__pkg__",
    "//tests:__subpackages__",
])

shoal_library(
    name = "connection",
    srcs = ["connection.cc"],
    hdrs = ["connection.h"],
    deps = [
        ":library",
        "//base:deadline",
        "//base:status",
        "//cuda:gpu",
        "@absl",
    ],
)

shoal_library(
    name = "library",
    srcs = ["library.cc"],
    hdrs = ["library.h"],
    deps = [
        "//base:library",
        "//base:status",
        "@absl",
    ],
)

shoal_library(
    name = "nccl_communicator",
    srcs = ["nccl_communicator.cc"],
    hdrs = ["nccl_communicator.h"],
    deps = [
        ":connection",
        "//allocator",
        "//base:interrupt",
        "//base:status",
        "//collectives:call",
        "//collectives:communicator",
        "//collectives:device_communicator",
        "//collectives/group:group_context",
        "//stream",
        "//stream:copy",
        "@absl",
    ],
)
