"""The PEP 517 backend: Bazel compiles the extension, and setuptools writes the archives.

setuptools runs on a temporary copy of the sources, so that a build leaves nothing in the checkout.
"""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from setuptools import build_meta

ROOT = Path(__file__).resolve().parent.parent
BAZEL = ["bash", str(ROOT / "tools/bazel.sh")]
OLDEST_TORCH = (2, 11)
ANY_TORCH = "torch>={}.{}".format(*OLDEST_TORCH)

SETUP_PY = """\
import setuptools

class BinaryDistribution(setuptools.Distribution):
    def has_ext_modules(self):
        return True

setuptools.setup(distclass=BinaryDistribution, install_requires=[{requirement!r}])
"""

Settings = dict[str, str | list[str]] | None


class Torch(NamedTuple):
    """A torch to build against, and the interpreter and variables under which it is found."""

    python: str
    environment: dict[str, str]
    version: tuple[int, ...]
    python_headers: Path

    @property
    def requirement(self) -> str:
        """A build serves one minor version, because c10d's classes change between them."""
        return "torch=={}.{}.*".format(*self.version)


def _probe(python: str, environment: dict[str, str]) -> Torch | None:
    """The torch of `python`, if it has one and can load the modules that this Python can."""
    if not shutil.which(python):
        return None
    command = [python, str(ROOT / "third_party/locate_torch.py")]
    found = json.loads(subprocess.check_output(command, env=environment))
    if not found or found["python_abi"] != sysconfig.get_config_var("SOABI"):
        return None
    version = tuple(int(part) for part in found["version"].split(".")[:2])
    if version < OLDEST_TORCH:
        sys.exit(
            f"Shoal needs {ANY_TORCH}, but {python} has torch {found['version']}. "
            f"Upgrade it with: {python} -m pip install --upgrade torch"
        )
    return Torch(python, environment, version, Path(found["python_headers"]))


def _target_pythons() -> Iterator[str]:
    """The interpreters that may own the environment being installed into, likeliest first."""
    if not re.search(r"build-env-|/builds-v\d", sys.prefix):
        yield sys.executable
        return
    # `python -m build` and uv run this in a throwaway virtual environment.
    installer = Path(f"/proc/{os.getppid()}")
    program = os.fsdecode((installer / "cmdline").read_bytes().partition(b"\0")[0])
    if re.search(r"/python[^/]*$", program):
        yield str((installer / "cwd").resolve() / program)
    for variable in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        if variable in os.environ:
            yield f"{os.environ[variable]}/bin/python"


def _target_torch() -> Torch | None:
    """The torch of the environment being installed into, which build isolation hides."""
    environment = dict(os.environ)
    if "pip-build-env-" in environment.get("PYTHONPATH", ""):
        del environment["PYTHONPATH"]
        environment.pop("PYTHONNOUSERSITE", None)
    if python := environment.get("SHOAL_PYTHON"):
        return _probe(shutil.which(python) or python, environment) or sys.exit(
            f"SHOAL_PYTHON ({python}) must be the same version of Python as {sys.executable}, "
            "with torch installed."
        )
    return next(filter(None, (_probe(python, environment) for python in _target_pythons())), None)


def _torch() -> Torch:
    """The target's torch, or else the one that the installer fetched for this build."""
    return (
        _target_torch()
        or _probe(sys.executable, dict(os.environ))
        or sys.exit(
            f"torch is not installed. Install it with: {sys.executable} -m pip install torch"
        )
    )


