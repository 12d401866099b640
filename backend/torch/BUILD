load("//tools:rules.bzl", "shoal_python_extension", "shoal_torch_library")

shoal_python_extension(
    name = "_C.so",
    srcs = ["module.cc"],
    deps = [
        ":errors",
        ":exit",
        ":flight_log",
        ":lazy_views",
        ":python_futures",
        ":python_nccl",
        ":shared_bindings",
        ":stores",
        ":torch_backend",
        "//base:version",
    ],
)

shoal_torch_library(
    name = "torch_backend",
    srcs = [
        "torch_backend.cc",
        "torch_calls.cc",
        "torch_features.cc",
        "torch_membership.cc",
    ],
    hdrs = ["torch_backend.h"],
    deps = [
        ":abort_hooks",
        ":callback_order",
        ":cuda_streams",
        ":errors",
        ":exit",
        ":flight_log",
        ":gloo_forms",
        ":gloo_peers",
        ":gpu_calls",
        ":operands",
        ":shared_tensor",
        ":sparse",
        ":stores",
        ":successor_store",
        ":timeouts",
        ":torch_nccl",
        ":torch_network",
        ":torch_versions",
        ":torch_work",
        "//backend:engine",
        "//backend:process_group",
        "//base:failure",
        "//base:fork",
        "//base:interrupt",
        "//base:status",
        "//base:token",
        "//collectives:signature",
        "//collectives/group:failure_detector",
        "//collectives/group:group_context",
        "//stream",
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
        "//base:failure",
        "//base:interrupt",
        "//base:thread",
        "@absl",
        "@torch//:python",
    ],
)

shoal_torch_library(
    name = "intra_op_threads",
    srcs = ["intra_op_threads.cc"],
    hdrs = ["intra_op_threads.h"],
    deps = [
        "//base:fork",
        "//base:settings",
        "//collectives:collective",
    ],
)

shoal_torch_library(
    name = "operands",
    srcs = ["operands.cc"],
    hdrs = ["operands.h"],
    deps = [
        ":cuda_streams",
        ":errors",
        ":intra_op_threads",
        "//allocator",
        "//backend:process_group",
        "//base:status",
        "//collectives:call",
        "//collectives:signature",
        "@absl",
    ],
)

shoal_torch_library(
    name = "sparse",
    srcs = ["sparse.cc"],
    hdrs = ["sparse.h"],
    deps = [
        ":cuda_streams",
        ":operands",
        "//base:status",
        "//collectives:reduction",
        "@absl",
    ],
)

shoal_torch_library(
    name = "successor_store",
    srcs = ["successor_store.cc"],
    hdrs = ["successor_store.h"],
    deps = [
        ":errors",
        "//base:status",
        "//base:token",
        "//base:unique_fd",
        "//base:wire",
        "@absl",
    ],
)

shoal_torch_library(
    name = "stores",
    srcs = ["stores.cc"],
    hdrs = ["stores.h"],
    deps = [
        ":errors",
        ":successor_store",
        "//base:deadline",
        "//base:status",
        "//rendezvous:file_store",
        "//rendezvous:store",
        "//rendezvous:threaded_store",
        "@absl",
    ],
)

shoal_torch_library(
    name = "flight_log",
    srcs = ["flight_log.cc"],
    hdrs = ["flight_log.h"],
    deps = [
        ":torch_versions",
        "//base:fork",
        "//collectives:operation",
        "@absl",
    ],
)

shoal_torch_library(
    name = "started_call",
    srcs = ["started_call.cc"],
    hdrs = ["started_call.h"],
    deps = [
        ":operands",
        "//backend:process_group",
        "//base:fork",
        "@absl",
    ],
)

