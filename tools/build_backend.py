"""The PEP 517 backend: Bazel compiles the extension, and setuptools writes the archives.

setuptools runs on a temporary copy of the sources, so that a build leaves nothing in the checkout.
"""

import contextlib
import json
import os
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
LIBRARIES = ("_C.so", "libshoal.so.0")
PROGRESS = [
    "--show_progress",
    "--curses=no",
    "--show_progress_rate_limit=5",
    "--progress_report_interval=10",
]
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


def _target_torch(settings: Settings) -> Torch | None:
    """The torch of the environment being installed into, which build isolation hides."""
    environment = dict(os.environ)
    if "pip-build-env-" in environment.get("PYTHONPATH", ""):
        del environment["PYTHONPATH"]
        environment.pop("PYTHONNOUSERSITE", None)
    if named := (settings or {}).get("python") or environment.get("SHOAL_PYTHON"):
        python = named if isinstance(named, str) else named[-1]
        return _probe(os.path.abspath(shutil.which(python) or python), environment) or sys.exit(
            f"{python}, which SHOAL_PYTHON or `-C python=` names, must be the same version of "
            f"Python as {sys.executable}, with torch installed."
        )
    # pip runs this with the target's interpreter. uv and `python -m build` use a temporary one.
    active = [environment.get(variable) for variable in ("VIRTUAL_ENV", "CONDA_PREFIX")]
    pythons = [sys.executable, *(f"{prefix}/bin/python" for prefix in active if prefix)]
    return next(filter(None, (_probe(python, environment) for python in pythons)), None)


def _torch(settings: Settings) -> Torch:
    """The target's torch, or else the one that the installer fetched for this build."""
    return (
        _target_torch(settings)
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


def compile_package(python: str, environment: dict[str, str], package: Path, *flags: str) -> None:
    """Builds the core, and the adapter for the torch of `python`, into the folder `package`."""
    with tempfile.TemporaryDirectory(prefix="shoal-bazel-") as output_base:
        # --batch starts no server.
        command = [*BAZEL, "--batch", f"--output_base={output_base}", "build", *PROGRESS, *flags]
        command += ["--experimental_convenience_symlinks=ignore"]
        command += [f"//backend/package:{name}" for name in LIBRARIES]
        environment = environment | {"SHOAL_PYTHON": python}
        if subprocess.run(command, cwd=ROOT, env=environment).returncode != 0:
            sys.exit("Bazel could not build Shoal. Its messages are above.")
        (built,) = Path(output_base).glob("execroot/*/bazel-out/*/bin/backend/package")
        for name in LIBRARIES:
            # A running program may have the old file mapped.
            (package / name).unlink(missing_ok=True)
            shutil.copyfile(built / name, package / name)


def _compile(torch: Torch, package: Path) -> None:
    _check_tools(torch.python_headers)
    print(f"Compiling Shoal for {torch.requirement}, from {torch.python}", flush=True)
    compile_package(torch.python, torch.environment, package)


@contextlib.contextmanager
def staged(requirement: str) -> Iterator[Path]:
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
    if _target_torch(config_settings):
        return []
    _check_tools(Path(sysconfig.get_path("include")))  # before a download of gigabytes
    return [ANY_TORCH]


def prepare_metadata_for_build_wheel(
    metadata_directory: str, config_settings: Settings = None
) -> str:
    """Writes the wheel's metadata without compiling."""
    destination = os.path.abspath(metadata_directory)
    with staged(_torch(config_settings).requirement):
        return build_meta.prepare_metadata_for_build_wheel(destination)


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    """Builds a wheel for this Python and one minor version of torch."""
    torch, destination = _torch(config_settings), os.path.abspath(wheel_directory)
    with staged(torch.requirement) as stage:
        _compile(torch, stage / "python/shoal")
        return build_meta.build_wheel(destination)


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    """Builds the extension in place, and a wheel that points at the checkout."""
    torch, destination = _torch(config_settings), os.path.abspath(wheel_directory)
    _compile(torch, ROOT / "python/shoal")
    with staged(torch.requirement) as stage:
        shutil.rmtree(stage / "python")
        (stage / "python").symlink_to(ROOT / "python")
        return build_meta.build_editable(destination)


def build_sdist(sdist_directory: str, config_settings: Settings = None) -> str:
    """Archives everything that git does not ignore."""
    destination = os.path.abspath(sdist_directory)
    with staged(ANY_TORCH):
        return build_meta.build_sdist(destination)


get_requires_for_build_editable = get_requires_for_build_wheel
prepare_metadata_for_build_editable = prepare_metadata_for_build_wheel
