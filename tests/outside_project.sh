#!/bin/bash
# Builds and runs tests/release in a Bazel project that depends on this checkout, as
# docs/install.md describes. Arguments go to Bazel.
set -euo pipefail
shoal=$(realpath "$(dirname "$0")/..")
folder=$(mktemp -d)
trap 'chmod -R u+w "$folder"; rm -rf "$folder"' EXIT
cp -r "$shoal/tests/release" "$folder/project"
cd "$folder/project"

cat >.bazelrc <<END
always --noenable_bzlmod
# The sandbox of Bazel 7 hides /tmp, where the checkout may be.
build --sandbox_add_mount_pair=/tmp
# These only save time: kernels for one instruction set, and a cache that outlasts a change of PATH.
build --copt=-DHWY_COMPILE_ONLY_STATIC --incompatible_strict_action_env
END
cat >WORKSPACE <<END
local_repository(name = "shoal", path = "$shoal")
load("@shoal//third_party:repositories.bzl", "offline_rules", "shoal_dependencies")
offline_rules()
shoal_dependencies()
END
"$shoal/tools/bazel.sh" --batch --output_base="$folder/output" test --noshow_progress \
  --test_output=errors "$@" //:release_test
