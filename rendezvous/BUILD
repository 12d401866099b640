load("//tools:rules.bzl", "shoal_library")

package(default_visibility = [
    "//backend:__subpackages__",
    "//collectives:__subpackages__",
    "//tests:__subpackages__",
])

shoal_library(
    name = "store",
    hdrs = ["store.h"],
    visibility = ["//visibility:public"],
    deps = [
        "//base:deadline",
        "@absl",
    ],
)

shoal_library(
    name = "threaded_store",
    srcs = ["threaded_store.cc"],
    hdrs = ["threaded_store.h"],
    deps = [
        ":store",
        "//base:deadline",
        "//base:interrupt",
        "//base:thread",
        "@absl",
    ],
)

shoal_library(
    name = "file_store",
    srcs = ["file_store.cc"],
    hdrs = ["file_store.h"],
    visibility = ["//visibility:public"],
    deps = [
        ":store",
        ":store_file",
        ":store_format",
        ":store_session",
        "//base:deadline",
        "//base:status",
        "@absl",
    ],
)

shoal_library(
    name = "file_watch",
    srcs = ["file_watch.cc"],
    hdrs = ["file_watch.h"],
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//base:deadline",
        "//base:fork",
        "@absl",
    ],
)

shoal_library(
    name = "store_file",
    srcs = ["store_file.cc"],
    hdrs = ["store_file.h"],
    visibility = ["//tests:__subpackages__"],
    deps = [
        ":store_format",
        "//base:fork",
        "//base:status",
        "//base:token",
        "//ipc:file_size_limit",
        "@absl",
    ],
)

shoal_library(
    name = "store_format",
    srcs = ["store_format.cc"],
    hdrs = ["store_format.h"],
    visibility = ["//tests:__subpackages__"],
    deps = ["@absl"],
)

shoal_library(
    name = "store_session",
    srcs = ["store_session.cc"],
    hdrs = ["store_session.h"],
    visibility = ["//visibility:private"],
    deps = [
        ":file_watch",
        ":store_file",
        "//base:deadline",
        "//base:fork",
        "//base:interrupt",
        "//base:poll",
        "//base:status",
        "@absl",
    ],
)

shoal_library(
    name = "rank_names",
    srcs = ["rank_names.cc"],
    hdrs = ["rank_names.h"],
    deps = [
        "//base:deadline",
        "//base:failure",
        "@absl",
    ],
)

shoal_library(
    name = "messages",
    srcs = ["messages.cc"],
    hdrs = ["messages.h"],
    deps = [
        "//base:token",
        "//base:wire",
        "//ipc:endpoint",
        "@absl",
    ],
)

shoal_library(
    name = "rendezvous",
    srcs = ["rendezvous.cc"],
    hdrs = ["rendezvous.h"],
    deps = [
        ":messages",
        ":rank_names",
        ":store",
        "//base:deadline",
        "//base:failure",
        "//base:interrupt",
        "//base:poll",
        "//base:status",
        "//base:token",
        "//base:version",
        "//base:wire",
        "//ipc:endpoint",
        "@absl",
    ],
)

shoal_library(
    name = "machines",
    srcs = ["machines.cc"],
    hdrs = ["machines.h"],
    deps = [
        ":rendezvous",
        "//base:status",
        "//base:wire",
        "//ipc:endpoint",
        "@absl",
    ],
)
