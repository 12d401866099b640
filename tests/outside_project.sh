#!/bin/bash
# Builds and runs a Bazel project that depends on this checkout, as docs/install.md describes.
# With --nobuild it only resolves the project's targets, which saves compiling the library again.
set -euo pipefail
shoal=$(realpath "$(dirname "$0")/..")
folder=$(mktemp -d)
trap 'chmod -R u+w "$folder"; rm -rf "$folder"' EXIT
mkdir "$folder/project"
cd "$folder/project"

cat >.bazelrc <<END
always --noenable_bzlmod
# The sandbox of Bazel 7 hides /tmp, where the checkout may be.
build --sandbox_add_mount_pair=/tmp
END
cat >WORKSPACE <<END
local_repository(name = "shoal", path = "$shoal")
load("@shoal//third_party:repositories.bzl", "offline_rules", "shoal_dependencies")
offline_rules()
shoal_dependencies()
END
cat >BUILD <<'END'
cc_binary(
    name = "main",
    srcs = ["main.cc"],
    copts = ["-std=c++20"],
    deps = [
        "@shoal//backend:process_group",
        "@shoal//backend/cuda:cuda_group",
        "@shoal//rendezvous:file_store",
    ],
)
END
cat >main.cc <<'END'
#include <iostream>
#include <vector>
#include "backend/cuda/cuda_group.h"
#include "backend/process_group.h"
#include "rendezvous/file_store.h"
int main(int, char** argv) {
  auto store = shoal::FileStore::Open(argv[1], 1).value();
  auto group = shoal::ProcessGroup::Create(*store, 0, 1).value();
  std::vector<float> values = {42};
  std::cout << group->Run(shoal::AllReduce(values)) << " " << values[0];
  // A GPU that is not there is an error, with a driver or without one.
  return shoal::CudaGroup::Create(*store, 0, 1, 999).ok();
}
END
"$shoal/tools/bazel.sh" --batch --output_base="$folder/output" build --noshow_progress "$@" //:main
if [[ ${1:-} == --nobuild ]]; then exit; fi
said=$(bazel-bin/main "$folder/store")
echo "The outside project says: $said"
[[ $said == "OK 42" ]]
