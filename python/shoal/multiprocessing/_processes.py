"""Processes that share the tensors in their arguments, and lose nothing when they finish."""

import multiprocessing
import multiprocessing.context
import multiprocessing.util
import os
import sys
import traceback
from multiprocessing.process import BaseProcess
from typing import Any

from shoal import _keeper
from shoal._extension import _C
from shoal._mappings import is_in_heap
from shoal._pickling import moves, passing_arguments
from shoal.multiprocessing import _openmp
from shoal.multiprocessing._arguments import move_tensors_in


class SharingProcess(BaseProcess):
    """What this module's processes add to the standard ones."""

    _start_method: Any

    # How long a process that has finished waits for a receiver of what no keeper can take over.
    _linger_seconds = _keeper.LINGER_SECONDS

    def start(self) -> None:
        """Starts the child process."""
        method = self._start_method or multiprocessing.get_start_method()
        self._skips_interpreter_exit = method != "spawn"
        self._keepers = _keeper.keepers_for_child()
        if method == "fork":
            with passing_arguments() as anchored:
                move_tensors_in(vars(self))
            super().start()
        else:
            with moves(), passing_arguments() as anchored:
                super().start()
        # multiprocessing holds this object for as long as the child runs.
        self._heap_blocks = list(filter(is_in_heap, anchored))

    def _bootstrap(self, *args: Any, **kwargs: Any) -> Any:
        _openmp.prepare_child()
        _keeper.set_keepers(self._keepers)
        exit_code = super()._bootstrap(*args, **kwargs)  # type: ignore[misc]
        # Queues send their last objects in multiprocessing's finalizers. Older Pythons have run
        # those by now, and newer ones run them after the program's exit handlers.
        if multiprocessing.util.is_exiting():
            _finish(self._skips_interpreter_exit, self._linger_seconds)
        else:
            arguments = self._skips_interpreter_exit, self._linger_seconds
            multiprocessing.util.Finalize(None, _finish, arguments, exitpriority=-sys.maxsize)
        return exit_code


def _finish(skips_interpreter_exit: bool, linger_seconds: float) -> None:
    try:
        _C.finish_copies()
        if skips_interpreter_exit:
            _C.finish_at_exit()
        _keeper.hand_over(linger_seconds)
    except Exception:  # A forked child would end without a word, and with another exit code.
        traceback.print_exc()


class Process(SharingProcess, multiprocessing.context.Process):
    """A process that starts by the default method."""


class ForkProcess(SharingProcess, multiprocessing.context.ForkProcess):
    """A process that starts by fork."""


class SpawnProcess(SharingProcess, multiprocessing.context.SpawnProcess):
    """A process that starts as a new interpreter."""


class ForkServerProcess(SharingProcess, multiprocessing.context.ForkServerProcess):
    """A process that a server forks."""


os.register_at_fork(before=_openmp.before_fork, after_in_child=_keeper.after_fork)
