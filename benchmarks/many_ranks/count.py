"""Counts the instructions and the distinct cache lines of one rank's call, as the group grows.

Counts say how the work grows even on a machine with far fewer cores than ranks. Rank 0 runs under
Valgrind's callgrind, with a simulated cache that holds all that a call touches.
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path

PROGRAM = Path(__file__).parents[2] / "bazel-bin" / "benchmarks" / "many_ranks" / "calls"
CALLGRIND = [
    "valgrind",
    "--quiet",
    "--tool=callgrind",
    "--cache-sim=yes",
    "--D1=4194304,16,64",
    "--LL=8388608,16,64",
    "--collect-atstart=no",
    "--toggle-collect=Counted",
    "--dump-after=Counted",
]


def run_group(folder: str, size: int, repeats: int, wrapper: list[str]) -> list[str]:
    """Runs the ranks, rank 0 under `wrapper`, and returns the lines that it printed."""

    def command(rank: int) -> list[str]:
        return [str(PROGRAM), f"{folder}/store", str(rank), str(size), str(repeats)]

    # Under Valgrind, rank 0 needs most of a core, however many peers wait for it.
    peers = [subprocess.Popen(["nice", "-n", "19", *command(rank)]) for rank in range(1, size)]
    try:
        output = subprocess.check_output(wrapper + command(0), cwd=folder, text=True)
        if any(peer.wait() for peer in peers):
            raise SystemExit("A rank has failed.")
    finally:
        for peer in peers:
            peer.kill()
    return output.splitlines()


def count(size: int, repeats: int) -> dict[str, tuple[int, int]]:
    """Returns each call's instructions and cache lines, in the repeat that waited least."""
    counts: dict[str, list[tuple[int, int]]] = {}
    with tempfile.TemporaryDirectory() as folder:
        names = run_group(folder, size, repeats, [*CALLGRIND, "--callgrind-out-file=counts"])
        for number, name in enumerate(names, 1):
            lines = Path(folder, f"counts.{number}").read_text().splitlines()
            events, totals = (
                next(line.split()[1:] for line in lines if line.startswith(key))
                for key in ("events:", "totals:")
            )
            total = dict(zip(events, map(int, totals), strict=False))
            misses = total.get("D1mr", 0) + total.get("D1mw", 0)
            counts.setdefault(name, []).append((total["Ir"], misses))
    return {name: min(found) for name, found in counts.items()}


def seconds_to_join(size: int) -> float:
    """From the start of the first process to the end of the last."""
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        run_group(folder, size, 0, [])
        return time.perf_counter() - start


def main() -> None:
    """Prints a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[4, 16, 64, 256])
    parser.add_argument("--repeats", type=int, default=2)
    arguments = parser.parse_args()
    columns = [count(size, arguments.repeats) for size in arguments.ranks]
    print("| Instructions / cache lines |", *(f"{size} ranks |" for size in arguments.ranks))
    print("|---" + "|---:" * len(columns) + "|")
    for name in columns[0]:
        print(f"| {name} |", *("{:,} / {:,} |".format(*column[name]) for column in columns))
    size = max(arguments.ranks)
    print(f"\n{size} processes start, join and end in {seconds_to_join(size):.1f} s.")


if __name__ == "__main__":
    main()
