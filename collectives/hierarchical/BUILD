load("//tools:rules.bzl", "shoal_library")

package(default_visibility = [
    "//backend:__pkg__",
    "//tests:__subpackages__",
])

shoal_library(
    name = "copy_flows",
    srcs = ["copy_flows.cc"],
    hdrs = ["copy_flows.h"],
    deps = [
        ":links",
        ":pipeline",
        "//base:status",
        "//collectives:call",
        "@absl",
    ],
)

shoal_library(
    name = "hierarchical_communicator",
    srcs = ["hierarchical_communicator.cc"],
    hdrs = ["hierarchical_communicator.h"],
    deps = [
        ":copy_flows",
        ":links",
        ":pairwise_exchange",
        ":pipeline",
        ":reduction_flow",
        ":signature_exchange",
        ":split_reducer",
        ":tuning",
        "//base:status",
        "//collectives:communicator",
        "//collectives:signature",
        "//collectives/gloo:network",
        "//collectives/group:failure_detector",
        "//collectives/group:group_context",
        "//collectives/shm:tuning",
    ],
)

shoal_library(
    name = "links",
    srcs = ["links.cc"],
    hdrs = ["links.h"],
    deps = [
        ":scratch",
        "//base:deadline",
        "//base:interrupt",
        "//base:status",
        "//collectives:collective",
        "//collectives:communicator",
        "//collectives:topology",
        "//collectives/gloo:network",
        "//collectives/group:failure_detector",
        "//collectives/group:group_context",
        "//collectives/net:request",
        "//collectives/shm:shm_communicator",
        "//collectives/shm:tuning",
        "@absl",
    ],
)

shoal_library(
    name = "pairwise_exchange",
    srcs = ["pairwise_exchange.cc"],
    hdrs = ["pairwise_exchange.h"],
    deps = [
        ":links",
        ":scratch",
        "//base:status",
        "//collectives:call",
        "//collectives/net:request",
        "@absl",
    ],
)

shoal_library(
    name = "pipeline",
    hdrs = ["pipeline.h"],
    deps = [
        ":links",
        ":scratch",
        "//base:status",
        "//collectives/net:request",
        "@absl",
    ],
)

shoal_library(
    name = "reduction_flow",
    srcs = ["reduction_flow.cc"],
    hdrs = ["reduction_flow.h"],
    deps = [
        ":links",
        ":pipeline",
        ":split_reducer",
        "//base:status",
        "//collectives:call",
        "@absl",
    ],
)

shoal_library(
    name = "scratch",
    hdrs = ["scratch.h"],
    deps = ["//collectives:call"],
)

shoal_library(
    name = "split_reducer",
    srcs = ["split_reducer.cc"],
    hdrs = ["split_reducer.h"],
    deps = [
        ":links",
        ":scratch",
        "//base:status",
        "//collectives:call",
        "//collectives/reduce",
        "@absl",
    ],
)

shoal_library(
    name = "tuning",
    hdrs = ["tuning.h"],
)

shoal_library(
    name = "signature_exchange",
    srcs = ["signature_exchange.cc"],
    hdrs = ["signature_exchange.h"],
    deps = [
        ":links",
        ":scratch",
        ":split_reducer",
        "//base:status",
        "//collectives:call",
        "//collectives:overlap",
        "//collectives:signature",
        "//collectives/net:request",
        "@absl",
    ],
)
