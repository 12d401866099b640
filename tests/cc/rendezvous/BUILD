load("//tools:rules.bzl", "shoal_test")

package(default_visibility = ["//tests:__subpackages__"])

shoal_test(
    name = "rendezvous_test",
    deps = [
        "//base:settings",
        "//rendezvous",
        "//rendezvous:file_store",
        "//tests/cc:groups",
    ],
)

shoal_test(
    name = "file_store_test",
    deps = [
        "//base:interrupt",
        "//rendezvous:file_store",
        "//rendezvous:file_watch",
        "//tests/cc:ranks",
    ],
)

shoal_test(
    name = "file_store_faults_test",
    data = ["//tests/cc:data/file_store_v1.bin"],
    deps = [
        "//base:interrupt",
        "//rendezvous:file_store",
        "//rendezvous:store_format",
        "//tests/cc:ranks",
    ],
)
