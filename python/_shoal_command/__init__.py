"""The ``shoal`` command, which ``python -m shoal`` runs too.

It is apart from the package because importing that imports torch, and ``status`` must not.
"""

import argparse
import importlib
import sys

_COMMANDS = {
    "bench": ("shoal._cli.bench", "time collectives on this machine"),
    "doctor": ("shoal._cli.doctor", "say which routes work on this machine"),
    "status": ("_shoal_command.status", "show what the ranks of your running jobs are doing"),
}


def main(program: str = "shoal") -> int:
    parser = argparse.ArgumentParser(prog=program)
    parser.add_argument("--version", action="version", version=_version_if_asked())
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (module, summary) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary)
        if name in sys.argv[1:2]:
            importlib.import_module(module).add_to(command)
    options = parser.parse_args()
    try:
        status: int = options.run(options)
    except KeyboardInterrupt:
        return 130
    return status


def _version_if_asked() -> str:
    if not sys.argv[1:] or not sys.argv[1].startswith("--v"):
        return ""
    return f"shoal {importlib.import_module('shoal').__version__}"
