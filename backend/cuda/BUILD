load("//tools:rules.bzl", "shoal_library")

package(default_visibility = [
    "//backend/torch:__pkg__",
    "//tests:__subpackages__",
])

shoal_library(
    name = "cuda_group",
    srcs = ["cuda_group.cc"],
    hdrs = ["cuda_group.h"],
    visibility = ["//visibility:public"],
    deps = [
        ":cuda_engine",
        "//backend:engine",
        "//backend:process_group",
        "//base:settings",
        "//base:status",
        "//collectives:message",
        "//stream",
        "@absl",
    ],
)

shoal_library(
    name = "directory",
    srcs = ["directory.cc"],
    hdrs = ["directory.h"],
    deps = [
        "//base:gpu_index",
        "//base:poll",
        "//base:settings",
        "//base:status",
        "//base:wire",
        "//collectives/group:group_context",
        "//cuda:gpu",
        "//rendezvous:store",
        "@absl",
    ],
)

shoal_library(
    name = "watchdog",
    srcs = ["watchdog.cc"],
    hdrs = ["watchdog.h"],
    deps = [
        "//base:deadline",
        "//base:failure",
        "//base:interrupt",
        "//base:status",
        "//base:thread",
        "//collectives:device_communicator",
        "//collectives/group:group_context",
        "//stream:event",
        "@absl",
    ],
)

shoal_library(
    name = "route_choice",
    hdrs = ["route_choice.h"],
    deps = [
        "//collectives:dtype",
        "//collectives:operation",
        "//collectives:reduction",
        "//collectives:route",
        "//collectives/cuda_ipc:ipc_communicator",
    ],
)

shoal_library(
    name = "agreement",
    srcs = ["agreement.cc"],
    hdrs = ["agreement.h"],
    deps = [
        ":route_choice",
        "//backend:engine",
        "//base:failure",
        "//base:status",
        "//collectives:call",
        "//collectives:communicator",
        "//collectives:device_communicator",
        "//collectives:message",
        "//collectives:signature",
        "//collectives/group:group_context",
        "//collectives/nccl:nccl_communicator",
        "@absl",
    ],
)

shoal_library(
    name = "staging",
    srcs = ["staging.cc"],
    hdrs = ["staging.h"],
    deps = [
        "//allocator",
        "//allocator:block",
        "//backend:engine",
        "//base:status",
        "//collectives:device_communicator",
        "//stream",
        "//stream:copy",
        "@absl",
    ],
)

shoal_library(
    name = "cuda_engine",
    srcs = ["cuda_engine.cc"],
    hdrs = ["cuda_engine.h"],
    visibility = [
        "//backend/torch:__pkg__",
        "//benchmarks:__pkg__",
        "//tests:__subpackages__",
    ],
    deps = [
        ":agreement",
        ":directory",
        ":route_choice",
        ":staging",
        ":watchdog",
        "//allocator",
        "//backend:engine",
        "//backend:process_group",
        "//base:interrupt",
        "//base:settings",
        "//base:status",
        "//collectives:device_communicator",
        "//collectives:message",
        "//collectives/cuda_ipc:ipc_communicator",
        "//collectives/group:group_context",
        "//collectives/nccl:nccl_communicator",
        "//rendezvous:store",
        "@absl",
    ],
)

shoal_library(
    name = "call_signer",
    srcs = ["call_signer.cc"],
    hdrs = ["call_signer.h"],
    deps = [
        "//collectives:operation",
        "//collectives:signature",
        "@absl",
    ],
)

shoal_library(
    name = "call_comparison",
    srcs = ["call_comparison.cc"],
    hdrs = ["call_comparison.h"],
    deps = [
        ":call_signer",
        "//base:deadline",
        "//base:failure",
        "//collectives/group:call_record",
        "//rendezvous:rank_names",
        "@absl",
    ],
)

shoal_library(
    name = "call_watcher",
    srcs = ["call_watcher.cc"],
    hdrs = ["call_watcher.h"],
    deps = [
        ":call_comparison",
        ":call_signer",
        "//base:deadline",
        "//base:failure",
        "//base:fork",
        "//base:settings",
        "//base:status",
        "//base:thread",
        "//base:wire",
        "//collectives/group:call_record",
        "//collectives/group:failure_detector",
        "//collectives/group:group_context",
        "@absl",
    ],
)
