#!/bin/bash
# Runs Shoal's GPU tests and timings. Needs g++, and a Python with torch and pytest.
#
#   ./run               everything. PYTHON names the interpreter.
#   ./run --build-only  only builds the torch adapter and imports the tests, which needs no GPU.
set -uo pipefail
cd "$(dirname "$0")" || exit
python=${PYTHON:-python3}
export LD_LIBRARY_PATH=$PWD/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}

build_adapter() {
  local libraries python_headers
  mkdir -p build/include
  read -r libraries python_headers < <(
    PYTHONPATH=src/third_party "$python" - <<'END'
import os, locate_torch
torch = locate_torch.locate()
for folder, path in torch["headers"].items():
    if not os.path.lexists(link := f"build/include/{folder}"):
        os.symlink(path, link)
print(torch["libraries"], torch["python_headers"])
END
  ) || return
  # Unoptimised, since it is not what is timed, and as one unit, which reads torch's headers once.
  printf '#include "%s"\n' src/backend/torch/*.cc src/tools/torch_stamp.cc >build/adapter.cc
  g++ -std=c++20 -w -shared -fPIC -fvisibility=hidden -I. -Isrc -isystem build/include \
    -isystem build/include/torch/csrc/api/include -isystem "$python_headers" \
    -o python/shoal/_C.so build/adapter.cc lib/core.a lib/lib*.so.* \
    "$libraries"/lib{torch_python,torch_cpu,c10}.so -ldl -pthread &&
    "$python" -c 'import ctypes, os, torch; ctypes.CDLL("python/shoal/_C.so", os.RTLD_NOW)' &&
    PYTHONPATH=python "$python" -c 'import shoal, torch; print("Built for torch", torch.__version__)'
}

if [[ ${1:-} == --build-only ]]; then
  build_adapter && TEST_ON_GPU=1 PYTHONPATH=python "$python" -m pytest -qq --collect-only -p no:cacheprovider tests
  exit
fi

gpus=$("$python" - 2>/dev/null <<'END'
import ctypes
cuda, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
cuda.cuInit(0), cuda.cuDeviceGetCount(ctypes.byref(count))
print(count.value)
END
)
if ((${gpus:-0} == 0)); then
  echo "There is no GPU here, or no CUDA driver." >&2
  exit 1
fi
command -v nvidia-smi >/dev/null && nvidia-smi --query-gpu=name,driver_version --format=csv

# The C++ programs use the NCCL that came with torch, if one did, as the Python tests do.
if nccl=$("$python" -c 'import nvidia.nccl; print(*nvidia.nccl.__path__)' 2>/dev/null); then
  LD_LIBRARY_PATH=$nccl/lib:$LD_LIBRARY_PATH
fi
export TEST_ON_GPU=1
failed=()
step() {
  echo "== $1"
  "${@:2}" || failed+=("$1")
}

build_adapter &>build.log &
building=$!
step "C++ streams and memory" timeout 60 bin/memory_test --gtest_brief=1
step "C++ groups" timeout 150 bin/group_test --gtest_brief=1 --gtest_filter=-Double/*
step "the adapter's build" wait $building
cat build.log
step Python env PYTHONPATH=python timeout 420 "$python" -m pytest -q --tb=short -p no:cacheprovider tests
# A recent NCCL takes several ranks on one GPU, so the kernel can be timed against it there too.
can_share='import gpus; raise SystemExit(not gpus.NCCL_SHARES_GPUS)'
if ((gpus == 1)) && PYTHONPATH=python:tests "$python" -c "$can_share"; then
  export NCCL_MULTI_RANK_GPU_ENABLE=1
fi
step timings timeout 40 bin/cuda_speed "$gpus" 16 4096 65536 1048576

((${#failed[@]} == 0)) || { printf 'Failed: %s\n' "${failed[@]}" >&2; exit 1; }
echo "All passed in $SECONDS s."
