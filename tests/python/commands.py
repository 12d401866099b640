"""Runs the commands that build and install Shoal."""

import os
import subprocess


# With no Bazel cache, a command may compile all of Shoal.
def run(*command, cwd, check=True, timeout=1200, **variables):
    """Returns the output of a command that must succeed, or must fail if `check` is false."""
    result = subprocess.run(
        command,
        cwd=cwd,
        env=os.environ | {name: str(value) for name, value in variables.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=timeout,
    )
    assert (result.returncode == 0) == check, result.stdout
    return result.stdout
