#!/bin/bash
# Runs Bazel: $BAZEL, or else a supported version on PATH, or else the one that `make` installed.
set -eu
cache=${XDG_CACHE_HOME:-$HOME/.cache}/shoal

find_bazel() {
  local candidate
  while read -r candidate; do
    # Debian's 4.2.3 reports no version.
    if [[ $("$candidate" --version 2>/dev/null) =~ ^bazel\ ([4-7]\.|no_version) ]]; then
      echo "$candidate"
      return
    fi
  done < <(type -ap bazel; echo "$cache/bazel/bin/bazel")
  echo "Bazel 4 to 7 is not installed. Install it with: sudo apt-get install bazel-bootstrap" >&2
  return 1
}
bazel=${BAZEL:-$(find_bazel)}
if [[ $* == --version ]]; then exec "$bazel" --version; fi

# conda-forge's Bazel needs the Java beside it, and finds it only in an activated environment.
arguments=()
jvm=${bazel%/bin/*}/lib/jvm
if [[ -x $jvm/bin/java ]]; then arguments+=("--server_javabase=$jvm"); fi

# One cache for all checkouts and for pip's builds, unless user.bazelrc names another.
while [[ ${1:-} == -* ]]; do arguments+=("$1"); shift; done
if [[ ${1:-} =~ ^(build|run|test)$ ]] && ! grep -qs disk_cache user.bazelrc; then
  arguments+=("$1" "--disk_cache=$cache/disk")
  shift
fi
exec "$bazel" "${arguments[@]}" "$@"
