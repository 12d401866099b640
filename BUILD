exports_files(["WORKSPACE"])

# The API of include/shoal, for other Bazel projects.
alias(
    name = "shoal",
    actual = "//backend/api",
    tags = ["manual"],
    visibility = ["//visibility:public"],
)

# What GlooNetwork() needs besides.
alias(
    name = "gloo",
    actual = "//backend/api:gloo",
    tags = ["manual"],
    visibility = ["//visibility:public"],
)
