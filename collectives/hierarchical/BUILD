load("//tools:rules.bzl", "shoal_library")

package(default_visibility = [
    "//backend:__pkg__",
    "//tests:__subpackages__",
])

shoal_library(
    name = "conversions",
    srcs = ["conversions.cc"],
    hdrs = ["conversions.h"],
    deps = [
        "//collectives:call",
        "//collectives:dtype",
    ],
)

shoal_library(
    name = "copy_flows",
    srcs = ["copy_flows.cc"],
    hdrs = ["copy_flows.h"],
    deps = [
        ":links",
        ":pipeline",
        "//base:status",
        "//collectives:call",
        "@absl",
    ],
)

shoal_library(
    name = "hierarchical_communicator",
    srcs = ["hierarchical_communicator.cc"],
    hdrs = ["hierarchical_communicator.h"],
    deps = [
        ":connect",
        ":copy_flows",
        ":links",
        ":pairwise_exchange",
        ":pipeline",
        ":post_office",
        ":reduction_flow",
        ":roll_call",
        ":split_reducer",
        ":topology",
        ":tuning",
        ":watch",
        "//base:status",
        "//collectives:communicator",
        "//collectives:signature",
        "//collectives/gloo:address_book",
        "//collectives/gloo:network",
        "//collectives/shm:shm_communicator",
        "//rendezvous",
        "//rendezvous:store",
        "@absl",
    ],
)

shoal_library(
    name = "links",
    srcs = ["links.cc"],
    hdrs = ["links.h"],
    deps = [
        ":parcel",
        ":scratch",
        ":topology",
        ":watch",
        "//base:deadline",
        "//base:interrupt",
        "//base:status",
        "//collectives:collective",
        "//collectives:communicator",
        "//collectives/gloo:network",
        "@absl",
    ],
)

shoal_library(
    name = "pairwise_exchange",
    srcs = ["pairwise_exchange.cc"],
    hdrs = ["pairwise_exchange.h"],
    deps = [
        ":links",
        ":parcel",
        ":scratch",
        "//base:status",
        "//collectives:call",
        "//collectives/gloo:network",
        "@absl",
    ],
)

shoal_library(
    name = "parcel",
    srcs = ["parcel.cc"],
    hdrs = ["parcel.h"],
    deps = [
        "//base:thread",
        "//collectives:call",
        "//collectives/gloo:network",
        "@absl",
    ],
)

shoal_library(
    name = "pipeline",
    hdrs = ["pipeline.h"],
    deps = [
        ":links",
        ":parcel",
        ":scratch",
        "//base:status",
        "@absl",
    ],
)

shoal_library(
    name = "post_office",
    srcs = ["post_office.cc"],
    hdrs = ["post_office.h"],
    deps = [
        ":parcel",
        ":scratch",
        ":sorting_room",
        ":watch",
        "//base:deadline",
        "//base:status",
        "//base:thread",
        "//collectives:transfer",
        "//collectives/gloo:network",
        "@absl",
    ],
)

shoal_library(
    name = "reduction_flow",
    srcs = ["reduction_flow.cc"],
    hdrs = ["reduction_flow.h"],
    deps = [
        ":links",
        ":pipeline",
        ":split_reducer",
        "//base:status",
        "//collectives:call",
        "@absl",
    ],
)

shoal_library(
    name = "roll_call",
    srcs = ["roll_call.cc"],
    hdrs = ["roll_call.h"],
    deps = [
        ":links",
        ":parcel",
        ":scratch",
        ":split_reducer",
        ":watch",
        "//base:status",
        "//collectives:call",
        "//collectives:overlap",
        "//collectives:signature",
        "@absl",
    ],
)

shoal_library(
    name = "scratch",
    hdrs = ["scratch.h"],
    deps = ["//collectives:call"],
)

shoal_library(
    name = "sorting_room",
    srcs = ["sorting_room.cc"],
    hdrs = ["sorting_room.h"],
    deps = [
        ":scratch",
        ":watch",
        "//collectives:call",
        "//collectives:transfer",
        "@absl",
    ],
)

shoal_library(
    name = "split_reducer",
    srcs = ["split_reducer.cc"],
    hdrs = ["split_reducer.h"],
    deps = [
        ":conversions",
        ":links",
        ":scratch",
        "//base:status",
        "//collectives:call",
        "//collectives/reduce",
        "@absl",
    ],
)

shoal_library(
    name = "topology",
    hdrs = ["topology.h"],
    deps = ["@absl"],
)

shoal_library(
    name = "tuning",
    hdrs = ["tuning.h"],
)

shoal_library(
    name = "watch",
    srcs = ["watch.cc"],
    hdrs = ["watch.h"],
    deps = [
        ":parcel",
        ":scratch",
        "//base:deadline",
        "//base:interrupt",
        "//base:status",
        "//base:thread",
        "//collectives:communicator",
        "//collectives/gloo:network",
        "//rendezvous:rank_names",
        "@absl",
    ],
)

shoal_library(
    name = "connect",
    srcs = ["connect.cc"],
    hdrs = ["connect.h"],
    deps = [
        ":parcel",
        "//base:deadline",
        "//base:status",
        "//collectives/gloo:address_book",
        "//collectives/gloo:network",
        "@absl",
    ],
)
