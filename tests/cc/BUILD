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
    name = "file_store_test",
    deps = [
        ":ranks",
        "//base:interrupt",
        "//rendezvous:file_store",
        "//rendezvous:file_watch",
    ],
)

shoal_test(
    name = "file_store_faults_test",
    data = ["data/file_store_v1.bin"],
    deps = [
        ":ranks",
        "//base:interrupt",
        "//rendezvous:file_store",
        "//rendezvous:store_format",
    ],
)

shoal_test(
    name = "base_test",
    deps = [
        ":ranks",
        "//base:bell",
        "//base:deadline",
        "//base:fork",
        "//base:mapping",
        "//base:status",
        "//base:thread",
        "//base:token",
        "//base:unique_fd",
        "//base:wire",
    ],
)

shoal_test(
    name = "ipc_test",
    deps = [
        ":ranks",
        "//base:wire",
        "//ipc:endpoint",
        "//ipc:shared_memory",
        "//ipc:socket",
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

shoal_library(
    name = "gate",
    testonly = True,
    hdrs = ["gate.h"],
    deps = [
        ":ranks",
        "//stream",
    ],
)

shoal_library(
    name = "blocks",
    testonly = True,
    hdrs = ["blocks.h"],
    deps = [
        ":gate",
        ":ranks",
        "//allocator",
    ],
)

shoal_test(
    name = "stream_test",
    deps = [
        ":gate",
        ":ranks",
        "//base:interrupt",
        "//stream",
    ],
)

shoal_test(
    name = "allocator_test",
    deps = [
        ":blocks",
        "//allocator",
        "//allocator:available_memory",
        "//allocator:placement",
        "@absl",
    ],
)

shoal_test(
    name = "sharing_test",
    deps = [
        ":blocks",
        "//allocator",
        "//allocator:placement",
        "//base:unique_fd",
        "//base:wire",
        "@absl",
    ],
)
