load("//tools:rules.bzl", "shoal_library")

package(default_visibility = [
    "//backend:__subpackages__",
    "//collectives:__subpackages__",
    "//tests:__subpackages__",
])

shoal_library(
    name = "dtype",
    hdrs = ["dtype.h"],
)

shoal_library(
    name = "reduction",
    hdrs = ["reduction.h"],
)

shoal_library(
    name = "buffer",
    hdrs = ["buffer.h"],
    deps = [
        ":dtype",
        "@absl",
    ],
)

shoal_library(
    name = "operation",
    hdrs = ["operation.h"],
)

shoal_library(
    name = "collective",
    hdrs = [
        "collective.h",
        "executor.h",
    ],
    deps = [
        ":buffer",
        ":operation",
        ":reduction",
        "//base:deadline",
        "@absl",
    ],
)

shoal_library(
    name = "call",
    srcs = ["call.cc"],
    hdrs = ["call.h"],
    deps = [
        ":collective",
        "//base:deadline",
        "//collectives/reduce",
        "@absl",
    ],
)

shoal_library(
    name = "signature",
    srcs = ["signature.cc"],
    hdrs = ["signature.h"],
    deps = [
        ":call",
        "//base:failure",
        "//base:status",
        "//rendezvous:rank_names",
        "@absl",
    ],
)

shoal_library(
    name = "transfer",
    hdrs = ["transfer.h"],
    deps = [
        ":buffer",
        ":operation",
        "//base:completion",
        "//base:deadline",
    ],
)

shoal_library(
    name = "route",
    hdrs = ["route.h"],
)

shoal_library(
    name = "communicator",
    hdrs = ["communicator.h"],
    deps = [
        ":call",
        ":route",
        "@absl",
    ],
)

shoal_library(
    name = "message",
    hdrs = ["message.h"],
    visibility = ["//visibility:public"],
    deps = [":buffer"],
)

shoal_library(
    name = "overlap",
    srcs = ["overlap.cc"],
    hdrs = ["overlap.h"],
    deps = [
        ":call",
        "//allocator:placement",
        "//base:failure",
        "//base:status",
        "//rendezvous:rank_names",
        "@absl",
    ],
)

shoal_library(
    name = "topology",
    hdrs = ["topology.h"],
    deps = ["@absl"],
)

shoal_library(
    name = "device_communicator",
    hdrs = ["device_communicator.h"],
    deps = [
        ":call",
        ":communicator",
        ":message",
        "//stream",
        "@absl",
    ],
)
