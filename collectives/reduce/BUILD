load("//tools:rules.bzl", "shoal_library")

shoal_library(
    name = "reduce",
    srcs = [
        "float_mode.h",
        "reduce.cc",
        "scalar_kernels.cc",
        "scalar_kernels.h",
        "small_float.h",
    ],
    hdrs = ["reduce.h"],
    # Highway compiles these once for each instruction set, by including them again.
    textual_hdrs = [
        "formats-inl.h",
        "operations-inl.h",
        "reduce.cc",
    ],
    visibility = [
        "//backend:__subpackages__",
        "//benchmarks:__subpackages__",
        "//collectives:__subpackages__",
        "//tests:__subpackages__",
    ],
    deps = [
        "//collectives:dtype",
        "//collectives:reduction",
        "@highway",
    ],
)
