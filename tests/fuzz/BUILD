load("//tools:rules.bzl", "shoal_library")

shoal_library(
    name = "ticket_fuzzer",
    testonly = True,
    srcs = ["ticket_fuzzer.cc"],
    deps = [
        "//allocator:ticket",
        "//base:wire",
    ],
    alwayslink = True,
)

shoal_library(
    name = "store_file_fuzzer",
    testonly = True,
    srcs = ["store_file_fuzzer.cc"],
    deps = [
        "//base:unique_fd",
        "//rendezvous:file_store",
        "//rendezvous:store_format",
    ],
    alwayslink = True,
)
