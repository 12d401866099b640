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
