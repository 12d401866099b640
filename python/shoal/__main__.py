"""``python -m shoal bench`` and ``python -m shoal doctor``."""

import argparse
import sys

import shoal
from shoal._cli import bench, doctor


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m shoal")
    parser.add_argument("--version", action="version", version=f"shoal {shoal.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    bench.add_to(commands.add_parser("bench", help="time collectives on this machine"))
    doctor.add_to(commands.add_parser("doctor", help="say which routes work on this machine"))
    options = parser.parse_args()
    try:
        status: int = options.run(options)
    except KeyboardInterrupt:
        return 130
    return status


if __name__ == "__main__":
    sys.exit(main())
