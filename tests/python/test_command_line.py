"""python -m shoal"""

import argparse
import json
import os
import subprocess
import sys

import pytest

from shoal._cli.bench import _rows, _table, parse_size
from shoal._cli.measure import Timing
from shoal._cli.workloads import OPERATIONS


def run_shoal(*arguments, **environment):
    return subprocess.run(
        [sys.executable, "-m", "shoal", *arguments],
        capture_output=True,
        text=True,
        timeout=180,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | environment,
    )


def test_bench_checks_and_times_every_operation():
    first, *rest = OPERATIONS
    done = run_shoal("bench", "--ranks=3", "--sizes=8,1K", "--json", "--ops", first, ",".join(rest))
    assert done.returncode == 0, done.stderr
    rows = {row["operation"]: row for row in json.loads(done.stdout)}
    assert list(rows) == list(OPERATIONS)
    assert [row["size_bytes"] for row in json.loads(done.stdout)[:2]] == [8, 1024]
    assert (rows["all_reduce"]["size_bytes"], rows["all_gather"]["size_bytes"]) == (1024, 3072)
    assert rows["all_reduce"]["busbw_GBps"] == pytest.approx(
        1.024 / rows["all_reduce"]["time_us"] * 4 / 3
    )


def test_table_shows_the_size_that_was_asked_for():
    rows = _rows([Timing("all_gather", 4096, "shoal", 2.0)], ranks=3)
    row = _table(rows, None).splitlines()[1]
    assert row.split()[:5] == [
        "all_gather",
        "4",
        "KiB",
        "2.0",
        "6.14",
    ]


def test_sizes_take_the_usual_spellings():
    assert [parse_size(text) for text in ("8", "4K", "4 KiB", "1mb")] == [8, 4096, 4096, 1 << 20]
    assert [parse_size(text) for text in ("1.5M", "1e6", ".5k", "2.5E3")] == [
        3 << 19,
        10**6,
        512,
        2500,
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        *((text, "is not a size") for text in ("-8", "4X", "", "1.5.0", "1e999")),
        ("0", "is 0 bytes.*positive multiple of 4"),
        ("3", "is 3 bytes.*multiple of 4"),
        ("1.1K", "is 1126.4 bytes.*multiple of 4"),
    ],
)
def test_bad_size_is_refused_for_its_real_cause(text, cause):
    with pytest.raises(argparse.ArgumentTypeError, match=cause):
        parse_size(text)


def test_doctor_says_which_route_fails_and_what_to_change(tmp_path):
    (not_utf_8 := tmp_path / os.fsdecode(b"caf\xe9")).mkdir()
    done = run_shoal("doctor", GLOO_SOCKET_IFNAME="absent0", TMPDIR=str(not_utf_8))
    assert done.returncode == 0, done.stderr
    verdicts = [line.split()[0] for line in done.stdout.splitlines()[1:4]]
    assert verdicts == ["works", "works", "FAILS"]
    assert "absent0" in done.stdout and "Set GLOO_SOCKET_IFNAME" in done.stdout
