"""Loads the compiled module, or says what to do when it cannot be loaded."""

import importlib.util
import re
from pathlib import Path

import torch

__all__ = ["_C"]

_REBUILD = (
    "Rebuild it from its source folder with `pip install --force-reinstall --no-deps "
    "--no-cache-dir .`, or with `make extension` if you import it from there."
)
_DEBIAN_PACKAGES = {"libabsl": "libabsl-dev", "libhwy": "libhwy-dev"}


def _check_torch_version() -> None:
    """Refuses another minor version of torch, whose classes have other layouts."""
    spec = importlib.util.find_spec("shoal._C")
    if spec is None or spec.origin is None:
        raise ImportError(f"Shoal's compiled module is missing. {_REBUILD}")
    stamp = re.search(rb"shoal is built for torch (\d+\.\d+)", Path(spec.origin).read_bytes())
    if stamp is None:
        raise ImportError(f"{spec.origin} does not say which torch it is built for. {_REBUILD}")
    built_for = stamp[1].decode()
    if not torch.__version__.startswith(f"{built_for}."):
        raise ImportError(
            f"Shoal was built for torch {built_for}, but this is torch {torch.__version__}. "
            f"{_REBUILD}"
        )


def _explain(error: ImportError) -> str:
    """The loader's complaint, with its remedy."""
    for library, package in _DEBIAN_PACKAGES.items():
        if str(error).startswith(library):
            return (
                f"Shoal needs a system library: {error}. Install it with `sudo apt-get install "
                f"{package}`. If you have another version of it: {_REBUILD}"
            )
    return f"Shoal's compiled module cannot be loaded: {error}. {_REBUILD}"


_check_torch_version()
try:
    from shoal import _C
except ImportError as error:
    raise ImportError(_explain(error)) from error
