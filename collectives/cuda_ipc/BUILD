load("@cuda//:toolkit.bzl", "CUDA_HOME")
load("//tools:rules.bzl", "shoal_library")

package(default_visibility = [
    "//backend:__subpackages__",
    "//tests:__subpackages__",
])

genrule(
    name = "embedded_kernel",
    srcs = [
        "kernel.cu",
        "kernel.h",
        "layout.h",
    ],
    outs = ["image.cc"],
    cmd = "bash $(location embed_kernel.sh) '{}' $(location kernel.cu) > $@".format(CUDA_HOME),
    tools = ["embed_kernel.sh"],
)

shoal_library(
    name = "image",
    srcs = ["image.cc"],
    hdrs = ["image.h"],
)

shoal_library(
    name = "kernel",
    hdrs = ["kernel.h"],
    deps = [":layout"],
)

shoal_library(
    name = "layout",
    hdrs = ["layout.h"],
)

shoal_library(
    name = "self_check",
    srcs = ["self_check.cc"],
    hdrs = ["self_check.h"],
    deps = [
        ":layout",
        "//allocator",
        "//base:status",
        "//collectives:call",
        "//stream",
        "//stream:copy",
        "@absl",
    ],
)

shoal_library(
    name = "ipc_communicator",
    srcs = ["ipc_communicator.cc"],
    hdrs = ["ipc_communicator.h"],
    deps = [
        ":image",
        ":layout",
        ":self_check",
        "//allocator",
        "//allocator:block",
        "//allocator:segment",
        "//base:failure",
        "//base:status",
        "//base:wire",
        "//collectives:call",
        "//collectives:communicator",
        "//collectives:device_communicator",
        "//collectives/group:group_context",
        "//cuda:gpu",
        "//ipc:shared_memory",
        "//stream",
        "@absl",
    ],
)
