load("//tools:rules.bzl", "shoal_library")

package(default_visibility = [
    "//collectives/cuda_ipc:__pkg__",
    "//tests:__subpackages__",
])

shoal_library(
    name = "allocator",
    srcs = ["allocator.cc"],
    hdrs = ["allocator.h"],
    visibility = ["//visibility:public"],
    deps = [
        ":block",
        ":block_table",
        ":ledger",
        ":memory",
        ":segment",
        ":stats",
        ":ticket",
        "//base:deadline",
        "//base:interrupt",
        "//base:status",
        "//cuda:gpu",
        "//ipc:endpoint",
        "//stream",
        "@absl",
    ],
)

shoal_library(
    name = "attachments",
    srcs = ["attachments.cc"],
    hdrs = ["attachments.h"],
    deps = [
        ":segment",
        "//base:token",
        "@absl",
    ],
)

shoal_library(
    name = "available_memory",
    srcs = ["available_memory.cc"],
    hdrs = ["available_memory.h"],
    deps = [
        "//base:unique_fd",
        "@absl",
    ],
)

shoal_library(
    name = "block",
    hdrs = ["block.h"],
    visibility = ["//visibility:public"],
    deps = ["//base:gpu_index"],
)

shoal_library(
    name = "block_table",
    srcs = [
        "block_table.cc",
        "block_table_fork.cc",
    ],
    hdrs = ["block_table.h"],
    deps = [
        ":attachments",
        ":block",
        ":handoffs",
        ":heap",
        ":memory",
        ":segment",
        ":stats",
        ":ticket",
        "//base:deadline",
        "//base:fork",
        "//base:status",
        "//base:thread",
        "//base:unique_fd",
        "//cuda:gpu",
        "//ipc:shared_memory",
        "//stream",
        "@absl",
    ],
)

shoal_library(
    name = "free_ranges",
    srcs = ["free_ranges.cc"],
    hdrs = ["free_ranges.h"],
)

shoal_library(
    name = "heap",
    srcs = ["heap.cc"],
    hdrs = ["heap.h"],
    deps = [
        ":available_memory",
        ":memory",
        ":pool",
        ":segment",
        ":stats",
        "//base:status",
        "//base:token",
        "@absl",
    ],
)

shoal_library(
    name = "ledger",
    srcs = ["ledger.cc"],
    hdrs = ["ledger.h"],
    deps = [
        "//base:status",
        "//ipc:shared_memory",
        "@absl",
    ],
)

shoal_library(
    name = "placement",
    srcs = ["placement.cc"],
    hdrs = ["placement.h"],
    visibility = [
        "//backend:__subpackages__",
        "//collectives:__subpackages__",
        "//tests:__subpackages__",
    ],
    deps = [
        ":block_table",
        "//base:deadline",
        "//base:status",
        "//base:token",
        "//ipc:endpoint",
        "@absl",
    ],
)

shoal_library(
    name = "pool",
    srcs = ["pool.cc"],
    hdrs = ["pool.h"],
    deps = [
        ":free_ranges",
        ":memory",
        ":segment",
        "//base:status",
        "@absl",
    ],
)

shoal_library(
    name = "segment",
    srcs = ["segment.cc"],
    hdrs = ["segment.h"],
    deps = [
        ":cuda_memory",
        ":ledger",
        ":memory",
        "//base:fork",
        "//base:status",
        "//base:token",
        "//ipc:endpoint",
        "//ipc:shared_memory",
        "@absl",
    ],
)

shoal_library(
    name = "stats",
    hdrs = ["stats.h"],
    visibility = ["//visibility:public"],
)

shoal_library(
    name = "ticket",
    srcs = ["ticket.cc"],
    hdrs = ["ticket.h"],
    deps = [
        ":ledger",
        "//base:token",
        "//base:wire",
        "//cuda:driver",
        "//ipc:endpoint",
        "@absl",
    ],
)

shoal_library(
    name = "cuda_memory",
    srcs = ["cuda_memory.cc"],
    hdrs = ["cuda_memory.h"],
    deps = [
        "//base:status",
        "//cuda:gpu",
        "@absl",
    ],
)

shoal_library(
    name = "handoffs",
    srcs = ["handoffs.cc"],
    hdrs = ["handoffs.h"],
    deps = [
        ":ledger",
        ":segment",
        "//base:status",
        "//cuda:gpu",
        "//stream",
        "@absl",
    ],
)

shoal_library(
    name = "memory",
    hdrs = ["memory.h"],
    visibility = ["//visibility:public"],
    deps = ["//base:gpu_index"],
)
