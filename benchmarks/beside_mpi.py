"""Checks and times Shoal's C++ API beside MPI, and prints Markdown tables. It needs no torch.

For each case the contenders take turns, round after round. A time is the median over the rounds.
A ratio is the median of the rounds' own ratios, against the MPI for which that is lowest.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BINARIES = ROOT / "bazel-bin" / "benchmarks"
OPERATIONS = [
    *("all_reduce", "all_gather", "reduce_scatter", "reduce", "scatter"),
    *("all_to_all", "broadcast", "gather", "round_trip"),
]
SIZES = [8, 600, 6_000, 50_000, 256 << 10, 1_300_000, 12_000_000, 64 << 20]
MPI_ENVIRONMENT = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "HYDRA_BINDING": "core",
    "I_MPI_FABRICS": "shm",
}


class Contender:
    """A running program that times what it is asked to: see contender.h."""

    def __init__(self, stack, command, ranks, environment=None):
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for name in (*range(ranks), "times"):
            os.mkfifo(folder / str(name))
        self.process = subprocess.Popen(
            [str(word) for word in (*command, folder)],
            stdin=subprocess.DEVNULL,
            env=MPI_ENVIRONMENT | os.environ | (environment or {}),
        )
        stack.callback(self._end)
        self.requests = [stack.enter_context(self._connect(folder / str(r))) for r in range(ranks)]
        self.times = stack.enter_context((folder / "times").open())

    def _connect(self, pipe):
        while self.process.poll() is None:
            with contextlib.suppress(OSError):  # Until the rank has opened its end.
                return open(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0)
            time.sleep(0.01)
        sys.exit(f"{self.process.args[0]} ended before it was asked anything")

    def _end(self):
        try:
            self.process.wait(10)
        except subprocess.TimeoutExpired:
            self.process.terminate()

    def microseconds(self, operation, size, inputs):
        for pipe in self.requests:
            pipe.write(f"{operation} {size} {inputs}\n".encode())
        answer = self.times.readline()
        if not answer:
            sys.exit(f"{self.process.args[0]} failed in {operation} of {size} bytes")
        return float(answer)


def build_for_mpi(prefix):
    """Returns mpi_speed for the MPI that is installed in `prefix`."""
    program = BINARIES / ("mpi_speed" + str(prefix.resolve()).replace("/", "-"))
    if not program.exists() or program.stat().st_mtime < (BINARIES / "mpi_speed").stat().st_mtime:
        library = prefix.resolve() / "lib"
        source = ROOT / "benchmarks" / "mpi_speed.cc"
        flags = ["-O3", "-std=c++20", "-DOMPI_SKIP_MPICXX", "-DMPICH_SKIP_MPICXX", f"-I{ROOT}"]
        paths = [f"-I{prefix / 'include'}", f"-L{library}", f"-Wl,-rpath,{library}"]
        subprocess.run(["g++", *flags, *paths, source, "-lmpi", "-o", program], check=True)
    return program


def start_mpis(stack, ranks, more):
    mpis = {"Open MPI": Contender(stack, ["mpirun", "-n", ranks, BINARIES / "mpi_speed"], ranks)}
    # Only Open MPI yields its core while it waits. The others take minutes when they must share.
    if ranks > len(os.sched_getaffinity(0)):
        return mpis
    for name, folder in (text.split("=", 1) for text in more):
        prefix = Path(folder)
        command = [prefix / "bin" / "mpiexec", "-n", ranks, build_for_mpi(prefix)]
        path = f"{prefix / 'bin'}:{os.environ['PATH']}"
        mpis[name] = Contender(stack, command, ranks, {"PATH": path, "I_MPI_ROOT": folder})
    return mpis


def measure(contenders, case, rounds):
    """Returns each contender's time in each round."""
    names = list(contenders)
    times = {name: [] for name in names}
    for done in range(rounds):
        for name in names[::-1] if done % 2 else names:
            times[name].append(contenders[name].microseconds(*case))
    return times


