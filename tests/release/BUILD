# tests/outside_project.sh builds this folder in another workspace, so it loads none of Shoal's
# rules, and names Shoal's targets as a dependent project does.

cc_library(
    name = "program",
    testonly = True,
    srcs = ["release_test.cc"],
    copts = [
        "-std=c++20",
        "-O0",
        "-U_FORTIFY_SOURCE",
    ],
    linkstatic = True,
    deps = [
        "@absl",
        "@googletest",
        "@shoal//allocator",
        "@shoal//allocator:block",
        "@shoal//allocator:memory",
        "@shoal//allocator:stats",
        "@shoal//backend:process_group",
        "@shoal//backend/cuda:cuda_group",
        "@shoal//collectives:message",
        "@shoal//collectives/gloo:gloo_network",
        "@shoal//rendezvous:file_store",
        "@shoal//rendezvous:store",
        "@shoal//stream",
        "@shoal//stream:copy",
        "@shoal//stream:event",
    ],
    alwayslink = True,
)

cc_test(
    name = "release_test",
    args = ["--gtest_filter=-ReleaseOnGpuTest.*"],
    deps = [":program"],
)

cc_test(
    name = "release_on_gpu_double_test",
    args = ["--gtest_filter=ReleaseOnGpuTest.*"],
    data = [
        "@shoal//tests/cuda:libcuda.so.1",
        "@shoal//tests/cuda:libnccl.so.2",
    ],
    env = {"LD_PRELOAD": "tests/cuda/libcuda.so.1 tests/cuda/libnccl.so.2"},
    deps = [":program"],
)
