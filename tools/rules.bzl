"""C++ rules that carry Shoal's compiler flags, so that they hold in a dependent workspace too."""

load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library", "cc_test")

COPTS = [
    "-std=c++20",
    "-Wall",
    "-Wextra",
    "-Wno-missing-field-initializers",
    "-fvisibility=hidden",
    # A fused multiply-add rounds differently, and results must not depend on the CPU.
    "-ffp-contract=off",
]

# For code in libshoal.so, whose version script decides what is exported.
EXPORTED_COPTS = [
    "-fvisibility=default",
    "-fvisibility-inlines-hidden",
    "-fno-semantic-interposition",
]

# The tag of a library whose sources package.bzl must not merge with others.
COMPILED_ALONE = "compiled_alone"

def shoal_library(name, copts = [], tags = [], **kwargs):
    """A C++ library that does not include torch."""
    if (copts or "textual_hdrs" in kwargs) and not kwargs.get("testonly"):
        copts = EXPORTED_COPTS + copts
        tags = [COMPILED_ALONE] + tags

    # A shared library of it, which a dependent project's tests would link, exports nothing.
    cc_library(name = name, copts = COPTS + copts, linkstatic = True, tags = tags, **kwargs)

def shoal_binary(name, copts = [], **kwargs):
    cc_binary(name = name, copts = COPTS + copts, **kwargs)

def shoal_test(name, deps = [], copts = [], **kwargs):
    """A GoogleTest program, built from `name`.cc."""
    cc_test(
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
        visibility = ["//:__subpackages__"],
        deps = deps + [exports, "@torch//:python"],
        **kwargs
    )
