load("//tools:rules.bzl", "shoal_library")

package(default_visibility = ["//:__subpackages__"])

shoal_library(
    name = "event_count",
    srcs = ["event_count.cc"],
    hdrs = ["event_count.h"],
    deps = [":deadline"],
)

shoal_library(
    name = "deadline",
    hdrs = ["deadline.h"],
    deps = ["@absl"],
)

shoal_library(
    name = "failure",
    srcs = ["failure.cc"],
    hdrs = ["failure.h"],
    deps = [
        ":wire",
        "@absl",
    ],
)

shoal_library(
    name = "poll",
    hdrs = ["poll.h"],
    deps = [
        ":deadline",
        ":interrupt",
        ":status",
        "@absl",
    ],
)

shoal_library(
    name = "fork",
    srcs = ["fork.cc"],
    hdrs = ["fork.h"],
    linkopts = ["-pthread"],
    deps = ["@absl"],
)

shoal_library(
    name = "interrupt",
    srcs = ["interrupt.cc"],
    hdrs = ["interrupt.h"],
    deps = [
        ":deadline",
        "@absl",
    ],
)

shoal_library(
    name = "mapping",
    srcs = ["mapping.cc"],
    hdrs = ["mapping.h"],
    deps = [
        ":status",
        "@absl",
    ],
)

shoal_library(
    name = "status",
    srcs = ["status.cc"],
    hdrs = ["status.h"],
    deps = ["@absl"],
)

shoal_library(
    name = "thread",
    srcs = ["thread.cc"],
    hdrs = ["thread.h"],
    linkopts = ["-pthread"],
    deps = ["@absl"],
)

shoal_library(
    name = "token",
    srcs = ["token.cc"],
    hdrs = ["token.h"],
    deps = ["@absl"],
)

shoal_library(
    name = "unique_fd",
    hdrs = ["unique_fd.h"],
)

shoal_library(
    name = "wire",
    hdrs = ["wire.h"],
    deps = ["@absl"],
)

shoal_library(
    name = "callbacks",
    srcs = ["callbacks.cc"],
    hdrs = ["callbacks.h"],
    deps = [
        ":deadline",
        ":fork",
        ":interrupt",
        ":status",
        ":thread",
        "@absl",
    ],
)

shoal_library(
    name = "completion",
    srcs = ["completion.cc"],
    hdrs = ["completion.h"],
    deps = [
        ":callbacks",
        ":deadline",
        ":interrupt",
        ":status",
        "@absl",
    ],
)

shoal_library(
    name = "cpus",
    srcs = ["cpus.cc"],
    hdrs = ["cpus.h"],
    deps = ["@absl"],
)

shoal_library(
    name = "version",
    hdrs = ["version.h"],
)

shoal_library(
    name = "settings",
    srcs = ["settings.cc"],
    hdrs = ["settings.h"],
    deps = [
        ":deadline",
        ":fork",
        ":status",
        "@absl",
    ],
)

shoal_library(
    name = "gpu_index",
    hdrs = ["gpu_index.h"],
)

shoal_library(
    name = "library",
    srcs = ["library.cc"],
    hdrs = ["library.h"],
    linkopts = ["-ldl"],
    deps = ["@absl"],
)
