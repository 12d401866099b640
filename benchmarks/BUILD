load("//tools:rules.bzl", "shoal_binary", "shoal_library")

shoal_library(
    name = "timing",
    hdrs = ["timing.h"],
)

shoal_library(
    name = "contender",
    hdrs = ["contender.h"],
    deps = [":timing"],
)

shoal_library(
    name = "forked_ranks",
    hdrs = ["forked_ranks.h"],
)

shoal_binary(
    name = "shoal_speed",
    srcs = ["shoal_speed.cc"],
    copts = ["-O3"],
    deps = [
        ":contender",
        ":forked_ranks",
        "//allocator",
        "//backend:process_group",
        "//rendezvous:file_store",
    ],
)

shoal_binary(
    name = "mpi_speed",
    srcs = ["mpi_speed.cc"],
    copts = ["-O3"],
    deps = [
        ":contender",
        "@mpi",
    ],
)

shoal_binary(
    name = "floor_speed",
    srcs = ["floor_speed.cc"],
    copts = ["-O3"],
    deps = [
        ":contender",
        ":forked_ranks",
    ],
)

shoal_binary(
    name = "cuda_speed",
    srcs = ["cuda_speed.cc"],
    deps = [
        ":forked_ranks",
        ":timing",
        "//allocator",
        "//backend/cuda:cuda_engine",
        "//collectives/nccl:library",
        "//cuda:gpu",
        "//rendezvous:file_store",
        "//stream:copy",
    ],
)

shoal_binary(
    name = "record_speed",
    srcs = ["record_speed.cc"],
    deps = [
        ":timing",
        "//collectives/group:call_record",
    ],
)
