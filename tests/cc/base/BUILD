load("//tools:rules.bzl", "shoal_test")

package(default_visibility = ["//tests:__subpackages__"])

shoal_test(
    name = "base_test",
    deps = [
        "//base:deadline",
        "//base:event_count",
        "//base:fork",
        "//base:mapping",
        "//base:status",
        "//base:thread",
        "//base:token",
        "//base:unique_fd",
        "//base:wire",
        "//tests/cc:ranks",
    ],
)
