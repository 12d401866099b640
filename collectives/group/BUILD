load("//tools:rules.bzl", "shoal_library")

package(default_visibility = [
    "//backend:__subpackages__",
    "//collectives:__subpackages__",
    "//tests:__subpackages__",
])

shoal_library(
    name = "backoff",
    hdrs = ["backoff.h"],
    deps = [
        ":group_segment",
        "//base:deadline",
        "//base:thread",
    ],
)

shoal_library(
    name = "failure_detector",
    srcs = ["failure_detector.cc"],
    hdrs = ["failure_detector.h"],
    deps = [
        ":group_segment",
        "//base:failure",
        "//collectives:topology",
        "//collectives/net:control_connections",
        "@absl",
    ],
)

shoal_library(
    name = "group_context",
    srcs = ["group_context.cc"],
    hdrs = ["group_context.h"],
    deps = [
        ":failure_detector",
        "//base:deadline",
        "//base:failure",
        "//base:poll",
        "//base:status",
        "//base:token",
        "//collectives:topology",
        "//rendezvous:rank_names",
        "@absl",
    ],
)

shoal_library(
    name = "group_segment",
    srcs = ["group_segment.cc"],
    hdrs = ["group_segment.h"],
    deps = [
        ":layout",
        "//base:cpus",
        "//base:fork",
        "//base:status",
        "//base:wire",
        "//ipc:endpoint",
        "//ipc:shared_memory",
        "//rendezvous",
        "//rendezvous:rank_names",
        "@absl",
    ],
)

shoal_library(
    name = "layout",
    hdrs = ["layout.h"],
    deps = [
        "//base:event_count",
        "//base:token",
        "//collectives:overlap",
        "//collectives:signature",
    ],
)
