load("//tools:rules.bzl", "shoal_library")

package(default_visibility = [
    "//allocator:__subpackages__",
    "//backend:__subpackages__",
    "//collectives:__subpackages__",
    "//rendezvous:__pkg__",
    "//tests:__subpackages__",
])

shoal_library(
    name = "socket",
    srcs = ["socket.cc"],
    hdrs = ["socket.h"],
    deps = [
        "//base:deadline",
        "//base:fork",
        "//base:interrupt",
        "//base:status",
        "//base:token",
        "//base:unique_fd",
        "@absl",
    ],
)

shoal_library(
    name = "endpoint",
    srcs = ["endpoint.cc"],
    hdrs = ["endpoint.h"],
    deps = [
        ":socket",
        "//base:deadline",
        "//base:fork",
        "//base:interrupt",
        "//base:poll",
        "//base:status",
        "//base:thread",
        "//base:token",
        "//base:unique_fd",
        "//base:wire",
        "@absl",
    ],
)

shoal_library(
    name = "file_size_limit",
    hdrs = ["file_size_limit.h"],
)

shoal_library(
    name = "shared_memory",
    srcs = ["shared_memory.cc"],
    hdrs = ["shared_memory.h"],
    deps = [
        ":endpoint",
        ":file_size_limit",
        "//base:deadline",
        "//base:fork",
        "//base:mapping",
        "//base:status",
        "//base:token",
        "//base:unique_fd",
        "@absl",
    ],
)
