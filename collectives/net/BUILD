load("//tools:rules.bzl", "shoal_library")

package(default_visibility = [
    "//backend:__subpackages__",
    "//collectives:__subpackages__",
    "//tests:__subpackages__",
])

shoal_library(
    name = "connect",
    srcs = ["connect.cc"],
    hdrs = ["connect.h"],
    deps = [
        ":control_connections",
        ":control_handshake",
        "//base:deadline",
        "//base:failure",
        "//base:interrupt",
        "//base:poll",
        "//base:status",
        "//base:thread",
        "//base:wire",
        "//collectives:topology",
        "//collectives/gloo:address_book",
        "//collectives/gloo:network",
        "//rendezvous",
        "//rendezvous:store",
        "@absl",
    ],
)

shoal_library(
    name = "control_connections",
    srcs = ["control_connections.cc"],
    hdrs = ["control_connections.h"],
    deps = [
        ":request",
        "//base:failure",
        "//base:fork",
        "//base:interrupt",
        "//base:status",
        "//base:thread",
        "//base:wire",
        "@absl",
    ],
)

shoal_library(
    name = "control_handshake",
    srcs = ["control_handshake.cc"],
    hdrs = ["control_handshake.h"],
    deps = [
        "//base:deadline",
        "//base:failure",
        "//base:fork",
        "//base:interrupt",
        "//base:status",
        "//base:token",
        "//base:wire",
        "//collectives:topology",
        "//rendezvous:rank_names",
        "@absl",
    ],
)

shoal_library(
    name = "request",
    srcs = ["request.cc"],
    hdrs = ["request.h"],
    deps = [
        "//base:thread",
        "//collectives:call",
        "//collectives/gloo:network",
        "@absl",
    ],
)
