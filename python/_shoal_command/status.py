"""``shoal status``"""

import argparse
import io
import json
import math
import signal
import sys
import time
from collections.abc import Iterator

from _shoal_command.jobs import find_jobs
from _shoal_command.processes import is_alive
from _shoal_command.report import Json, duration, report

_HISTORY_CALLS = 20
_MORE_GROUPS = (
    "Job {} may have more groups, and be waiting in one. To see more, run it with a higher "
    "`ulimit -n`."
)
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def add_to(parser: argparse.ArgumentParser) -> None:
    parser.description = "Shows what the ranks of your Shoal jobs on this machine are doing."
    parser.add_argument(
        "pid", nargs="?", type=int, help="show only the job with this rank, or with this launcher"
    )
    parser.add_argument("--json", action="store_true", help="print one line of JSON")
    parser.add_argument("--history", action="store_true", help="add each rank's last calls")
    parser.add_argument("--watch", action="store_true", help="repeat until interrupted")
    parser.add_argument(
        "--interval", type=_seconds, default=1, metavar="SECONDS", help="for --watch (default: 1)"
    )
    parser.set_defaults(run=_run)


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < 1e9:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")
    return seconds


def _run(options: argparse.Namespace) -> int:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # So that `| head` ends it quietly.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    redraws = options.watch and not options.json and sys.stdout.isatty()
    history = _HISTORY_CALLS if options.history else 0
    depth = max(history, 2)
    ranks: set[int] = set()
    while True:
        found = find_jobs(options.pid, depth)
        if options.pid is not None and not found:
            if not ranks:
                print(f"shoal: process {options.pid} is in no Shoal job of yours", file=sys.stderr)
                return 1
            # The job may be between two groups, or have gone on without that process.
            ranks = set(filter(is_alive, ranks))
            if not ranks:
                return 0
            found = [job for job in find_jobs(None, depth) if job.pids & ranks]
        ranks = ranks.union(*(job.pids for job in found))
        jobs = [report(job, history) for job in found]
        text = json.dumps({"jobs": jobs}) if options.json else "\n".join(map(_plain, _lines(jobs)))
        print(_CLEAR_SCREEN + text if redraws else text, flush=True)
        if not options.watch:
            return 0
        time.sleep(options.interval)
        if not redraws and not options.json:
            print()


def _plain(text: str) -> str:
    """A job chooses its names, so whatever a terminal might obey is spelled out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _lines(jobs: list[Json]) -> Iterator[str]:
    blocks = []
    for job in jobs:
        blocks += [list(_group_lines(job, group)) for group in job["groups"]]
        if job["cycles"]:
            blocks.append([cycle["finding"] for cycle in job["cycles"]])
        if job["may_have_more_groups"]:
            blocks.append([_MORE_GROUPS.format(job["pid"])])
    for index, block in enumerate(blocks or [["You have no Shoal job on this machine."]]):
        yield from ["", *block] if index else block


def _group_lines(job: Json, group: Json) -> Iterator[str]:
    ranks, size = group["ranks"], group["size"]
    name = f'group "{group["name"]}"' if group["name"] else "unnamed group"
    elsewhere = any(not machine["here"] for machine in group["machines"])
    yield (
        f"job {job['pid']}, {name}, {size} {'rank' if size == 1 else 'ranks'}"
        + (f", {len(ranks)} on this machine" if elsewhere else "")
    )
    yield from _table(
        "<<<>>",
        ["rank", "pid", "state", "call", "waited for"],
        *(
            [r["rank"], r["pid"], r["state"], r["call"], f"{r['waited_for_share']:.0%}"]
            for r in ranks
        ),
    )
    yield from group["findings"]
    for rank in ranks:
        if "history" in rank:
            yield from ("", f"The last calls of rank {rank['rank']}:")
            header = ["call", "operation", "state", "began", "took"]
            yield from _table("><<>>", header, *map(_history_row, rank["history"]))


def _history_row(call: Json) -> list[object]:
    return [
        call["call"] or "",
        call["description"],
        "given to NCCL" if call["state"] == "forwarded" else call["state"],
        f"{duration(call['age_seconds'])} ago",
        "" if call["seconds"] is None else duration(call["seconds"]),
    ]


def _table(alignments: str, *rows: list[object] | list[str]) -> Iterator[str]:
    cells = [[_plain(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        columns = zip(row, alignments, widths, strict=True)
        yield "  ".join(f"{cell:{side}{width}}" for cell, side, width in columns).rstrip()
