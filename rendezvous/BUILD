load("//tools:rules.bzl", "shoal_library")

package(default_visibility = [
    "//backend:__subpackages__",
    "//collectives:__subpackages__",
    "//tests:__subpackages__",
])

shoal_library(
    name = "store",
    hdrs = ["store.h"],
    visibility = ["//visibility:public"],
    deps = ["@absl"],
)
