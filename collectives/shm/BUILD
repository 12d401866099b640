load("//tools:rules.bzl", "shoal_library")

package(default_visibility = [
    "//backend:__pkg__",
    "//collectives:__subpackages__",
    "//tests:__subpackages__",
])

shoal_library(
    name = "lockstep",
    srcs = ["lockstep.cc"],
    hdrs = ["lockstep.h"],
    deps = [
        "//base:deadline",
        "//base:interrupt",
        "//base:status",
        "//collectives/group:backoff",
        "//collectives/group:failure_detector",
        "//collectives/group:group_context",
        "//collectives/group:group_segment",
        "//collectives/group:layout",
        "@absl",
    ],
)

shoal_library(
    name = "reducer",
    hdrs = ["reducer.h"],
    deps = [
        ":lockstep",
        "//collectives:call",
        "//collectives/group:layout",
        "//collectives/reduce",
    ],
)

shoal_library(
    name = "ranges",
    hdrs = ["ranges.h"],
    deps = [
        "//collectives:call",
        "//collectives/group:layout",
    ],
)

shoal_library(
    name = "copy",
    srcs = ["copy.cc"],
    hdrs = ["copy.h"],
    # Highway compiles it once for each instruction set, by including it again.
    textual_hdrs = ["copy.cc"],
    deps = [
        ":ranges",
        "//collectives:call",
        "//collectives/group:layout",
        "@absl",
        "@highway",
    ],
)

shoal_library(
    name = "step_runner",
    hdrs = ["step_runner.h"],
    deps = [
        ":copy",
        ":tuning",
        "//collectives:call",
        "//collectives:collective",
        "//collectives/group:layout",
    ],
)

shoal_library(
    name = "tuning",
    srcs = ["tuning.cc"],
    hdrs = ["tuning.h"],
    deps = [
        "//collectives:call",
        "//collectives/group:layout",
    ],
)

shoal_library(
    name = "direct_exchange",
    srcs = ["direct_exchange.cc"],
    hdrs = ["direct_exchange.h"],
    deps = [
        ":copy",
        ":lockstep",
        ":ranges",
        ":reducer",
        ":step_runner",
        ":tuning",
        "//collectives:call",
    ],
)

shoal_library(
    name = "sliced_reduction",
    srcs = ["sliced_reduction.cc"],
    hdrs = ["sliced_reduction.h"],
    deps = [
        ":copy",
        ":lockstep",
        ":ranges",
        ":reducer",
        ":step_runner",
        ":tuning",
        "//collectives:call",
    ],
)

shoal_library(
    name = "shm_communicator",
    srcs = ["shm_communicator.cc"],
    hdrs = ["shm_communicator.h"],
    deps = [
        ":direct_exchange",
        ":lockstep",
        ":reducer",
        ":sliced_reduction",
        ":tuning",
        ":zero_copy",
        "//base:settings",
        "//base:status",
        "//base:thread",
        "//collectives:communicator",
        "//collectives:signature",
        "//collectives/group:group_context",
        "//collectives/group:group_segment",
        "@absl",
    ],
)

shoal_library(
    name = "zero_copy",
    srcs = ["zero_copy.cc"],
    hdrs = ["zero_copy.h"],
    deps = [
        ":copy",
        ":lockstep",
        ":ranges",
        ":reducer",
        ":step_runner",
        ":tuning",
        "//allocator:placement",
        "//base:interrupt",
        "//base:status",
        "//collectives:call",
        "//collectives:signature",
        "//collectives/group:group_segment",
        "@absl",
    ],
)
