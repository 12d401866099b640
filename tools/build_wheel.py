"""Builds the portable wheel for this Python into dist/. `make wheel` installs what this needs.

The wheel holds the core once, and an adapter for each minor version of torch. It must run where
torch's own wheels do, so it is built for glibc 2.28 and the C++ library of that age.
"""

import argparse
import os
import subprocess
import sys
import sysconfig
import tempfile
import venv
import zipfile
from fnmatch import fnmatch
from pathlib import Path

import build_backend
from setuptools import build_meta

TORCH_MINORS = ["2.13", "2.14", "2.15", "2.16"]

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "shoal")
# tools/setup.sh installs these two from conda-forge.
COMPILER = CACHE / "manylinux-compiler"
OLD_LIBSTDCXX = CACHE / "manylinux-libstdcxx/lib/libstdc++.so.6"
GCC = COMPILER / "bin/x86_64-conda-linux-gnu-gcc"
TAG = "manylinux_2_28_x86_64"

# `import torch` has loaded these by the time that an adapter is loaded.
TORCH_LIBRARIES = ["libc10.so", "libtorch_cpu.so", "libtorch_python.so"]
# Parts of these projects are compiled into the adapters from their headers.
TORCH_LICENSES = {
    "pytorch": "LICENSE",
    "pybind11": "third_party/pybind11/LICENSE",
    "fmt": "third_party/fmt/LICENSE",
}
TORCH_FILES = [
    "torch/__init__.py",
    "torch/version.py",
    "torch/include/*",
    *(f"torch/lib/{name}" for name in TORCH_LIBRARIES),
    *(f"*.dist-info/licenses/{path}" for path in TORCH_LICENSES.values()),
]


def fetch_torch(minor: str) -> Path:
    """An environment with as much of PyPI's torch as compiling needs. It can't be imported."""
    folder = CACHE / "torch-headers" / f"{sysconfig.get_config_var('SOABI')}-{minor}"
    if (folder / ".complete").exists() and (folder / "bin/python").exists():
        return folder
    print(f"Fetching the headers of torch {minor}", flush=True)
    venv.create(folder, clear=True, symlinks=True)
    with tempfile.TemporaryDirectory() as download:
        pip = [sys.executable, "-m", "pip", "download", "-q", "--disable-pip-version-check"]
        if subprocess.run([*pip, "--no-deps", "-d", download, f"torch=={minor}.*"]).returncode:
            sys.exit(f"pip found no torch {minor} for this Python. Name the others with --torch.")
        with zipfile.ZipFile(next(Path(download).iterdir())) as wheel:
            names = [n for n in wheel.namelist() if any(fnmatch(n, p) for p in TORCH_FILES)]
            wheel.extractall(next(folder.glob("lib/*/site-packages")), names)
    (folder / ".complete").touch()
    return folder


def library_prefix() -> Path:
    """A prefix with conda-forge's static Abseil, and the Highway that the tests run on."""
    highway = subprocess.check_output(["g++", "-print-file-name=libhwy.so"], text=True).strip()
    links = {"include/absl": COMPILER / "include/absl", "lib/libhwy.so": Path(highway).resolve()}
    links["include/hwy"] = Path("/usr/include/hwy")
    links |= {f"lib/{archive.name}": archive for archive in COMPILER.glob("lib/libabsl_*.a")}
    prefix = CACHE / "manylinux-libraries"
    for name, target in links.items():
        (prefix / name).parent.mkdir(parents=True, exist_ok=True)
        (prefix / name).unlink(missing_ok=True)
        (prefix / name).symlink_to(target)
    return prefix


def bazel_flags() -> list[str]:
    # As with Red Hat's toolsets, which build torch: the system's C++ library gives what it had in
    # 2018, exceptions and locales among it, and the few newer functions are linked statically.
    cxx_libraries = f"-Wl,{OLD_LIBSTDCXX},-l:libstdc++.a"
    variables = {
        "CC": GCC,
        "BAZEL_LINKLIBS": cxx_libraries.replace(":", "%:") + ":-lm",
        "SHOAL_LIBRARY_PREFIX": library_prefix(),
    }
    flags = [f"--repo_env={name}={value}" for name, value in variables.items()]
    return [*flags, f"--define=first_linkopt={cxx_libraries}"]


def add_notices(stage: Path, torch: Path) -> None:
    """Writes the licenses of what the wheel holds, under names that setuptools packs."""
    apache = Path("/usr/share/common-licenses/Apache-2.0")
    notices = {
        "abseil": [Path("/usr/share/doc/libabsl-dev/copyright"), apache],
        "highway": [Path("/usr/share/doc/libhwy-dev/copyright"), apache],
        "gcc": [COMPILER / "share/licenses/libstdc++/RUNTIME.LIBRARY.EXCEPTION"],
    }
    licenses = next(torch.glob("lib/*/site-packages/torch-*.dist-info/licenses"))
    notices |= {name: [licenses / path] for name, path in TORCH_LICENSES.items()}
    for name, files in notices.items():
        (stage / f"NOTICE.{name}.txt").write_bytes(b"\n".join(file.read_bytes() for file in files))


def requirement(minors: list[str]) -> str:
    numbers = sorted(int(minor.split(".")[1]) for minor in minors)
    gaps = [f",!=2.{n}.*" for n in range(numbers[0], numbers[-1]) if n not in numbers]
    return f"torch>=2.{numbers[0]},<2.{numbers[-1] + 1}" + "".join(gaps)


def repair(wheel: Path, destination: Path) -> None:
    """Has auditwheel check the wheel against the tag, and copy Highway into it."""
    command = [sys.executable, "-m", "auditwheel", "repair", "--plat", TAG, "--only-plat"]
    command += [f"--exclude={name}" for name in TORCH_LIBRARIES]
    # patchelf is beside this Python.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    command += ["-w", str(destination), str(wheel)]
    if subprocess.run(command, env=os.environ | {"PATH": path}).returncode:
        sys.exit("auditwheel refused the wheel. Its messages are above.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", nargs="+", default=TORCH_MINORS, metavar="MINOR")
    minors = parser.parse_args().torch
    torches = {minor: fetch_torch(minor) for minor in minors}
    flags = bazel_flags()
    with build_backend.staged(requirement(minors)) as stage:
        package = stage / "python/shoal"
        for minor, torch in torches.items():
            print(f"Compiling Shoal for torch {minor}", flush=True)
            python = str(torch / "bin/python")
            build_backend.compile_package(python, dict(os.environ), package, *flags)
            (package / "_C.so").rename(package / f"_C.torch{minor}.so")
        add_notices(stage, torches[minors[-1]])
        repair(stage / build_meta.build_wheel(str(stage)), build_backend.ROOT / "dist")


if __name__ == "__main__":
    main()
