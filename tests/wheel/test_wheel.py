"""The one file that `make wheel` wrote, on each torch that it serves. `make test-wheel` runs this.

WHEEL_TORCHES names the environments to try: `pypi-2.13`, `conda-2.14`, or the path of a Python that
has torch. Each is installed once, in the cache folder. PyPI's take 6 GB each.
"""

import functools
import os
import re
import shutil
import sys
import time
import zipfile
from pathlib import Path

import commands
import pytest

ROOT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "shoal")
PYTHON = "{}.{}".format(*sys.version_info)
(WHEEL,) = (ROOT / "dist").glob(f"shoal-*-cp{PYTHON.replace('.', '')}-*manylinux*.whl")
FILES = zipfile.ZipFile(WHEEL).namelist()
MINORS = re.findall(r"shoal/_C\.torch([\d.]+)\.so", " ".join(FILES))
TORCHES = os.environ.get("WHEEL_TORCHES", "").split() or [
    *(f"pypi-{minor}" for minor in MINORS),
    "conda-2.13",
]
# Between them, these cross from the adapter into the core and into torch in every way: calls,
# exceptions, futures, streams and shared memory.
SUITE = ["test_errors.py", "test_streams.py", "test_work.py"]


run = functools.partial(commands.run, cwd=ROOT, timeout=1800)


def python_of(torch):
    if "/" in torch:
        return torch
    source, minor = torch.split("-")
    prefix = CACHE / f"wheel-test-{PYTHON}-{torch}"
    python = prefix / "bin/python"
    if not (prefix / ".complete").exists():
        shutil.rmtree(prefix, ignore_errors=True)
        if source == "pypi":
            run(sys.executable, "-m", "venv", prefix)
            run(python, "-m", "pip", "install", f"torch=={minor}.*", "numpy")
        else:
            packages = [f"python={PYTHON}", f"pytorch={minor}.*=cpu*", "numpy"]
            run("tools/setup.sh", "conda", prefix.name, *packages)
        (prefix / ".complete").touch()
    return python


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """One installation of the wheel, which every torch then uses, and pytest beside it."""
    folder = tmp_path_factory.mktemp("site")
    pip = [sys.executable, "-m", "pip", "install", "--target", folder]
    start = time.monotonic()
    run(*pip, "--no-index", "--no-deps", WHEEL)
    print(f"Installing took {time.monotonic() - start:.1f} s")
    run(*pip, "pytest", "expecttest")  # Second, as pip would not add the command to its `bin`.
    return folder


def test_auditwheel_agrees_with_the_tag():
    assert WHEEL.name.endswith("-manylinux_2_28_x86_64.whl")
    # Torch's libraries are outside the wheel on purpose, which only `repair` can be told.
    shown = run(sys.executable, "-m", "auditwheel", "show", WHEEL)
    glibc = re.search(r'constrains the platform tag to\s+"manylinux_2_(\d+)_', shown)
    assert glibc and int(glibc[1]) <= 28, shown


def test_command_is_installed(site):
    # This Python has no torch, which `status` does not need.
    run(sys.executable, site / "bin/shoal", "status", PYTHONPATH=site)
    python = python_of(TORCHES[0])
    assert "shoal 0." in run(python, site / "bin/shoal", "--version", PYTHONPATH=site)


def test_notices_are_there():
    for name in ["abseil", "highway", "pytorch", "pybind11", "fmt", "gcc"]:
        (path,) = [file for file in FILES if file.endswith(f"licenses/NOTICE.{name}.txt")]
        assert b"Copyright" in zipfile.ZipFile(WHEEL).read(path)


def test_core_is_there_once_and_hides_its_dependencies(site):
    def symbols(library, *options):
        return run("nm", "--defined-only", "--just-symbols", *options, library).split()

    (core,) = site.glob("**/libshoal*")
    assert all(re.match(r"_Z(T.)?N[KOR]*5shoal|SHOAL_", name) for name in symbols(core, "-D"))
    for minor in MINORS:
        adapter = site / f"shoal/_C.torch{minor}.so"
        assert symbols(adapter, "-D") == ["PyInit__C"]
        assert "[libshoal.so.0]" in run("readelf", "-d", adapter)


def test_newer_parts_of_the_cxx_library_are_inside_but_not_its_state(site):
    for library in site.glob("shoal/*.so*"):
        # A symbol with no version would escape auditwheel, and be missing on an old system.
        needed = run("nm", "-D", "--undefined-only", "--just-symbols", library).split()
        assert not [name for name in needed if re.fullmatch(r"_Z(T.)?N?[KOR]*S[a-z]\w+", name)]
        # Second copies of these would not see the process's exceptions or locale.
        defined = run("nm", "--defined-only", "--demangle", library)
        assert not re.search(
            r" (__cxa_get_globals|std::locale::classic\(\)|std::.*::id)\n", defined
        )


@pytest.mark.parametrize("torch", TORCHES)
def test_runs(torch, site, tmp_path):
    python = python_of(torch)
    assert "FAILS" not in run(python, "-m", "shoal", "doctor", cwd=tmp_path, PYTHONPATH=site)
    tests = [ROOT / "tests/python" / name for name in SUITE]
    run(python, "-m", "pytest", "-q", *tests, cwd=tmp_path, PYTHONPATH=site)


@pytest.mark.parametrize("version", ["2.12.1", "3.0.0", f"{MINORS[0]}.0.dev20260101+cpu"])
def test_another_torch_is_told_to_build_from_source(version, site, tmp_path):
    script = f"import torch; torch.__version__ = {version!r}; import shoal; shoal.stats"
    python = python_of(TORCHES[0])
    output = run(python, "-c", script, cwd=tmp_path, check=False, PYTHONPATH=site)
    assert re.search(f"ImportError: .* torch {re.escape(version)}.*`pip install ", output)


def test_runs_in_a_bare_debian(tmp_path):
    """The root has Debian's essential packages, the C++ library, and a Python that has torch."""
    root = CACHE / "wheel-test-debian"
    if not (root / ".complete").exists():
        shutil.rmtree(root, ignore_errors=True)
        run("debootstrap", "--variant=minbase", "bookworm", root)
        (root / ".complete").touch()
    assert not [*root.glob("usr/bin/*gcc*"), *root.glob("usr/lib/*/lib[ah][bw][sy]*")]

    python = python_of(TORCHES[0])
    prefixes = run(python, "-c", "import sys; print(sys.prefix, sys.base_prefix)").split()
    shutil.copy(WHEEL, tmp_path)
    shutil.copy(ROOT / "examples/train_ddp.py", tmp_path)
    output = run(
        *["unshare", "--mount", "bash", Path(__file__).with_name("bare_root.sh")],
        *[root, tmp_path, python, *set(prefixes)],
    )
    print(output)
    assert "works  shared memory" in output and "FAILS" not in output
