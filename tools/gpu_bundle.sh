#!/bin/bash
# Writes dist/gpu-bundle: the GPU tests, for a host with a GPU but with no Bazel and no network.
set -euo pipefail
cd "$(dirname "$0")/.."
out=dist/gpu-bundle
folders=(base cuda ipc rendezvous stream allocator collectives backend)
programs=(tests/cuda/memory_test tests/cuda/group_test benchmarks/cuda_speed)

tools/bazel.sh build "${folders[@]/%//...}" "${programs[@]}"
if grep -q nullptr bazel-bin/collectives/cuda_ipc/image.cc; then
  echo "The bundle needs nvcc 12 or later, in /usr/local/cuda or in CUDA_HOME." >&2
  exit 1
fi

rm -rf $out
mkdir -p $out/{bin,lib,src,tests}
install -s "${programs[@]/#/bazel-bin/}" $out/bin
install tools/gpu_bundle_run.sh $out/run

# All that does not include torch goes compiled. The adapter is built against the host's torch.
objects=(bazel-bin/collectives/cuda_ipc/_objs/image/image.pic.o)
while read -r source; do
  objects+=("bazel-bin/$(dirname "$source")"/_objs/*/"$(basename "$source" .cc).pic.o")
done < <(find "${folders[@]}" -name '*.cc' ! -path 'backend/torch/*' ! -path 'backend/api/*')
ar qcs $out/lib/core.a "${objects[@]}"
ldd $out/bin/group_test | awk '/libabsl|libhwy/ { print $3 }' | xargs cp -t $out/lib

find "${folders[@]}" -name '*.h' -print0 | xargs -0 cp --parents -t $out/src
cp --parents backend/torch/*.cc tools/torch_stamp.cc third_party/locate_torch.py $out/src
cp -r /usr/include/absl $out/src
find python -name '*.py' -print0 | xargs -0 cp --parents -t $out
cp tests/gpu/*.py $out/tests
find tests/python -maxdepth 1 -name '*.py' ! -name 'test_*' ! -name conftest.py -exec cp -t $out/tests {} +
du -sh $out