def _check_tools(python_headers: Path) -> None:
    """Names everything that is missing at once, where Bazel would name the first."""

    def has_headers(folder: str) -> bool:
        return any(Path(root, "include", folder).is_dir() for root in ("/usr", "/usr/local"))

    has_bazel = subprocess.run([*BAZEL, "--version"], cwd=ROOT, capture_output=True).returncode == 0
    needs = [
        ("Bazel 4 to 7", "bazel-bootstrap", has_bazel),
        ("a C++ compiler", "g++", shutil.which(os.environ.get("CC", "g++"))),
        ("Python's headers", "python3-dev", (python_headers / "Python.h").exists()),
        ("Abseil", "libabsl-dev", has_headers("absl")),
        ("Highway", "libhwy-dev", has_headers("hwy")),
    ]
    if missing := {name: package for name, package, present in needs if not present}:
        sys.exit(
            f"Building Shoal needs {', '.join(missing)}. "
            f"Install with: sudo apt-get install {' '.join(missing.values())}"
        )


def _compile(torch: Torch, package: Path) -> None:
    """Builds the extension into the folder `package`."""
    _check_tools(torch.python_headers)
    with tempfile.TemporaryDirectory(prefix="shoal-bazel-") as output_base:
        # --batch starts no server.
        command = [*BAZEL, "--batch", f"--output_base={output_base}", "build"]
        command += ["--experimental_convenience_symlinks=ignore", "//backend/torch:_C.so"]
        environment = torch.environment | {"SHOAL_PYTHON": torch.python}
        if subprocess.run(command, cwd=ROOT, env=environment).returncode != 0:
            sys.exit("Bazel could not build Shoal. Its messages are above.")
        (library,) = Path(output_base).glob("execroot/*/bazel-out/*/bin/backend/torch/_C.so")
        # A running program may have the old file mapped.
        (package / "_C.so").unlink(missing_ok=True)
        shutil.copyfile(library, package / "_C.so")


@contextlib.contextmanager
def _staged(requirement: str) -> Iterator[Path]:
    """Enters a copy of the sources that is a setuptools project with this one requirement."""
    ignored = [line.strip("/") for line in (ROOT / ".gitignore").read_text().splitlines()]
    previous = Path.cwd()
    with tempfile.TemporaryDirectory(prefix="shoal-stage-") as folder:
        stage = Path(folder, "shoal")
        shutil.copytree(ROOT, stage, symlinks=True, ignore=shutil.ignore_patterns(".git", *ignored))
        (stage / "setup.py").write_text(SETUP_PY.format(requirement=requirement))
        (stage / "MANIFEST.in").write_text("graft .\nexclude MANIFEST.in setup.py\n")
        os.chdir(stage)
        try:
            yield stage
        finally:
            os.chdir(previous)


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    """Asks for a torch only when the target has none."""
    if _target_torch():
        return []
    _check_tools(Path(sysconfig.get_path("include")))  # before a download of gigabytes
    return [ANY_TORCH]


def prepare_metadata_for_build_wheel(
    metadata_directory: str, config_settings: Settings = None
) -> str:
    """Writes the wheel's metadata without compiling."""
    destination = os.path.abspath(metadata_directory)
    with _staged(_torch().requirement):
        return build_meta.prepare_metadata_for_build_wheel(destination)


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    """Builds a wheel for this Python and one minor version of torch."""
    torch, destination = _torch(), os.path.abspath(wheel_directory)
    with _staged(torch.requirement) as stage:
        _compile(torch, stage / "python/shoal")
        return build_meta.build_wheel(destination)


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    """Builds the extension in place, and a wheel that points at the checkout."""
    torch, destination = _torch(), os.path.abspath(wheel_directory)
    _compile(torch, ROOT / "python/shoal")
    with _staged(torch.requirement) as stage:
        shutil.rmtree(stage / "python")
        (stage / "python").symlink_to(ROOT / "python")
        return build_meta.build_editable(destination)


def build_sdist(sdist_directory: str, config_settings: Settings = None) -> str:
    """Archives everything that git does not ignore."""
    destination = os.path.abspath(sdist_directory)
    with _staged(ANY_TORCH):
        return build_meta.build_sdist(destination)


get_requires_for_build_editable = get_requires_for_build_wheel
prepare_metadata_for_build_editable = prepare_metadata_for_build_wheel
