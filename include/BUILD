load("//tools:rules.bzl", "shoal_library")

# The headers that `make install` installs. //backend/api implements them.
shoal_library(
    name = "headers",
    hdrs = glob(["shoal/*.h"]),
    includes = ["."],
    visibility = ["//backend/api:__pkg__"],
)
