load("//tools:rules.bzl", "shoal_test")

package(default_visibility = ["//tests:__subpackages__"])

shoal_test(
    name = "process_group_test",
    deps = [
        "//allocator",
        "//backend:process_group",
        "//rendezvous:file_store",
        "//stream",
        "//tests/cc:cases",
        "//tests/cc:groups",
    ],
)

shoal_test(
    name = "hot_path_test",
    deps = [
        "//base:event_count",
        "//base:interrupt",
        "//collectives/group:backoff",
        "//collectives/group:failure_detector",
        "//collectives/group:group_context",
        "//tests/cc:cases",
        "//tests/cc:groups",
    ],
)

shoal_test(
    name = "shrink_test",
    deps = [
        "//collectives/gloo:gloo_network",
        "//tests/cc:groups",
        "//tests/cc:memory_network",
    ],
)

shoal_test(
    name = "soak_test",
    deps = [
        "//collectives:signature",
        "//collectives/gloo:gloo_network",
        "//ipc:endpoint",
        "//tests/cc:cases",
        "//tests/cc:groups",
        "//tests/cc:memory_network",
        "@absl",
    ],
)

shoal_test(
    name = "callbacks_test",
    deps = [
        "//backend:process_group",
        "//backend:reservation",
        "//base:callbacks",
        "//tests/cc:groups",
    ],
)
