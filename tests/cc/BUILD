load("//tools:rules.bzl", "shoal_library")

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
