"""Runs the GPU tests on torch's CUDA build with no GPU, over the doubles of tests/cuda.

    simulate.py [PYTEST_OPTION...]

CUDA_DOUBLES names the folder that holds the doubles, if it is not Bazel's.
"""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
# In the order in which they need each other.
PRELOADED = ("libcuda.so.1", "libcudart.so.13", "libnccl.so.2")


def write_traps(torch_libraries, library):
    """Defines all that torch imports of CUDA and NCCL. A function that no double has aborts."""
    listing = subprocess.check_output(["nm", "-Du", *torch_libraries.glob("*.so")], text=True)
    names = set(re.findall(r" U ((?:_*cuda|nccl|cu(?!File))[A-Z]\w*)", listing))
    # It also asks for the driver's functions by name, and needs all but those for logs.
    strings = (torch_libraries / "libc10_cuda.so").read_bytes().decode("latin-1")
    names |= set(re.findall(r"\b(cu(?!Logs)[A-Z][A-Za-z0-9]+)\0", strings))
    source = "#include <err.h>\n#include <stdlib.h>\n" + "".join(
        f'void {name}(void) {{ warnx("the CUDA double lacks {name}"); abort(); }}\n'
        for name in names
    )
    command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)


def main():
    torch_libraries = Path(importlib.util.find_spec("torch").origin).parent / "lib"
    if not (torch_libraries / "libtorch_cuda.so").exists():
        sys.exit("The simulation needs a CUDA 13 build of torch: TORCH_ENV=newest or pypi2.13.")
    built = Path(os.environ.get("CUDA_DOUBLES", HERE.parents[1] / "bazel-bin/tests/cuda"))
    with tempfile.TemporaryDirectory() as folder:
        for name in (*PRELOADED, "libdouble_aten.so"):
            shutil.copy(built / name, folder)  # The next build may be for another torch.
        write_traps(torch_libraries, Path(folder, "libtraps.so"))
        environment = os.environ | {
            "CUDA_DOUBLES": folder,
            # Torch's libraries name their own folders, so LD_LIBRARY_PATH would do nothing.
            "LD_PRELOAD": " ".join(f"{folder}/{name}" for name in (*PRELOADED, "libtraps.so")),
            "OMP_NUM_THREADS": "1",
            "TMPDIR": folder,
        }
        environment.pop("TEST_ON_GPU", None)
        command = [sys.executable, "-m", "pytest", str(HERE), *sys.argv[1:]]
        sys.exit(subprocess.run(command, env=environment).returncode)


if __name__ == "__main__":
    main()
