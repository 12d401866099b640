load("//tools:rules.bzl", "shoal_python_extension")

shoal_python_extension(
    name = "_C.so",
    srcs = ["module.cc"],
)
