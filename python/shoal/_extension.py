"""Loads the compiled module for this torch, or says what to do when it cannot be loaded.

A build from source has one, `_C.so`. The portable wheel has one for each minor version of torch,
such as `_C.torch2.13.so`. Under any other version, torch's classes have other layouts, and merely
loading the module could crash.
"""

import importlib.util
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import torch

__all__ = ["_C"]

_FOLDER = Path(__file__).parent
_INSTALL = "`pip install --force-reinstall --no-deps --no-cache-dir .`"
_REBUILD = (
    f"Rebuild it from its source folder with {_INSTALL}, "
    "or with `make extension` if you import it from there."
)
_DEBIAN_PACKAGES = {"libabsl": "libabsl-dev", "libhwy": "libhwy-dev"}


def _check_stamp(path: Path) -> None:
    stamp = re.search(rb"shoal is built for torch (\d+\.\d+)", path.read_bytes())
    if stamp is None:
        raise ImportError(f"{path} does not say which torch it is built for. {_REBUILD}")
    built_for = stamp[1].decode()
    if not torch.__version__.startswith(f"{built_for}."):
        raise ImportError(
            f"Shoal was built for torch {built_for}, but this is torch {torch.__version__}. "
            f"{_REBUILD}"
        )


def _find() -> Path:
    if (from_source := _FOLDER / "_C.so").exists():
        _check_stamp(from_source)
        return from_source
    adapters = {path.stem.removeprefix("_C.torch"): path for path in _FOLDER.glob("_C.torch*.so")}
    if not adapters:
        raise ImportError(f"Shoal's compiled module is missing. {_REBUILD}")
    # A nightly or a vendor's snapshot has the classes of some day between two releases.
    release = re.fullmatch(r"(\d+\.\d+)\.\d+(\.post\d+)?(\+.*)?", torch.__version__)
    if release is None or release[1] not in adapters:
        raise ImportError(
            f"This wheel of Shoal serves the releases of torch {', '.join(sorted(adapters))}, but "
            f"this is torch {torch.__version__}. For any torch from 2.11 on, build Shoal in its "
            f"source folder with {_INSTALL}."
        )
    return adapters[release[1]]


def _explain(error: ImportError) -> str:
    """The loader's complaint, with its remedy."""
    for library, package in _DEBIAN_PACKAGES.items():
        if str(error).startswith(library):
            return (
                f"Shoal needs a system library: {error}. Install it with `sudo apt-get install "
                f"{package}`. If you have another version of it: {_REBUILD}"
            )
    if "SHOAL_PRIVATE" in str(error):
        return (
            f"This process has loaded libshoal.so from another version of Shoal: {error}. "
            "A process can hold only one. Import shoal before the library that links it."
        )
    return f"Shoal's compiled module cannot be loaded: {error}. {_REBUILD}"


def _load(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location("shoal._C", path)
    assert spec is not None and spec.loader is not None
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        raise ImportError(_explain(error)) from error
    return module


if TYPE_CHECKING:
    from shoal import _C
else:
    _C = sys.modules.get("shoal._C") or sys.modules.setdefault("shoal._C", _load(_find()))
