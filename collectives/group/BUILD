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
        "//base:event_count",
        "//base:thread",
    ],
)

shoal_library(
    name = "call_record",
    srcs = ["call_record.cc"],
    hdrs = ["call_record.h"],
    visibility = [
        "//backend:__subpackages__",
        "//benchmarks:__pkg__",
        "//collectives:__subpackages__",
        "//tests:__subpackages__",
    ],
    deps = [
        ":record_layout",
        ":record_memory",
        "//base:deadline",
        "//base:fork",
        "//base:thread",
        "//collectives:buffer",
        "//collectives:call",
        "//collectives:route",
        "//collectives:signature",
        "//collectives:topology",
        "//collectives:transfer",
        "@absl",
    ],
)

shoal_library(
    name = "core_share",
    srcs = ["core_share.cc"],
    hdrs = ["core_share.h"],
    deps = [
        "//base:cpus",
        "//base:fork",
        "@absl",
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
    srcs = [
        "group_context.cc",
        "long_wait.cc",
    ],
    hdrs = [
        "group_context.h",
        "long_wait.h",
    ],
    deps = [
        ":call_record",
        ":failure_detector",
        "//base:deadline",
        "//base:failure",
        "//base:poll",
        "//base:settings",
        "//base:status",
        "//base:token",
        "//collectives:signature",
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
        ":core_share",
        ":layout",
        ":record_memory",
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

shoal_library(
    name = "record_layout",
    hdrs = ["record_layout.h"],
)

shoal_library(
    name = "record_memory",
    srcs = ["record_memory.cc"],
    hdrs = ["record_memory.h"],
    deps = [
        ":record_layout",
        "//base:fork",
        "//base:mapping",
        "//base:status",
        "//base:token",
        "//collectives:dtype",
        "//collectives:operation",
        "//collectives:reduction",
        "//collectives:route",
        "//collectives:signature",
        "//collectives:topology",
        "//ipc:shared_memory",
        "//rendezvous:rank_names",
        "@absl",
    ],
)