shoal_torch_library(
    name = "torch_work",
    srcs = ["torch_work.cc"],
    hdrs = ["torch_work.h"],
    deps = [
        ":backward_pass",
        ":callback_order",
        ":errors",
        ":flight_log",
        ":started_call",
        ":timeouts",
        "//backend:process_group",
        "//base:callbacks",
        "//base:completion",
        "//base:fork",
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
        ":started_call",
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
    name = "python_futures",
    srcs = ["python_futures.cc"],
    hdrs = ["python_futures.h"],
    deps = [
        ":backward_pass",
        ":callback_order",
        ":errors",
        ":torch_work",
        "//base:interrupt",
        "@absl",
        "@torch//:python",
    ],
)

shoal_torch_library(
    name = "callback_order",
    srcs = ["callback_order.cc"],
    hdrs = ["callback_order.h"],
    deps = [
        "//backend:process_group",
        "//backend:reservation",
        "//base:callbacks",
        "//base:fork",
        "@absl",
    ],
)

shoal_torch_library(
    name = "exit",
    srcs = ["exit.cc"],
    hdrs = ["exit.h"],
    deps = [
        ":errors",
        "//backend:process_group",
        "//backend/cuda:call_watcher",
        "//base:callbacks",
        "//base:fork",
        "@torch//:python",
    ],
)

shoal_torch_library(
    name = "lazy_views",
    srcs = ["lazy_views.cc"],
    hdrs = ["lazy_views.h"],
    deps = [":torch_backend"],
)

shoal_torch_library(
    name = "gloo_forms",
    srcs = ["gloo_forms.cc"],
    hdrs = ["gloo_forms.h"],
    deps = [
        ":operands",
        ":sparse",
        "//base:status",
        "@absl",
    ],
)

shoal_torch_library(
    name = "gloo_peers",
    hdrs = ["gloo_peers.h"],
    deps = [
        "//base:status",
        "//rendezvous:rank_names",
        "//rendezvous:store",
        "@absl",
    ],
)

shoal_torch_library(
    name = "timeouts",
    hdrs = ["timeouts.h"],
    deps = ["//base:deadline"],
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
        ":abort_hooks",
        ":cuda_streams",
        ":errors",
        ":nccl_backends",
        ":nccl_watch",
        ":own_routes",
        ":torch_nccl",
        ":torch_work",
        "//allocator",
        "//allocator:block",
        "//backend:process_group",
        "//stream:event",
        "@absl",
    ],
)

shoal_torch_library(
    name = "gpu_call",
    hdrs = ["gpu_call.h"],
    deps = ["//backend:process_group"],
)

shoal_torch_library(
    name = "torch_nccl",
    hdrs = ["torch_nccl.h"],
)

shoal_torch_library(
    name = "own_routes",
    srcs = ["own_routes.cc"],
    hdrs = ["own_routes.h"],
    deps = [
        ":cuda_streams",
        ":errors",
        ":gpu_call",
        ":operands",
        ":stores",
        ":timeouts",
        ":torch_work",
        "//backend:engine",
        "//backend:process_group",
        "//backend/cuda:cuda_engine",
        "//backend/cuda:route_choice",
        "//backend/cuda:staging",
        "//base:settings",
        "//base:status",
        "//collectives/group:group_context",
        "//cuda:gpu",
        "//stream",
        "@absl",
    ],
)

shoal_torch_library(
    name = "python_nccl",
    srcs = ["python_nccl.cc"],
    hdrs = ["python_nccl.h"],
    deps = [
        ":torch_nccl",
        "@torch//:python",
    ],
)

shoal_torch_library(
    name = "nccl_backends",
    srcs = ["nccl_backends.cc"],
    hdrs = ["nccl_backends.h"],
    deps = [
        ":abort_hooks",
        ":torch_nccl",
        ":torch_versions",
    ],
)

shoal_torch_library(
    name = "abort_hooks",
    hdrs = ["abort_hooks.h"],
)

shoal_torch_library(
    name = "torch_versions",
    hdrs = ["torch_versions.h"],
)

shoal_torch_library(
    name = "nccl_watch",
    srcs = ["nccl_watch.cc"],
    hdrs = ["nccl_watch.h"],
    deps = [
        ":abort_hooks",
        ":cuda_streams",
        ":errors",
        ":gpu_call",
        ":nccl_backends",
        ":operands",
        ":own_routes",
        ":torch_work",
        "//backend:engine",
        "//backend:process_group",
        "//backend/cuda:call_signer",
        "//backend/cuda:call_watcher",
        "//base:interrupt",
        "//base:poll",
        "//base:settings",
        "//base:thread",
        "@absl",
    ],
)
