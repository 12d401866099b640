load("//tools:rules.bzl", "shoal_library")

package(default_visibility = [
    "//backend:__subpackages__",
    "//collectives:__subpackages__",
    "//tests:__subpackages__",
])

shoal_library(
    name = "network",
    hdrs = ["network.h"],
    deps = [
        "//base:deadline",
        "@absl",
    ],
)

shoal_library(
    name = "address_book",
    srcs = ["address_book.cc"],
    hdrs = ["address_book.h"],
    deps = [
        "//base:deadline",
        "//base:status",
        "//rendezvous:store",
        "@absl",
    ],
)

shoal_library(
    name = "gloo_network",
    srcs = ["gloo_network.cc"],
    hdrs = ["gloo_network.h"],
    visibility = ["//visibility:public"],
    deps = [
        ":address_book",
        ":network",
        "//base:deadline",
        "//base:fork",
        "@absl",
        "@gloo",
    ],
)
