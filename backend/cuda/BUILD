load("//tools:rules.bzl", "shoal_library")

package(default_visibility = [
    "//backend/torch:__pkg__",
    "//tests:__subpackages__",
])

shoal_library(
    name = "agreement",
    srcs = ["agreement.cc"],
    hdrs = ["agreement.h"],
    deps = [
        "//backend:process_group",
        "//base:status",
        "//collectives:call",
        "//collectives:message",
        "//collectives:signature",
        "//collectives/group:group_context",
        "//collectives/nccl:calls",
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
    ],
    deps = [
        ":agreement",
        ":routes",
        ":staging",
        ":watchdog",
        "//allocator",
        "//backend:process_group",
        "//backend:traffic",
        "//base:interrupt",
        "//base:status",
        "//collectives:call",
        "//collectives:message",
        "//collectives/group:group_context",
        "//collectives/nccl:calls",
        "@absl",
    ],
)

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
        "//base:poll",
        "//base:status",
        "//base:wire",
        "//collectives/group:group_context",
        "//cuda:gpu",
        "//rendezvous:store",
        "@absl",
    ],
)

shoal_library(
    name = "routes",
    srcs = ["routes.cc"],
    hdrs = ["routes.h"],
    deps = [
        "//backend:process_group",
        "//base:interrupt",
        "//base:settings",
        "//base:status",
        "//base:wire",
        "//collectives/cuda_ipc:launcher",
        "//collectives/cuda_ipc:self_check",
        "//collectives/group:group_context",
        "//collectives/nccl:connection",
        "//rendezvous",
        "//stream",
        "@absl",
    ],
)

shoal_library(
    name = "staging",
    srcs = ["staging.cc"],
    hdrs = ["staging.h"],
    deps = [
        "//allocator",
        "//backend:process_group",
        "//base:status",
        "//collectives:call",
        "//collectives:message",
        "//stream",
        "//stream:copy",
        "@absl",
    ],
)

shoal_library(
    name = "watchdog",
    srcs = ["watchdog.cc"],
    hdrs = ["watchdog.h"],
    deps = [
        ":routes",
        "//base:deadline",
        "//base:interrupt",
        "//base:status",
        "//base:thread",
        "//collectives/group:group_context",
        "//stream:event",
        "@absl",
    ],
)
