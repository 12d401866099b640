"""``python -m shoal``, which is the ``shoal`` command."""

import sys

import _shoal_command

if __name__ == "__main__":
    sys.exit(_shoal_command.main("python -m shoal"))
