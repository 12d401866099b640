"""Recognises DDP's communication hooks."""

import sys
from types import FrameType

from torch._C._distributed_c10d import GradBucket


def in_communication_hook() -> bool:
    """Whether this thread is running one. DDP requires a hook to name its argument `bucket`."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        code = frame.f_code
        # Reading a frame's locals can keep them alive for longer, so few frames are read.
        if "bucket" in code.co_varnames[: code.co_argcount] and isinstance(
            frame.f_locals.get("bucket"), GradBucket
        ):
            return True
        frame = frame.f_back
    return False
