"""Checks and times Shoal beside its peers, and prints Markdown tables. `make bench` runs this.

Through torch the peer is Gloo. For the C++ API, see beside_mpi.py, whose options these are too.
"""

import beside_mpi
from beside_mpi import format_size, format_time, print_table

from shoal._cli.measure import measure_on_rank
from shoal._cli.plot import plot
from shoal._cli.workloads import OPERATIONS
from shoal.testing import spawn

MAIN_OPERATIONS = ["all_reduce", "all_gather"]


def beside_gloo(options, ranks):
    asked = [name.replace("round_trip", "send_recv") for name in options.ops]
    operations = [name for name in OPERATIONS if name in asked]
    arguments = operations, options.sizes, ["shoal", "gloo"], options.rounds
    timings = spawn(measure_on_rank, ranks, *arguments, timeout=3600)[0]
    rows = {f"`{name}`": [] for name in operations}
    for ours, gloo in zip(timings[::2], timings[1::2], strict=True):
        ratio = gloo.microseconds / ours.microseconds
        cell = f"{format_time(ours.microseconds)} ({ratio:.{1 if ratio < 10 else 0}f}\u00d7)"
        rows[f"`{ours.operation}`"].append(cell)
    title = f"{ranks} ranks through torch: microseconds, and times as fast as Gloo"
    print_table(title, [format_size(size) for size in options.sizes], rows)
    if options.plot and ranks == options.ranks[0]:
        shown = [timing for timing in timings if timing.operation in MAIN_OPERATIONS]
        plot(shown, f"Through torch.distributed, {ranks} ranks, float32", options.plot)


def main():
    parser = beside_mpi.make_parser(__doc__)
    parser.add_argument("--only", choices=["torch", "cc"])
    parser.add_argument("--plot", metavar="FILE", help="chart the first run through torch")
    options = parser.parse_args()
    for ranks in options.ranks:
        if options.only != "cc":
            beside_gloo(options, ranks)
        if options.only != "torch":
            beside_mpi.compare(options, ranks)


if __name__ == "__main__":
    main()
