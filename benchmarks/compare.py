"""Checks and times Shoal beside its peers, in interleaved rounds. `make bench` runs this.

Through torch the peer is Gloo. Through the C++ API the peers are Open MPI, any other MPI named
with --mpi, and two bare processes. Each figure is a contender's best round.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from shoal._cli.bench import SIZES, parse_size
from shoal._cli.measure import Timing, format_size, measure_on_rank
from shoal._cli.plot import plot
from shoal._cli.workloads import OPERATIONS
from shoal.testing import spawn

ROOT = Path(__file__).resolve().parents[1]
BINARIES = ROOT / "bazel-bin" / "benchmarks"
MAIN_OPERATIONS = ["all_reduce", "all_gather"]
MPI_ENVIRONMENT = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "I_MPI_FABRICS": "shm",
}


def build_for_mpi(prefix: Path, program: Path) -> None:
    library = prefix / "lib"
    source = ROOT / "benchmarks" / "mpi_speed.cc"
    flags = ["-O2", "-std=c++20", "-DOMPI_SKIP_MPICXX", "-DMPICH_SKIP_MPICXX", f"-I{ROOT}"]
    paths = [f"-I{prefix / 'include'}", f"-L{library}", f"-Wl,-rpath,{library}"]
    subprocess.run(["g++", *flags, *paths, source, "-lmpi", "-o", program], check=True)


def native_commands(ranks: int, mpis: dict[str, tuple[Path | str, Path]]) -> dict[str, list]:
    commands = {"Shoal": [BINARIES / "shoal_speed", "private", ranks]}
    for name, (launcher, program) in mpis.items():
        # Only Open MPI yields its core while it waits. The others take minutes when crowded.
        if name.startswith("Open MPI") or ranks <= len(os.sched_getaffinity(0)):
            commands[name] = [launcher, "-n", ranks, program]
    commands["Shoal shared"] = [BINARIES / "shoal_speed", "shared", ranks]
    if ranks == 2 and len(os.sched_getaffinity(0)) >= 2:
        commands["floor"] = [BINARIES / "floor_speed", "private"]
        commands["floor shared"] = [BINARIES / "floor_speed", "shared"]
    return commands


def measure_native(commands: dict[str, list], sizes: list[int], rounds: int) -> list[Timing]:
    best = defaultdict(lambda: float("inf"))
    for done in range(rounds):
        print(f"C++ round {done + 1} of {rounds}", file=sys.stderr)
        for name, command in commands.items():
            words = [str(word) for word in (*command, *sizes)]
            output = subprocess.check_output(words, text=True, env=os.environ | MPI_ENVIRONMENT)
            for operation, size, took in map(str.split, output.splitlines()):
                key = operation, int(size), name
                best[key] = min(best[key], float(took))
    return sorted(
        (Timing(*key, took) for key, took in best.items()), key=lambda t: t.operation, reverse=True
    )


def print_table(title: str, timings: list[Timing], ours: str, peers: list[str]) -> None:
    """Microseconds, and how many times as fast `ours` is as the best of `peers`."""
    rows = defaultdict(dict)
    for timing in timings:
        rows[timing.operation, timing.part_bytes][timing.contender] = timing.microseconds
    names = list(dict.fromkeys(timing.contender for timing in timings))
    print(
        f"\n{title}, microseconds\n{'':24}"
        + "".join(f"{name:>14}" for name in names)
        + "  speed-up"
    )
    ratios = defaultdict(list)
    for (operation, size), row in rows.items():
        ratios[operation].append(min(row[peer] for peer in peers if peer in row) / row[ours])
        cells = "".join(f"{row[name]:14,.{2 if row[name] < 100 else 0}f}" for name in names)
        print(f"{operation:<16}{format_size(size):>8}{cells}{ratios[operation][-1]:10.2f}")
    for operation in MAIN_OPERATIONS:
        mean, worst = statistics.geometric_mean(ratios[operation]), min(ratios[operation])
        print(f"{operation}: geometric mean {mean:.2f}, worst {worst:.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", nargs="+", type=int, default=[2, 4])
    parser.add_argument("--sizes", nargs="+", type=parse_size, default=SIZES)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=["torch", "cc"])
    parser.add_argument("--mpi", nargs="+", default=[], metavar="NAME=PREFIX", help="more MPIs")
    parser.add_argument("--plot", metavar="FILE", help="chart the first run through torch")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        mpis = {"Open MPI": ("mpirun", BINARIES / "mpi_speed")}
        for name, prefix in (text.split("=", 1) for text in options.mpi):
            mpis[name] = Path(prefix, "bin", "mpiexec"), Path(folder, str(len(mpis)))
            build_for_mpi(Path(prefix), mpis[name][1])
        for ranks in options.ranks:
            if options.only != "cc":
                operations = list(OPERATIONS) if ranks == 2 else MAIN_OPERATIONS
                contenders = ["shoal", "gloo", "shoal-shared"]
                arguments = operations, options.sizes, contenders, options.rounds
                timings = spawn(measure_on_rank, ranks, *arguments, timeout=3600)[0]
                print_table(f"{ranks} ranks through torch", timings, "shoal", ["gloo"])
                if options.plot and ranks == options.ranks[0]:
                    shown = [
                        t
                        for t in timings
                        if t.operation in MAIN_OPERATIONS and t.contender != "shoal-shared"
                    ]
                    plot(shown, f"Through torch.distributed, {ranks} ranks, float32", options.plot)
            if options.only != "torch":
                timings = measure_native(
                    native_commands(ranks, mpis), options.sizes, options.rounds
                )
                print_table(f"{ranks} ranks through the C++ API", timings, "Shoal", list(mpis))


if __name__ == "__main__":
    main()
