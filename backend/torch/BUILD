load("//tools:rules.bzl", "shoal_python_extension", "shoal_torch_library")

shoal_python_extension(
    name = "_C.so",
    srcs = ["module.cc"],
)

shoal_torch_library(
    name = "shared_tensor",
    srcs = ["shared_tensor.cc"],
    hdrs = ["shared_tensor.h"],
    deps = [
        "//allocator",
        "//allocator:block",
        "//stream",
        "@absl",
    ],
)

shoal_torch_library(
    name = "shared_bindings",
    srcs = ["shared_bindings.cc"],
    hdrs = ["shared_bindings.h"],
    deps = [
        ":shared_tensor",
        "//allocator",
        "//base:wire",
        "//ipc:endpoint",
        "//stream",
        "@torch//:python",
    ],
)
