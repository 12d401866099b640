load("//tools:rules.bzl", "shoal_fuzzer")

shoal_fuzzer(
    name = "ticket_fuzzer",
    deps = [
        "//allocator:ticket",
        "//base:wire",
    ],
)

shoal_fuzzer(
    name = "store_file_fuzzer",
    deps = [
        "//base:unique_fd",
        "//rendezvous:file_store",
        "//rendezvous:store_format",
    ],
)

shoal_fuzzer(
    name = "messages_fuzzer",
    deps = [
        "//collectives/group:group_segment",
        "//rendezvous",
        "//rendezvous:machines",
        "//rendezvous:messages",
        "//rendezvous:store",
        "@absl",
    ],
)
