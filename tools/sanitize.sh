#!/bin/bash
# sanitize.sh address | thread | fuzz [LIBFUZZER_OPTION...] | compile
#
# `compile` only fills the disk cache for the others, with a Bazel of its own, so that it can run
# beside other work in this checkout.
set -euo pipefail
cd "$(dirname "$0")/.."

# Unoptimised and instrumented, the tests run many times as slowly.
options=(--test_env=SOAK_ROUNDS=4 --local_test_jobs=2 --test_timeout=900)
address=(--config=asan //tests/cc/... //tests/cuda:all)
thread=(--config=tsan //tests/cc:protocol_tests)
fuzzers=(//tests/fuzz:{messages,store_file,ticket}_fuzzer)

case $1 in
  address) tools/bazel.sh test "${options[@]}" "${address[@]}" ;;
  thread) tools/bazel.sh test "${options[@]}" "${thread[@]}" ;;
  fuzz)
    tools/bazel.sh build --config=asan "${fuzzers[@]}"
    for fuzzer in bazel-bin/tests/fuzz/{messages,store_file,ticket}_fuzzer; do
      "$fuzzer" -seed=1 -max_total_time=5 -max_len=1024 -timeout=60 -verbosity=0 -print_funcs=0 \
        -print_final_stats=1 -artifact_prefix="${TMPDIR:-/tmp}/" "${@:2}"
    done
    ;;
  compile)
    output=$(mktemp -d)
    trap 'chmod -R u+w "$output"; rm -rf "$output"' EXIT
    build=(--batch --output_base="$output" build --experimental_convenience_symlinks=ignore)
    tools/bazel.sh "${build[@]}" "${thread[@]}"
    tools/bazel.sh "${build[@]}" "${address[@]}" "${fuzzers[@]}"
    ;;
esac
