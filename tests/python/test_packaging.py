"""Installing Shoal, depending on it, and what it says when something is missing."""

import importlib.metadata
import importlib.util
import re
import shutil
import sys
import tarfile
import venv
from pathlib import Path

import pytest
import torch
from commands import run

ROOT = Path(__file__).resolve().parents[2]
TORCH_MINOR = ".".join(torch.__version__.split(".")[:2])


def call_backend(call, python=sys.executable, **options):
    script = f"import build_backend; print(build_backend.{call})"
    return run(python, "-B", "-c", script, cwd=ROOT / "tools", **options)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A git repository made from the sdist, so that the sdist is shown to hold all that builds."""
    folder = tmp_path_factory.mktemp("sdist")
    name = call_backend(f"build_sdist({str(folder)!r})").split()[-1]
    with tarfile.open(folder / name) as archive:
        assert not [
            file for file in archive.getnames() if file.endswith((".so", ".so.0", "user.bazelrc"))
        ]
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
    assert re.findall(r"(?:rpath|runpath): (.*)", dynamic) == ["[$ORIGIN]"]
    core = Path(library).with_name("libshoal.so.0")
    core_dynamic = run("readelf", "--dynamic", "--wide", core, cwd=tmp_path, LC_ALL="C")
    assert "torch" not in core_dynamic
    for unwanted in ("[/", "gloo", "cuda"):
        assert unwanted not in dynamic + core_dynamic
    symbols = run("nm", "--dynamic", "--defined-only", "--just-symbols", library, cwd=tmp_path)
    assert symbols.split() == ["PyInit__C"]


def test_extension_has_no_copy_of_the_cores_state(tmp_path):
    def variables(library):
        listed = run("nm", "--defined-only", library, cwd=tmp_path)
        # Those of the namespace shoal, but for anonymous namespaces, and constants such as kName.
        names = re.findall(r" [bBdDuV] (_ZZ?N5shoal\S+)", listed)
        return {name for name in names if not re.search(r"_GLOBAL__N_1|\dk[A-Z]", name)}

    library = Path(importlib.util.find_spec("shoal._C").origin)
    core = variables(library.with_name("libshoal.so.0"))
    assert core and not core & variables(library)


def test_process_keeps_the_core_that_it_has_loaded_already(tmp_path):
    core = Path(importlib.util.find_spec("shoal._C").origin).with_name("libshoal.so.0")
    script = (
        "import ctypes; ctypes.CDLL('./libshoal.so.0'); import shoal._extension; "
        "print(*{line.split()[-1] for line in open('/proc/self/maps') if 'libshoal' in line})"
    )
    shutil.copy(core, tmp_path)
    loaded = run(sys.executable, "-c", script, cwd=tmp_path).splitlines()[-1]
    assert loaded == str(tmp_path.resolve() / core.name)

    # The core of another version has another digest in its symbols' version.
    other = re.sub(rb"(SHOAL_PRIVATE_)\w", rb"\1x", core.read_bytes())
    (tmp_path / core.name).unlink()
    (tmp_path / core.name).write_bytes(other)
    assert "can hold only one" in run(sys.executable, "-c", script, cwd=tmp_path, check=False)


def test_isolated_build_uses_the_installed_torch(tmp_path):
    # pip isolates a build with a sitecustomize that takes site-packages off the path.
    site = tmp_path / "pip-build-env-test"
    site.mkdir()
    (site / "sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
    assert call_backend("get_requires_for_build_wheel()", PYTHONPATH=site).split()[-1] == "[]"


def test_config_setting_names_the_python_to_build_for(tmp_path):
    # As under uv, the build runs in a temporary environment that has no torch.
    venv.create(tmp_path / "temporary", symlinks=True)
    (site,) = tmp_path.glob("temporary/lib/python3.??/site-packages")
    (site / "setuptools.py").write_text("build_meta = None")

    def requirements(settings, **options):
        call = f"get_requires_for_build_wheel({settings})"
        python = tmp_path / "temporary/bin/python"
        return call_backend(call, python, VIRTUAL_ENV="", CONDA_PREFIX="", **options)

    assert "['torch>=2.11']" in requirements(None)
    assert requirements({"python": sys.executable}).split()[-1] == "[]"
    assert "/absent, which" in requirements({"python": "/absent"}, check=False)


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
