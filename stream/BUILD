load("//tools:rules.bzl", "shoal_library")

package(default_visibility = ["//tests:__subpackages__"])

shoal_library(
    name = "event",
    hdrs = ["event.h"],
    visibility = ["//visibility:public"],
    deps = [
        "//base:deadline",
        "@absl",
    ],
)

shoal_library(
    name = "host_queue",
    srcs = ["host_queue.cc"],
    hdrs = ["host_queue.h"],
    deps = [
        ":work_queue",
        "//base:fork",
        "//base:interrupt",
        "//base:status",
        "//base:thread",
    ],
)

shoal_library(
    name = "stream",
    srcs = ["stream.cc"],
    hdrs = ["stream.h"],
    visibility = ["//visibility:public"],
    deps = [
        ":cuda_queue",
        ":event",
        ":host_queue",
        ":work_queue",
        "//base:deadline",
        "//base:gpu_index",
        "//base:status",
        "@absl",
    ],
)

shoal_library(
    name = "work_queue",
    hdrs = ["work_queue.h"],
    deps = [
        ":event",
        "//base:gpu_index",
        "@absl",
    ],
)

shoal_library(
    name = "copy",
    srcs = ["copy.cc"],
    hdrs = ["copy.h"],
    visibility = ["//visibility:public"],
    deps = [
        ":stream",
        "//base:status",
        "//cuda:gpu",
        "@absl",
    ],
)

shoal_library(
    name = "cuda_queue",
    srcs = ["cuda_queue.cc"],
    hdrs = ["cuda_queue.h"],
    deps = [
        ":work_queue",
        "//base:fork",
        "//base:interrupt",
        "//base:status",
        "//cuda:gpu",
        "@absl",
    ],
)
