load("//tools:rules.bzl", "shoal_library")

package(default_visibility = ["//tests:__subpackages__"])

exports_files(["data/file_store_v1.bin"])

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

shoal_library(
    name = "groups",
    testonly = True,
    srcs = ["groups.cc"],
    hdrs = ["groups.h"],
    copts = ["-O1"],
    deps = [
        ":ranks",
        "//backend:join_overrides",
        "//backend:process_group",
        "//base:failure",
        "//rendezvous:file_store",
        "@googletest",
    ],
)

shoal_library(
    name = "cases",
    testonly = True,
    srcs = ["cases.cc"],
    hdrs = ["cases.h"],
    copts = ["-O1"],
    deps = [
        "//allocator",
        "//collectives:collective",
        "@absl",
        "@googletest",
    ],
)

shoal_library(
    name = "conformance",
    testonly = True,
    srcs = ["conformance.cc"],
    hdrs = ["conformance.h"],
    copts = [
        "-O1",
        "-Wno-dangling-else",
        "-Wno-sign-compare",
    ],
    deps = [
        ":cases",
        ":groups",
        "@googletest",
    ],
    alwayslink = True,
)

# For ThreadSanitizer, under which their ranks are threads.
test_suite(
    name = "protocol_tests",
    tests = [
        "//tests/cc/backend:callbacks_test",
        "//tests/cc/backend:process_group_test",
        "//tests/cc/backend:shrink_test",
        "//tests/cc/backend:soak_test",
        "//tests/cc/collectives:machines_in_memory_test",
        "//tests/cc/collectives:shm_test",
        "//tests/cuda:kernel_test",
    ],
)

shoal_library(
    name = "memory_network",
    testonly = True,
    srcs = ["memory_network.cc"],
    hdrs = ["memory_network.h"],
    deps = [
        "//base:status",
        "//base:token",
        "//collectives/gloo:address_book",
        "//collectives/gloo:network",
        "@absl",
    ],
)
