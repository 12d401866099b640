load("//tools:rules.bzl", "shoal_library")

package(default_visibility = [
    "//backend/cuda:__pkg__",
    "//tests:__subpackages__",
])

shoal_library(
    name = "calls",
    srcs = ["calls.cc"],
    hdrs = ["calls.h"],
    deps = [
        ":connection",
        "//allocator",
        "//base:status",
        "//collectives:call",
        "//collectives:message",
        "//stream",
        "//stream:copy",
        "@absl",
    ],
)

shoal_library(
    name = "connection",
    srcs = ["connection.cc"],
    hdrs = ["connection.h"],
    deps = [
        ":library",
        "//base:deadline",
        "//base:status",
        "//base:wire",
        "//cuda:gpu",
        "//rendezvous",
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
