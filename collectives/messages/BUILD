load("//tools:rules.bzl", "shoal_library")

package(default_visibility = [
    "//backend:__subpackages__",
    "//collectives:__subpackages__",
    "//tests:__subpackages__",
])

shoal_library(
    name = "active_peers",
    hdrs = ["active_peers.h"],
    deps = [
        "//collectives:topology",
        "//collectives/group:group_segment",
    ],
)

shoal_library(
    name = "channel",
    hdrs = ["channel.h"],
    deps = [
        "//collectives:call",
        "//collectives:dtype",
        "@absl",
    ],
)

shoal_library(
    name = "message_matcher",
    srcs = [
        "message_matcher.cc",
        "pending_transfers.cc",
        "send_cycles.cc",
    ],
    hdrs = ["message_matcher.h"],
    deps = [
        ":active_peers",
        ":channel",
        "//base:failure",
        "//base:status",
        "//collectives:transfer",
        "//collectives/group:failure_detector",
        "//collectives/group:group_context",
        "//collectives/group:group_segment",
        "@absl",
    ],
)

shoal_library(
    name = "network_channel",
    srcs = ["network_channel.cc"],
    hdrs = ["network_channel.h"],
    deps = [
        ":channel",
        "//base:thread",
        "//base:wire",
        "//collectives/gloo:network",
        "//collectives/group:failure_detector",
        "//collectives/group:group_context",
        "//collectives/net:request",
        "@absl",
    ],
)

shoal_library(
    name = "progress_engine",
    srcs = ["progress_engine.cc"],
    hdrs = ["progress_engine.h"],
    deps = [
        ":message_matcher",
        ":network_channel",
        ":shm_channel",
        "//base:deadline",
        "//base:interrupt",
        "//base:status",
        "//base:thread",
        "//collectives:transfer",
        "//collectives/gloo:network",
        "//collectives/group:backoff",
        "//collectives/group:failure_detector",
        "//collectives/group:group_context",
        "//collectives/shm:tuning",
        "@absl",
    ],
)

shoal_library(
    name = "shm_channel",
    srcs = ["shm_channel.cc"],
    hdrs = ["shm_channel.h"],
    deps = [
        ":channel",
        "//base:status",
        "//collectives/group:group_segment",
        "//collectives/shm:copy",
        "//collectives/shm:tuning",
    ],
)
