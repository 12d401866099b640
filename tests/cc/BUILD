load("//tools:rules.bzl", "shoal_library", "shoal_test")

package(default_visibility = ["//tests:__subpackages__"])

shoal_library(
    name = "ranks",
    testonly = True,
    srcs = ["ranks.cc"],
    hdrs = ["ranks.h"],
    deps = [
        "//base:token",
        "@absl",
        "@googletest",
    ],
)

shoal_library(
    name = "reduce_reference",
    testonly = True,
    srcs = ["reduce_reference.cc"],
    hdrs = ["reduce_reference.h"],
    deps = [
        "//collectives:dtype",
        "//collectives:reduction",
    ],
)

shoal_test(
    name = "reduce_test",
    deps = [
        ":reduce_reference",
        "//collectives/reduce",
        "@highway",
    ],
)
