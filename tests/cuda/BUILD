load("@cuda//:toolkit.bzl", "HAS_NCCL_HEADER")
load("//tools:rules.bzl", "shoal_binary", "shoal_library", "shoal_python_extension", "shoal_test")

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

# It finds the driver's double, which must have been loaded first.
shoal_binary(
    name = "libnccl.so.2",
    testonly = True,
    srcs = ["double_nccl.cc"],
    copts = ["-O1"],
    linkopts = ["-Wl,-soname,libnccl.so.2"],
    linkshared = True,
    deps = [
        ":double",
        "//collectives/nccl:library",
    ],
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
        "//collectives/nccl:library",
        "//cuda:driver",
        "@cuda//:headers",
    ],
)

shoal_python_extension(
    name = "torch_double.so",
    testonly = True,
    srcs = ["torch_double.cc"],
    copts = ["-O0"],
    deps = [
        "//cuda:gpu",
        "//stream",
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
    hdrs = ["double.h"],
    deps = ["//cuda:driver"],
)
