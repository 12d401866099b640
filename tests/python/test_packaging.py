"""Installing Shoal, depending on it, and what it says when something is missing."""

import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parents[2]
TORCH_MINOR = ".".join(torch.__version__.split(".")[:2])
# With no Bazel cache, a test here compiles all of Shoal.
BUILD_TIMEOUT = 1200


def run(*command, cwd, check=True, **variables):
    result = subprocess.run(
        command,
        cwd=cwd,
        env=os.environ | {name: str(value) for name, value in variables.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=BUILD_TIMEOUT,
    )
    assert (result.returncode == 0) == check, result.stdout
    return result.stdout


def call_backend(call, python=sys.executable, **options):
    script = f"import build_backend; print(build_backend.{call})"
    return run(python, "-B", "-c", script, cwd=ROOT / "tools", **options)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A git repository made from the sdist, so that the sdist is shown to hold all that builds."""
    folder = tmp_path_factory.mktemp("sdist")
    name = call_backend(f"build_sdist({str(folder)!r})").split()[-1]
    with tarfile.open(folder / name) as archive:
        assert not [file for file in archive.getnames() if file.endswith((".so", "user.bazelrc"))]
    run("tar", "xf", name, cwd=folder)
    repository = folder / name.removesuffix(".tar.gz")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Sources"]):
        run(*git, *arguments, cwd=repository)
    return repository


def test_installs_from_git_and_runs_elsewhere(sources, tmp_path):
    target, scratch = tmp_path / "target", tmp_path / "scratch"
    scratch.mkdir()
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-build-isolation"]
    run(
        *pip, "--no-deps", "--target", target, f"git+file://{sources}", cwd=tmp_path, TMPDIR=scratch
    )

    assert not list(scratch.glob("shoal-*"))
    assert (target / "shoal/py.typed").exists()
    for source in [*(ROOT / "python").rglob("*.py"), *(ROOT / "python").rglob("*.pyi")]:
        assert (target / source.relative_to(ROOT / "python")).exists()
    (installed,) = importlib.metadata.distributions(path=[str(target)])
    assert installed.requires == [f"torch=={TORCH_MINOR}.*"]
    assert installed.entry_points.select(group="torch.distributed.backends", name="shoal")

    script = "from shoal._extension import _C; print(_C.__file__)"
    assert str(target) in run(sys.executable, "-c", script, cwd=tmp_path, PYTHONPATH=target)


def test_extension_is_not_tied_to_this_machine(tmp_path):
    library = importlib.util.find_spec("shoal._C").origin
    dynamic = run("readelf", "--dynamic", "--wide", library, cwd=tmp_path, LC_ALL="C")
    assert "[libtorch_cpu.so]" in dynamic
    for unwanted in ("RPATH", "RUNPATH", "[/", "gloo", "cuda"):
        assert unwanted not in dynamic
    symbols = run("nm", "--dynamic", "--defined-only", "--just-symbols", library, cwd=tmp_path)
    assert symbols.split() == ["PyInit__C"]


def test_isolated_build_uses_the_installed_torch(tmp_path):
    # pip isolates a build with a sitecustomize that takes site-packages off the path.
    site = tmp_path / "pip-build-env-test"
    site.mkdir()
    (site / "sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
    assert call_backend("get_requires_for_build_wheel()", PYTHONPATH=site).split()[-1] == "[]"


def test_torch_is_fetched_only_when_there_is_none(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
    assert "['torch>=2.11']" in call_backend("get_requires_for_build_wheel()", PYTHONPATH=tmp_path)


def test_missing_tools_are_named_with_their_packages(tmp_path):
    (tmp_path / "bash").symlink_to(shutil.which("bash"))
    output = call_backend(
        f"build_wheel({str(tmp_path)!r})",
        check=False,
        PATH=tmp_path,
        XDG_CACHE_HOME=tmp_path,
        BAZEL="",
        CC="g++",
    )
    assert "sudo apt-get install bazel-bootstrap g++" in output
    assert "Traceback" not in output


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "built for torch 2",
            "built for torch 1",
            f"but this is torch {torch.__version__}. Rebuild",
        ),
        ("libabsl_status.so", "libabsl_absent.so", "sudo apt-get install libabsl-dev"),
    ],
    ids=["another torch", "missing library"],
)
def test_import_error_gives_the_remedy(old, new, message, tmp_path):
    library = Path(importlib.util.find_spec("shoal._C").origin)
    shutil.copytree(library.parent, tmp_path / "shoal")
    changed = library.read_bytes().replace(old.encode(), new.encode())
    (tmp_path / "shoal/_C.so").write_bytes(changed)
    assert message in run(
        sys.executable, "-c", "import shoal._extension", cwd=tmp_path, check=False
    )
