load("@cuda//:toolkit.bzl", "HAS_NCCL_HEADER")
load("//tools:rules.bzl", "shoal_binary", "shoal_library", "shoal_test")

package(default_visibility = ["//tests:__subpackages__"])

shoal_binary(
    name = "libcuda.so.1",
    testonly = True,
    srcs = [
        "double_contexts.cc",
        "double_kernel.cc",
        "double_memory.cc",
        "double_streams.cc",
    ],
    copts = ["-O1"],
    linkopts = ["-Wl,-soname,libcuda.so.1"],
    linkshared = True,
    deps = [
        ":cpu_kernel",
        ":double",
    ],
)

# These three find the driver's double, which must have been loaded first.
shoal_binary(
    name = "libnccl.so.2",
    testonly = True,
    srcs = [
        "double_nccl.cc",
        "double_wire.cc",
        "double_wire.h",
    ],
    copts = ["-O1"],
    linkopts = ["-Wl,-soname,libnccl.so.2"],
    linkshared = True,
    deps = [":double"],
)

shoal_binary(
    name = "libcudart.so.13",
    testonly = True,
    srcs = ["double_runtime.cc"],
    copts = ["-O0"],
    linkopts = [
        "-Wl,-soname,libcudart.so.13",
        "-Wl,--version-script=$(location double_runtime.lds)",
    ],
    linkshared = True,
    tags = ["manual"],
    deps = [
        "double_runtime.lds",
        ":double",
    ],
)

shoal_binary(
    name = "libdouble_aten.so",
    testonly = True,
    srcs = ["double_aten.cc"],
    copts = ["-O0"],
    linkshared = True,
    tags = ["manual"],
    deps = [
        ":double",
        "@torch",
    ],
)

# What torch's CUDA build runs on.
filegroup(
    name = "simulator",
    testonly = True,
    srcs = [
        ":libcuda.so.1",
        ":libcudart.so.13",
        ":libdouble_aten.so",
        ":libnccl.so.2",
    ],
    tags = ["manual"],
)

shoal_library(
    name = "gpus",
    testonly = True,
    hdrs = ["gpus.h"],
    data = [
        ":libcuda.so.1",
        ":libnccl.so.2",
    ],
    deps = [
        "//allocator",
        "//cuda:gpu",
        "//stream:copy",
        "//tests/cc:gate",
    ],
)

shoal_test(
    name = "memory_test",
    deps = [
        ":gpus",
        "//tests/cc:blocks",
        "//tests/cc:groups",
    ],
)

shoal_test(
    name = "group_test",
    deps = [
        ":gpus",
        "//backend/cuda:cuda_group",
        "//collectives/cuda_ipc:image",
        "//rendezvous:file_store",
        "//tests/cc:cases",
        "//tests/cc:groups",
    ],
)

shoal_test(
    name = "watcher_test",
    deps = [
        "//backend/cuda:call_watcher",
        "//collectives/gloo:gloo_network",
        "//tests/cc:groups",
    ],
)

shoal_test(
    name = "kernel_test",
    deps = [
        ":cpu_kernel",
        "//tests/cc:ranks",
    ],
)

shoal_test(
    name = "declarations_test",
    tags = [] if HAS_NCCL_HEADER else ["manual"],
    deps = [
        ":double",
        "//collectives/nccl:library",
        "//cuda:driver",
        "@cuda//:headers",
    ],
)

shoal_library(
    name = "cpu_kernel",
    testonly = True,
    hdrs = ["cpu_kernel.h"],
    deps = ["//collectives/cuda_ipc:kernel"],
)

shoal_library(
    name = "double",
    testonly = True,
    hdrs = [
        "double.h",
        "double_runtime.h",
    ],
    deps = ["//cuda:driver"],
)
