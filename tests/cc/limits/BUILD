load("//tools:rules.bzl", "shoal_test")

shoal_test(
    name = "limits_test",
    deps = [
        "//allocator",
        "//base:cpus",
        "//base:interrupt",
        "//ipc:shared_memory",
        "//rendezvous",
        "//rendezvous:file_store",
        "//rendezvous:threaded_store",
        "//tests/cc:groups",
        "//tests/cc:ranks",
    ],
)
