load("//tools:rules.bzl", "shoal_library")

package(default_visibility = [
    "//backend:__subpackages__",
    "//tests:__subpackages__",
])

shoal_library(
    name = "broadcast_log",
    srcs = ["broadcast_log.cc"],
    hdrs = ["broadcast_log.h"],
    deps = [
        "//base:status",
        "//collectives:topology",
        "//collectives/group:failure_detector",
        "//collectives/group:layout",
        "@absl",
    ],
)

shoal_library(
    name = "survivor_agreement",
    srcs = ["survivor_agreement.cc"],
    hdrs = ["survivor_agreement.h"],
    deps = [
        ":broadcast_log",
        "//base:deadline",
        "//base:failure",
        "//base:poll",
        "//base:status",
        "//base:wire",
        "//collectives:signature",
        "//collectives/group:failure_detector",
        "//collectives/group:group_context",
        "//collectives/group:group_segment",
        "//rendezvous:rank_names",
        "//rendezvous:store",
        "@absl",
    ],
)
