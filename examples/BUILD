load("//tools:rules.bzl", "COPTS")

# A test as well as a program, so that it can't rot.
cc_test(
    name = "fork_all_reduce",
    srcs = ["fork_all_reduce.cc"],
    copts = COPTS,
    deps = [
        "//backend:process_group",
        "//rendezvous:file_store",
    ],
)
