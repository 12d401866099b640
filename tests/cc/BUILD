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
        "//base:deadline",
        "//base:event_count",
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

shoal_library(
    name = "groups",
    testonly = True,
    srcs = ["groups.cc"],
    hdrs = ["groups.h"],
    copts = ["-O1"],
    deps = [
        ":ranks",
        "//backend:process_group",
        "//backend:routing",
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

shoal_test(
    name = "shm_test",
    deps = [
        ":cases",
        ":conformance",
        ":groups",
        "//allocator",
        "//collectives/shm:tuning",
    ],
)

shoal_test(
    name = "process_group_test",
    deps = [
        ":cases",
        ":groups",
        "//allocator",
        "//backend:process_group",
        "//rendezvous:file_store",
        "//stream",
    ],
)

shoal_test(
    name = "hot_path_test",
    deps = [
        ":cases",
        ":groups",
    ],
)

shoal_test(
    name = "rendezvous_test",
    deps = [
        ":groups",
        "//base:settings",
        "//rendezvous",
        "//rendezvous:file_store",
    ],
)

shoal_test(
    name = "hierarchical_test",
    deps = [
        ":cases",
        ":conformance",
        ":groups",
        "//base:settings",
        "//collectives/gloo:gloo_network",
        "//collectives/hierarchical:tuning",
        "//collectives/reduce",
        "//rendezvous:file_store",
    ],
)

shoal_test(
    name = "soak_test",
    deps = [
        ":cases",
        ":groups",
        ":memory_network",
        "//collectives:signature",
        "//collectives/gloo:gloo_network",
        "@absl",
    ],
)

# For ThreadSanitizer, under which their ranks are threads.
test_suite(
    name = "protocol_tests",
    tests = [
        ":machines_in_memory_test",
        ":process_group_test",
        ":shm_test",
        ":soak_test",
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

shoal_test(
    name = "group_test",
    deps = [
        ":groups",
        "//base:status",
        "//base:unique_fd",
        "//base:version",
        "//base:wire",
        "//collectives/group:group_segment",
        "//collectives/messages:channel",
        "//collectives/net:control_handshake",
        "//rendezvous:file_store",
        "@absl",
    ],
)

shoal_test(
    name = "machines_in_memory_test",
    deps = [
        ":conformance",
        ":groups",
        ":memory_network",
    ],
)

shoal_test(
    name = "messages_test",
    deps = [
        ":groups",
        "//collectives/gloo:gloo_network",
        "//collectives/messages:message_matcher",
    ],
)
