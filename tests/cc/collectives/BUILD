load("//tools:rules.bzl", "shoal_test")

package(default_visibility = ["//tests:__subpackages__"])

shoal_test(
    name = "reduce_test",
    deps = [
        "//collectives/reduce",
        "//tests/cc:reduce_reference",
        "@highway",
    ],
)

shoal_test(
    name = "overlap_test",
    deps = [
        "//collectives:call",
        "//collectives:overlap",
    ],
)

shoal_test(
    name = "shm_test",
    deps = [
        "//allocator",
        "//collectives/shm:copy",
        "//collectives/shm:tuning",
        "//tests/cc:cases",
        "//tests/cc:conformance",
        "//tests/cc:groups",
    ],
)

shoal_test(
    name = "hierarchical_test",
    deps = [
        "//base:settings",
        "//collectives/gloo:gloo_network",
        "//collectives/hierarchical:tuning",
        "//collectives/reduce",
        "//rendezvous:file_store",
        "//tests/cc:cases",
        "//tests/cc:conformance",
        "//tests/cc:groups",
    ],
)

shoal_test(
    name = "machines_in_memory_test",
    deps = [
        "//tests/cc:conformance",
        "//tests/cc:groups",
        "//tests/cc:memory_network",
    ],
)

shoal_test(
    name = "messages_test",
    deps = [
        "//collectives/gloo:gloo_network",
        "//collectives/group:group_context",
        "//collectives/messages:message_matcher",
        "//tests/cc:groups",
    ],
)

shoal_test(
    name = "group_test",
    deps = [
        "//base:status",
        "//base:unique_fd",
        "//base:version",
        "//base:wire",
        "//collectives:topology",
        "//collectives/group:core_share",
        "//collectives/group:group_segment",
        "//collectives/messages:channel",
        "//collectives/net:control_handshake",
        "//rendezvous:file_store",
        "//tests/cc:groups",
        "@absl",
    ],
)
