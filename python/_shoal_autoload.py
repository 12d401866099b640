"""Puts Shoal in Gloo's place when SHOAL_REPLACE_GLOO is set.

Torch calls `load` during every `import torch`, which an exception here would break. So this module
is apart from the package, and imports that only when a group is made.
"""

import os
from typing import Any

_OFF = ("", "0", "false", "off", "no")
_ON = ("1", "true", "on", "yes")

_loaded = False


def load() -> None:
    """Makes each later `ProcessGroupGloo(...)` give a backend of Shoal's, if the switch is on."""
    global _loaded
    value = os.environ.get("SHOAL_REPLACE_GLOO", "").strip()
    if value.lower() in _OFF or _loaded:
        return
    _loaded = True

    import torch.distributed as dist

    if not dist.is_available() or not dist.is_gloo_available():
        return
    gloo: Any = dist.ProcessGroupGloo
    allocate = gloo.__new__

    # Torch and frameworks hold the class under many names, so the class itself is changed.
    def new(cls: type, *args: Any, **kwargs: Any) -> object:
        # A subclass may use any of Gloo's state. A call with no argument is Shoal's own.
        if cls is not gloo or not (args or kwargs):
            return allocate(cls)
        if value.lower() not in _ON:
            raise ValueError(
                f'SHOAL_REPLACE_GLOO is "{value}", but must be one of {", ".join(_OFF[1:] + _ON)}'
            )
        try:
            from shoal import _gloo
        except Exception as error:
            raise ImportError(
                f"SHOAL_REPLACE_GLOO is set, but Shoal can't be loaded: {error}\n"
                "Mend the installation, or unset the variable to use Gloo."
            ) from error
        return _gloo.stand_in(*args, **kwargs) or allocate(cls)

    gloo.__new__ = staticmethod(new)