def speed_up(ours, peers):
    return min(
        statistics.median(t / own for t, own in zip(theirs, ours, strict=True)) for theirs in peers
    )


def format_size(size):
    if size % 1000 == 0:
        return f"{size / 1e6:g} MB" if size >= 10**6 else f"{size // 1000} kB"
    for shift, unit in ((20, "MiB"), (10, "KiB")):
        if size % (1 << shift) == 0:
            return f"{size >> shift} {unit}"
    return f"{size} B"


def format_time(took):
    return f"{took:,.{2 if took < 10 else 1 if took < 100 else 0}f}"


def print_table(title, heads, rows):
    print(f"\n{title}\n\n| | {' | '.join(heads)} |\n|---{'|---:' * len(heads)}|")
    for name, cells in rows.items():
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def compare(options, ranks):
    with contextlib.ExitStack() as stack:
        mpis = start_mpis(stack, ranks, options.mpi)
        everyone = {"Shoal": Contender(stack, [BINARIES / "shoal_speed", "private", ranks], ranks)}
        everyone |= mpis
        floors = {}
        if options.floors:
            command = [BINARIES / "shoal_speed", "shared", ranks]
            everyone["Shoal, shared"] = Contender(stack, command, ranks)
        if options.floors and ranks == 2 <= len(os.sched_getaffinity(0)):
            for name, kind in (("floor", "private"), ("floor, shared", "shared")):
                command = [BINARIES / "floor_speed", kind, max(options.sizes)]
                floors[name] = Contender(stack, command, ranks)

        heads = [format_size(size) for size in options.sizes]
        for inputs in options.inputs:
            ratios, times = {}, {}
            for operation in options.ops:
                print(f"{ranks} ranks, {inputs} inputs: {operation}", file=sys.stderr)
                contenders = everyone | (floors if operation in OPERATIONS[:2] else {})
                cases = [(operation, size, inputs) for size in options.sizes]
                took = [measure(contenders, case, options.rounds) for case in cases]
                row = [speed_up(t["Shoal"], [t[name] for name in mpis]) for t in took]
                mean = statistics.geometric_mean(row)
                ratios[f"`{operation}`"] = [*(f"{ratio:.2f}" for ratio in row), f"**{mean:.2f}**"]
                for name in contenders:
                    medians = [format_time(statistics.median(t[name])) for t in took]
                    times[f"`{operation}`, {name}"] = medians
            title = f"{ranks} ranks, {inputs} inputs"
            print_table(f"{title}: microseconds", heads, times)
            title += f": times as fast as the best of {', '.join(mpis)}"
            print_table(title, [*heads, "Mean"], ratios)


def parse_size(text):
    """Bytes, or K, M or G for powers of 1024."""
    number = text.upper().removesuffix("B").removesuffix("I")
    shift = {"K": 10, "M": 20, "G": 30}.get(number[-1:], 0)
    size = float(number[:-1] if shift else number) * (1 << shift)
    if size <= 0 or size % 4 != 0:
        raise argparse.ArgumentTypeError(f"{text} is not a positive multiple of 4 bytes")
    return int(size)


def make_parser(description):
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--ranks", nargs="+", type=int, choices=range(2, 257), default=[2], metavar="N")
    add("--ops", nargs="+", choices=OPERATIONS, default=OPERATIONS, metavar="OP")
    add("--sizes", nargs="+", type=parse_size, default=SIZES, help="of one rank's part")
    add("--inputs", nargs="+", choices=["reused", "fresh"], default=["reused", "fresh"])
    add("--rounds", type=int, default=7)
    add("--mpi", nargs="+", default=[], metavar="NAME=PREFIX", help="MPIs besides Open MPI")
    add("--floors", action="store_true", help="also time shared buffers, and two bare processes")
    return parser


if __name__ == "__main__":
    arguments = make_parser(__doc__).parse_args()
    for count in arguments.ranks:
        compare(arguments, count)
