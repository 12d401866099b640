# The files that pip, `make wheel` and `make install` install. `//...` leaves them out.

load("//tools:package.bzl", "shoal_shared_library")

# The core. A process must hold only one copy, as two would drop each other's record locks.
shoal_shared_library(
    name = "libshoal.so.0",
    exports = "library.lds",
    deps = [
        "//backend/api",
        "//rendezvous:threaded_store",
    ],
)

# Apart from the core, because torch has a Gloo of its own.
shoal_shared_library(
    name = "libshoal_gloo.so.0",
    links = ["libshoal.so.0"],
    exports = "library.lds",
    deps = ["//backend/api:gloo"],
)

# The adapter for one minor version of torch.
shoal_shared_library(
    name = "_C.so",
    copts = [],
    links = ["libshoal.so.0"],
    exports = "adapter.lds",
    deps = ["//backend/torch:_C.so"],
)
