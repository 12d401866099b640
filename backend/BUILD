load("//tools:rules.bzl", "shoal_library")

package(default_visibility = [
    "//backend:__subpackages__",
    "//tests:__subpackages__",
])

shoal_library(
    name = "sequencer",
    srcs = ["sequencer.cc"],
    hdrs = ["sequencer.h"],
    deps = [
        "//base:completion",
        "//base:status",
        "//base:thread",
        "@absl",
    ],
)

shoal_library(
    name = "reservation",
    hdrs = ["reservation.h"],
    deps = [
        ":sequencer",
        "//base:fork",
        "@absl",
    ],
)

shoal_library(
    name = "routing",
    srcs = ["routing.cc"],
    hdrs = ["routing.h"],
    deps = [
        ":join_overrides",
        "//base:deadline",
        "//base:failure",
        "//base:settings",
        "//base:status",
        "//base:wire",
        "//collectives:communicator",
        "//collectives/gloo:network",
        "//collectives/group:failure_detector",
        "//collectives/group:group_context",
        "//collectives/hierarchical:hierarchical_communicator",
        "//collectives/messages:progress_engine",
        "//collectives/net:connect",
        "//collectives/shm:shm_communicator",
        "//ipc:shared_memory",
        "//rendezvous",
        "//rendezvous:machines",
        "//rendezvous:rank_names",
        "//rendezvous:store",
        "@absl",
    ],
)

shoal_library(
    name = "traffic",
    hdrs = ["traffic.h"],
    deps = [
        "//collectives:operation",
        "//collectives:route",
    ],
)

shoal_library(
    name = "process_group",
    srcs = [
        "process_group.cc",
        "shrinker.cc",
    ],
    hdrs = [
        "process_group.h",
        "shrinker.h",
    ],
    visibility = ["//visibility:public"],
    deps = [
        ":engine",
        ":join_overrides",
        ":reservation",
        ":routing",
        ":traffic",
        "//allocator",
        "//base:deadline",
        "//base:failure",
        "//base:fork",
        "//base:status",
        "//collectives:collective",
        "//collectives:transfer",
        "//collectives/gloo:network",
        "//collectives/group:group_context",
        "//collectives/shrink:survivor_agreement",
        "//rendezvous:store",
        "@absl",
    ],
)

# Work and Engine refer to each other.
shoal_library(
    name = "engine",
    srcs = [
        "engine.cc",
        "work.cc",
    ],
    hdrs = [
        "engine.h",
        "work.h",
    ],
    deps = [
        ":routing",
        ":sequencer",
        ":traffic",
        "//allocator",
        "//base:callbacks",
        "//base:completion",
        "//base:deadline",
        "//base:failure",
        "//base:fork",
        "//base:interrupt",
        "//base:settings",
        "//base:status",
        "//collectives:call",
        "//collectives:collective",
        "//collectives:communicator",
        "//collectives:transfer",
        "//stream",
        "//stream:event",
        "@absl",
    ],
)

shoal_library(
    name = "join_overrides",
    hdrs = ["join_overrides.h"],
    deps = [
        "//collectives/hierarchical:tuning",
        "//collectives/shm:tuning",
    ],
)
