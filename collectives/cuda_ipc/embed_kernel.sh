#!/bin/bash
# embed_kernel.sh CUDA_HOME SOURCE: prints the definition of image.h. CUDA_HOME may be empty.
set -euo pipefail

echo '#include "collectives/cuda_ipc/image.h"'
if [[ -z $1 ]]; then
  echo 'const void* shoal::cuda_ipc::Image() { return nullptr; }'
  exit
fi

image=$(mktemp)
trap 'rm -f "$image"' EXIT
# No host code is compiled, so the host compiler's version does not matter.
"$1/bin/nvcc" -fatbin -std=c++17 -O3 -I "${2%collectives/cuda_ipc/*}." -o "$image" "$2" \
  --allow-unsupported-compiler --fmad=false \
  -gencode arch=compute_80,code=sm_80 -gencode 'arch=compute_90,code=[sm_90,compute_90]' \
  -Xptxas --warn-on-spills,--warn-on-local-memory-usage,--warning-as-error
echo 'alignas(16) static const unsigned char kImage[] = {'
od -An -v -tu1 "$image" | sed 's/[0-9]\+/&,/g'
echo '};'
echo 'const void* shoal::cuda_ipc::Image() { return kImage; }'
