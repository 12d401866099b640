load("//tools:rules.bzl", "shoal_python_extension", "shoal_torch_library")

shoal_python_extension(
    name = "_C.so",
    srcs = [
        "lazy_views.cc",
        "module.cc",
    ],
    deps = [
        ":errors",
        ":shared_bindings",
        ":stores",
        ":torch_backend",
        "//base:callbacks",
        "//base:version",
    ],
)

shoal_torch_library(
    name = "torch_backend",
    srcs = [
        "torch_backend.cc",
        "torch_calls.cc",
    ],
    hdrs = ["torch_backend.h"],
    deps = [
        ":cuda_streams",
        ":errors",
        ":gpu_calls",
        ":operands",
        ":shared_tensor",
        ":sparse",
        ":stores",
        ":torch_nccl",
        ":torch_network",
        ":torch_work",
        "//backend:group_internals",
        "//backend:process_group",
        "//base:fork",
        "//base:status",
        "//collectives:signature",
        "@absl",
    ],
)

shoal_torch_library(
    name = "errors",
    srcs = ["errors.cc"],
    hdrs = ["errors.h"],
    deps = [
        "//base:callbacks",
        "//base:deadline",
        "//base:interrupt",
        "//base:thread",
        "@absl",
        "@torch//:python",
    ],
)

shoal_torch_library(
    name = "operands",
    srcs = ["operands.cc"],
    hdrs = ["operands.h"],
    deps = [
        ":cuda_streams",
        "//backend:process_group",
        "//base:status",
        "//collectives:signature",
        "@absl",
    ],
)

shoal_torch_library(
    name = "sparse",
    srcs = ["sparse.cc"],
    hdrs = ["sparse.h"],
    deps = [
        ":operands",
        "//base:status",
        "//collectives:reduction",
        "@absl",
    ],
)

shoal_torch_library(
    name = "stores",
    srcs = ["stores.cc"],
    hdrs = ["stores.h"],
    deps = [
        ":errors",
        "//base:deadline",
        "//base:status",
        "//rendezvous:file_store",
        "//rendezvous:store",
        "//rendezvous:threaded_store",
        "@absl",
    ],
)

shoal_torch_library(
    name = "torch_work",
    srcs = ["torch_work.cc"],
    hdrs = ["torch_work.h"],
    deps = [
        ":backward_pass",
        ":errors",
        ":operands",
        ":python_hooks",
        "//backend:engine",
        "@absl",
    ],
)

shoal_torch_library(
    name = "shared_tensor",
    srcs = ["shared_tensor.cc"],
    hdrs = ["shared_tensor.h"],
    deps = [
        ":cuda_streams",
        "//allocator",
        "//allocator:block",
        "//allocator:memory",
        "//stream",
        "//stream:copy",
        "@absl",
    ],
)

shoal_torch_library(
    name = "shared_bindings",
    srcs = ["shared_bindings.cc"],
    hdrs = ["shared_bindings.h"],
    deps = [
        ":cuda_streams",
        ":errors",
        ":shared_tensor",
        "//allocator",
        "//base:status",
        "//base:wire",
        "//cuda:gpu",
        "//ipc:endpoint",
        "//stream",
        "@torch//:python",
    ],
)

shoal_torch_library(
    name = "python_hooks",
    srcs = ["python_hooks.cc"],
    hdrs = ["python_hooks.h"],
    deps = [
        ":errors",
        "//backend:engine",
        "@torch//:python",
    ],
)

shoal_torch_library(
    name = "torch_network",
    srcs = ["torch_network.cc"],
    hdrs = ["torch_network.h"],
    deps = [
        ":errors",
        "//base:deadline",
        "//collectives/gloo:address_book",
        "//collectives/gloo:network",
        "@absl",
        "@torch//:python",
    ],
)

shoal_torch_library(
    name = "backward_pass",
    srcs = ["backward_pass.cc"],
    hdrs = ["backward_pass.h"],
    deps = [
        ":errors",
        "//backend:engine",
    ],
)

shoal_torch_library(
    name = "cuda_streams",
    hdrs = ["cuda_streams.h"],
    deps = ["//stream"],
)

shoal_torch_library(
    name = "gpu_calls",
    srcs = ["gpu_calls.cc"],
    hdrs = ["gpu_calls.h"],
    deps = [
        ":cuda_streams",
        ":errors",
        ":stores",
        ":torch_work",
        "//allocator",
        "//allocator:block",
        "//backend:group_internals",
        "//backend:process_group",
        "//backend/cuda:cuda_engine",
        "//backend/cuda:directory",
        "//base:settings",
        "//base:status",
        "//cuda:gpu",
        "//stream:event",
        "@absl",
    ],
)

shoal_torch_library(
    name = "torch_nccl",
    hdrs = ["torch_nccl.h"],
)
