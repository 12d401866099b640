#!/bin/bash
# sanitize.sh address | thread | fuzz [LIBFUZZER_OPTION...]
set -euo pipefail
cd "$(dirname "$0")/.."

# Unoptimised and instrumented, the tests run many times as slowly.
options=(--test_env=SOAK_ROUNDS=4 --local_test_jobs=2)

case $1 in
  address) tools/bazel.sh test --config=asan "${options[@]}" //tests/cc:all //tests/cuda:all ;;
  thread) tools/bazel.sh test --config=tsan "${options[@]}" //tests/cc:protocol_tests ;;
  fuzz)
    tools/bazel.sh build --config=asan //tests/fuzz:{messages,store_file,ticket}_fuzzer
    for fuzzer in bazel-bin/tests/fuzz/{messages,store_file,ticket}_fuzzer; do
      "$fuzzer" -seed=1 -max_total_time=5 -max_len=1024 -timeout=60 -verbosity=0 -print_funcs=0 \
        -print_final_stats=1 -artifact_prefix="${TMPDIR:-/tmp}/" "${@:2}"
    done
    ;;
esac
