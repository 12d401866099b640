load("//tools:rules.bzl", "shoal_binary")

shoal_binary(
    name = "calls",
    srcs = ["calls.cc"],
    deps = [
        "//allocator",
        "//backend:process_group",
        "//rendezvous:file_store",
        "@absl",
    ],
)
