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
    # A shared library of it, which a dependent project's tests would link, exports nothing.
    native.cc_library(name = name, copts = COPTS + copts, linkstatic = True, **kwargs)

def shoal_binary(name, copts = [], **kwargs):
    native.cc_binary(name = name, copts = COPTS + copts, **kwargs)

def shoal_test(name, deps = [], copts = [], **kwargs):
    """A GoogleTest program, built from `name`.cc."""
    native.cc_test(
        name = name,
        srcs = [name + ".cc"],
        # Test bodies are not what is measured, and they compile twice as fast this way.
        copts = COPTS + ["-O1", "-Wno-dangling-else", "-Wno-sign-compare"] + copts,
        deps = deps + ["@googletest"],
        **kwargs
    )

def shoal_fuzzer(name, **kwargs):
    """A libFuzzer program, built from `name`.cc. It needs Clang, so `//...` leaves it out."""
    shoal_binary(
        name = name,
        testonly = True,
        srcs = [name + ".cc"],
        linkopts = ["-fsanitize=fuzzer"],
        tags = ["manual"],
        **kwargs
    )

def shoal_torch_library(name, deps = [], **kwargs):
    """A library that includes torch. `//...` leaves it out, so that it builds with no torch."""
    shoal_library(
        name = name,
        tags = ["manual"],
        deps = deps + ["@torch"],
        **kwargs
    )

def shoal_python_extension(name, srcs = [], deps = [], **kwargs):
    """The Python module `name` (such as `_C.so`), which exports only its init function."""
    exports = name + ".lds"
    native.genrule(
        name = name + "_exports",
        outs = [exports],
        cmd = "echo '{ global: PyInit_%s; local: *; };' > $@" % name.partition(".")[0],
        tags = ["manual"],
    )
    shoal_binary(
        name = name,
        srcs = srcs + [Label("//tools:torch_stamp.cc")],
        linkopts = ["-Wl,--version-script=$(location {})".format(exports)],
        linkshared = True,
        tags = ["manual"],
        deps = deps + [exports, "@torch//:python"],
        **kwargs
    )
