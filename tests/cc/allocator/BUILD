load("//tools:rules.bzl", "shoal_test")

package(default_visibility = ["//tests:__subpackages__"])

shoal_test(
    name = "allocator_test",
    deps = [
        "//allocator",
        "//allocator:available_memory",
        "//allocator:placement",
        "//tests/cc:blocks",
        "@absl",
    ],
)

shoal_test(
    name = "sharing_test",
    deps = [
        "//allocator",
        "//allocator:placement",
        "//base:unique_fd",
        "//base:wire",
        "//tests/cc:blocks",
        "@absl",
    ],
)
