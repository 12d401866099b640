load("//tools:rules.bzl", "shoal_test")

package(default_visibility = ["//tests:__subpackages__"])

shoal_test(
    name = "ipc_test",
    deps = [
        "//base:wire",
        "//ipc:endpoint",
        "//ipc:shared_memory",
        "//ipc:socket",
        "//tests/cc:ranks",
    ],
)
