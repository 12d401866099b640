load("//tools:rules.bzl", "shoal_library")

package(default_visibility = [
    "//backend:__pkg__",
    "//collectives:__subpackages__",
    "//tests:__subpackages__",
])

shoal_library(
    name = "layout",
    hdrs = ["layout.h"],
    deps = [
        "//base:bell",
        "//base:token",
        "//collectives:overlap",
        "//collectives:signature",
    ],
)

shoal_library(
    name = "arena",
    srcs = ["arena.cc"],
    hdrs = ["arena.h"],
    deps = [
        ":layout",
        "//base:cpus",
        "//base:fork",
        "//base:status",
        "//base:wire",
        "//ipc:endpoint",
        "//ipc:shared_memory",
        "//rendezvous",
        "//rendezvous:rank_names",
        "@absl",
    ],
)

shoal_library(
    name = "backoff",
    hdrs = ["backoff.h"],
    deps = [
        ":arena",
        "//base:deadline",
        "//base:thread",
    ],
)

shoal_library(
    name = "lockstep",
    srcs = ["lockstep.cc"],
    hdrs = ["lockstep.h"],
    deps = [
        ":arena",
        ":backoff",
        ":layout",
        "//base:deadline",
        "//base:interrupt",
        "//base:status",
        "@absl",
    ],
)

shoal_library(
    name = "reducer",
    hdrs = ["reducer.h"],
    deps = [
        ":lockstep",
        "//collectives:call",
        "//collectives/reduce",
    ],
)

shoal_library(
    name = "ranges",
    srcs = ["ranges.cc"],
    hdrs = ["ranges.h"],
    deps = [
        ":layout",
        "//collectives:call",
    ],
)

shoal_library(
    name = "tuning",
    hdrs = ["tuning.h"],
    deps = [
        ":layout",
        "//collectives:call",
    ],
)

shoal_library(
    name = "direct_exchange",
    srcs = ["direct_exchange.cc"],
    hdrs = ["direct_exchange.h"],
    deps = [
        ":lockstep",
        ":ranges",
        ":reducer",
        ":tuning",
        "//collectives:call",
    ],
)

shoal_library(
    name = "sliced_reduction",
    srcs = ["sliced_reduction.cc"],
    hdrs = ["sliced_reduction.h"],
    deps = [
        ":lockstep",
        ":ranges",
        ":reducer",
        ":tuning",
        "//collectives:call",
    ],
)

shoal_library(
    name = "in_place",
    srcs = ["in_place.cc"],
    hdrs = ["in_place.h"],
    deps = [
        ":arena",
        ":lockstep",
        ":ranges",
        ":reducer",
        ":tuning",
        "//allocator:placement",
        "//base:interrupt",
        "//base:status",
        "//collectives:call",
        "//collectives:signature",
        "@absl",
    ],
)

shoal_library(
    name = "ring",
    hdrs = ["ring.h"],
    deps = [
        ":arena",
        ":layout",
    ],
)

shoal_library(
    name = "mailroom",
    srcs = ["mailroom.cc"],
    hdrs = ["mailroom.h"],
    deps = [
        ":arena",
        ":ranges",
        ":ring",
        "//base:status",
        "//collectives:transfer",
        "@absl",
    ],
)

shoal_library(
    name = "courier",
    srcs = ["courier.cc"],
    hdrs = ["courier.h"],
    deps = [
        ":arena",
        ":backoff",
        ":mailroom",
        "//base:deadline",
        "//base:interrupt",
        "//base:status",
        "//base:thread",
        "//collectives:transfer",
        "@absl",
    ],
)

shoal_library(
    name = "shm_communicator",
    srcs = ["shm_communicator.cc"],
    hdrs = ["shm_communicator.h"],
    deps = [
        ":arena",
        ":courier",
        ":direct_exchange",
        ":in_place",
        ":lockstep",
        ":reducer",
        ":sliced_reduction",
        ":tuning",
        "//base:status",
        "//collectives:communicator",
        "//collectives:signature",
        "//rendezvous",
        "@absl",
    ],
)
