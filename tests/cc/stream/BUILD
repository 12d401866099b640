load("//tools:rules.bzl", "shoal_test")

package(default_visibility = ["//tests:__subpackages__"])

shoal_test(
    name = "stream_test",
    deps = [
        "//base:interrupt",
        "//stream",
        "//tests/cc:gate",
        "//tests/cc:ranks",
    ],
)
