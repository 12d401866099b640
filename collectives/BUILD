load("//tools:rules.bzl", "shoal_library")

package(default_visibility = [
    "//backend:__subpackages__",
    "//collectives:__subpackages__",
    "//tests:__subpackages__",
])

shoal_library(
    name = "dtype",
    hdrs = ["dtype.h"],
)

shoal_library(
    name = "reduction",
    hdrs = ["reduction.h"],
)
