"""C++ rules that carry Shoal's compiler flags, so that they hold in a dependent workspace too."""

COPTS = [
    "-std=c++20",
    "-Wall",
    "-Wextra",
    "-Wno-missing-field-initializers",
    "-fvisibility=hidden",
    # A fused multiply-add rounds differently, and results must not depend on the CPU.
    "-ffp-contract=off",
]

def shoal_library(name, copts = [], **kwargs):
    native.cc_library(name = name, copts = COPTS + copts, **kwargs)

def shoal_binary(name, copts = [], **kwargs):
    native.cc_binary(name = name, copts = COPTS + copts, **kwargs)

def shoal_test(name, deps = [], copts = [], **kwargs):
    """A GoogleTest program, built from `name`.cc."""
    native.cc_test(
        name = name,
        srcs = [name + ".cc"],
        # Test bodies are not what is measured, and they compile twice as fast this way.
        copts = COPTS + ["-O1"] + copts,
        deps = deps + ["@googletest"],
        **kwargs
    )
