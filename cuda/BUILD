load("//tools:rules.bzl", "shoal_library")

package(default_visibility = ["//:__subpackages__"])

shoal_library(
    name = "driver",
    hdrs = ["driver.h"],
)

shoal_library(
    name = "gpu",
    srcs = ["gpu.cc"],
    hdrs = ["gpu.h"],
    deps = [
        ":driver",
        "//base:fork",
        "//base:library",
        "//base:status",
        "@absl",
    ],
)
