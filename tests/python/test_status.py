"""`shoal status`, and what else the call record tells about a job that is stuck or slow."""

import contextlib
import json
import os
import re
import resource
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from faults import Flags, die, error_of, wait_until, when_blocked
from ranks import HANG_SECONDS, join, run_processes, run_ranks

import _shoal_command.status  # Another user may not be able to read it later.
import shoal
from _shoal_command.jobs import find_jobs
from _shoal_command.report import report

COMMAND = [sys.executable, "-m", "shoal", "status"]
RELEASE = 100  # The flag that lets a job finish.


def status(*arguments):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.check_output(command, text=True, timeout=HANG_SECONDS)


@contextlib.contextmanager
def job(tmp_path, size, body, killed=(), environment=lambda rank: {}):
    """Runs `body(rank, flags)` in a job, and gives its pids. Sets the flag RELEASE at the end."""
    flags = Flags()

    def run(rank):
        os.environ.update(environment(rank), GLOO_SOCKET_IFNAME="lo")
        join(tmp_path / "store", rank, size)
        (tmp_path / f"pid{rank}").write_text(str(os.getpid()))
        flags.set(rank)
        body(rank, flags)

    if (launcher := os.fork()) == 0:
        try:
            run_processes(size, run, killed)
            os._exit(0)
        except BaseException as error:
            print(error, file=sys.stderr, flush=True)
        os._exit(1)
    try:
        flags.wait(*range(size))
        yield [int((tmp_path / f"pid{rank}").read_text()) for rank in range(size)]
    finally:
        flags.set(RELEASE)
        outcome = os.waitpid(launcher, 0)[1]
    assert outcome == 0


def report_when(pid, *findings):
    """The report on the job of `pid`, once it has a sentence that matches each of `findings`."""
    deadline = time.monotonic() + 60
    while True:
        (found,) = [report(job, 2) for job in find_jobs(pid, 2)]
        sentences = [cycle["finding"] for cycle in found["cycles"]]
        sentences += [text for group in found["groups"] for text in group["findings"]]
        if all(any(re.search(pattern, text) for text in sentences) for pattern in findings):
            return found
        assert time.monotonic() < deadline, found
        time.sleep(0.02)


def rank_1_is_late(rank, flags):
    dist.broadcast(torch.zeros(3, dtype=torch.int64), 2)
    dist.barrier()
    if rank == 1:
        flags.wait(RELEASE)
    dist.all_reduce(total := torch.ones(1234))
    assert total.eq(3).all()


LATE = "Ranks 0 and 2 are waiting for rank 1, which last finished call 2 (barrier)."


def test_table_names_the_late_rank(tmp_path):
    with job(tmp_path, 3, rank_1_is_late) as pids:
        report_when(pids[0], re.escape(LATE))
        title, header, *rows, finding = status(pids[1]).splitlines()
        assert title == f'job {pids[0]}, group "default", 3 ranks'
        assert header.split() == ["rank", "pid", "state", "call", "waited", "for"]
        inside = r"in all_reduce\(1234 x float32\) \d+ m?s +3"
        for rank, state in enumerate([inside, r"outside Shoal \d+ m?s +2", inside]):
            assert re.fullmatch(rf"{rank} +{pids[rank]} +{state} +\d+%", rows[rank])
        assert finding == LATE
        assert title in status().splitlines()
        assert status(os.getpid()).startswith(title)  # The launcher's parent.

        history = status(pids[0], "--history").split("The last calls of rank ")[1:]
        assert [len(text.strip().splitlines()) for text in history] == [5, 4, 5]
        assert re.search(r"1 +broadcast\(3 x int64, root 2\) +done .*\n +2 +barrier", history[1])

        (found,) = json.loads(status(pids[2], "--json", "--history"))["jobs"]
        first, second, _ = found["groups"][0]["ranks"]
        assert [(call["call"], call["waiting_for"]) for call in first["pending"]] == [(3, [1])]
        assert [call["operation"] for call in second["history"]] == ["broadcast", "barrier"]
        assert (second["pid"], second["process"], second["pending"]) == (pids[1], "running", [])

        def share_of_rank_1():
            return report_when(pids[0])["groups"][0]["ranks"][1]["waited_for_share"]

        wait_until(lambda: share_of_rank_1() > 0.8)


def test_status_does_not_import_torch():
    script = "import sys, _shoal_command; sys.exit(_shoal_command.main())"
    for start in (["-m", "shoal"], ["-c", script]):
        command = [sys.executable, "-X", "importtime", *start, "status", str(os.getpid())]
        done = subprocess.run(command, capture_output=True, text=True)
        assert "_shoal_command.record" in done.stderr and "torch" not in done.stderr
        assert done.returncode == 1 and "is in no Shoal job of yours" in done.stderr


def test_watcher_follows_a_job_that_loses_its_process_and_forms_a_new_group(tmp_path):
    def body(rank, flags):
        flags.wait(10)
        dist.destroy_process_group()
        if rank == 1:
            flags.wait(11)
            join(tmp_path / "second", 0, 1)
            flags.wait(12)

    def read_until(sizes):
        for line in watcher.stdout:
            if [job["groups"][0]["size"] for job in json.loads(line)["jobs"]] == sizes:
                return
        pytest.fail("the watcher has ended")

    own = Flags()
    with job(tmp_path, 2, lambda rank, _: body(rank, own)) as pids:
        command = [*COMMAND, str(pids[0]), "--watch", "--json", "--interval=.01"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as watcher:
            try:
                for flag, sizes in [(10, [2]), (11, []), (12, [1])]:
                    read_until(sizes)
                    own.set(flag)
            finally:
                for flag in (10, 11, 12):
                    own.set(flag)
            watcher.stdout.read()
        assert watcher.returncode == 0


def test_watcher_can_be_stopped_or_killed_and_ends_with_the_job(tmp_path):
    def body(rank, flags):
        go_on = torch.ones(1)
        while go_on:
            dist.all_reduce(total := torch.full((5,), rank + 1))
            assert total.eq(3).all()
            go_on.fill_(not (tmp_path / "end").exists())
            dist.broadcast(go_on, 0)

    def calls(watcher):
        return json.loads(watcher.stdout.readline())["jobs"][0]["groups"][0]["ranks"][0]["call"]

    with contextlib.ExitStack() as stack:
        with job(tmp_path, 2, body) as pids:
            command = [*COMMAND, str(pids[0]), "--watch", "--json", "--history", "--interval=.001"]
            victim, witness = [
                stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
                for _ in range(2)
            ]
            stack.callback(victim.kill)
            stack.callback(witness.kill)
            try:
                calls(victim)
                for blow in (signal.SIGSTOP, signal.SIGKILL):
                    victim.send_signal(blow)
                    before = report_when(pids[0])["groups"][0]["ranks"][0]["call"]
                    wait_until(lambda before=before: calls(witness) > before + 100)
            finally:
                (tmp_path / "end").touch()
        witness.stdout.read()
        assert witness.wait() == 0


def test_queued_calls_and_pending_messages(tmp_path):
    def body(rank, flags):
        if rank == 0:
            works = [dist.all_reduce(torch.ones(7), async_op=True) for _ in range(3)]
            works.append(dist.isend(torch.ones(1 << 20), 1, tag=5))
            works += [dist.irecv(torch.ones(1), 1, tag=6) for _ in range(200)]
            for _ in range(300):  # Pending messages outlast those that follow them.
                dist.send(torch.ones(1), 1, tag=7)
            dist.recv(torch.ones(2), 1, tag=8)
            return [work.wait() for work in works]
        flags.wait(RELEASE)
        dist.send(torch.ones(2), 0, tag=8)
        for _ in range(200):
            dist.send(torch.ones(1), 0, tag=6)
        dist.recv(torch.ones(1 << 20), 0, tag=5)
        for _ in range(3):
            dist.all_reduce(torch.ones(7))

    def rank_0():
        return report_when(pids[0])["groups"][0]["ranks"][0]

    with job(tmp_path, 2, body) as pids:
        state = r"in recv\(2 x float32 from rank 1, tag 8\) \d+ m?s, 202 more pending, 2 queued"
        wait_until(lambda: re.fullmatch(state, rank_0()["state"]))
        texts = {call["description"] for call in rank_0()["pending"]}
        assert {"all_reduce(7 x float32)", "send(1048576 x float32 to rank 1, tag 5)"} < texts
        assert report_when(pids[0], "Rank 0 is waiting for rank 1, which has made no call")


def test_cycle_across_groups_and_messages(tmp_path):
    def body(rank, flags):
        left = dist.new_group([0, 1], group_desc="left")
        right = dist.new_group([1, 2], group_desc="\x1b[2Jright\u202e\x9b")
        threading.Thread(target=lambda: (flags.wait(RELEASE), die())).start()
        with contextlib.suppress(dist.DistBackendError):
            if rank == 0:
                dist.barrier(left)
            elif rank == 1:
                dist.all_reduce(torch.ones(1), group=right, async_op=True).wait()
            else:
                dist.recv(torch.ones(1), 0)
        threading.Event().wait()

    with job(tmp_path, 4, body, killed=range(4)) as pids:
        found = report_when(pids[0], "deadlock", "Ranks 2 and 3 are waiting for rank 0")
        assert [cycle["ranks"] for cycle in found["cycles"]] == [[0, 1, 2]]
        text = status(pids[0])
        assert text.splitlines()[-1] == (
            "Ranks 0, 1 and 2 wait for each other in a cycle, which is a deadlock: "
            'rank 0 waits for rank 1 in barrier of group "left"; '
            r"rank 1 waits for rank 2 in all_reduce(1 x float32) of group "
            r'"\x1b[2Jright\u202e\x9b"; '
            'rank 2 waits for rank 0 in recv(1 x float32 from rank 0) of group "default".'
        )
        for output in (text, status(pids[0], "--json")):
            assert output.replace("\n", "").isprintable()


def test_receives_that_are_only_posted_are_no_cycle(tmp_path):
    def body(rank, flags):
        work = dist.irecv(torch.ones(1), 1 - rank)
        flags.wait(RELEASE)
        dist.send(torch.ones(1), 1 - rank)
        work.wait()

    with job(tmp_path, 2, body) as pids:
        old = r" posted recv\(.*\) (\d+ s|[2-9]\d\d ms) ago"
        assert report_when(pids[0], "Rank 0" + old, "Rank 1" + old)["cycles"] == []


def test_threads_that_listen_are_no_deadlock(tmp_path):
    def body(rank, flags):
        listener = threading.Thread(target=dist.recv, args=(torch.ones(1), 1 - rank))
        listener.start()
        flags.wait(RELEASE)
        dist.send(torch.ones(1), 1 - rank)
        listener.join()

    with job(tmp_path, 2, body) as pids:
        (cycle,) = report_when(pids[0], "can't end until ranks 0 and 1 make another")["cycles"]
        assert not cycle["blocked"]


def test_groups_past_the_limit_of_descriptors_are_mentioned(tmp_path):
    def body(_, flags):
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        for _ in range(5):
            dist.barrier(dist.new_group())
        flags.wait(RELEASE)

    with job(tmp_path, 2, body) as pids:
        wait_until(lambda: report_when(pids[0])["may_have_more_groups"])
        text = status(pids[0])
        assert text.count("2 ranks") == 4 and "may have more groups" in text


def test_stopped_dead_and_departed_ranks(tmp_path):
    def body(rank, flags):
        dist.all_reduce(torch.ones(2), op=dist.ReduceOp.MAX)
        if rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        if rank == 2:
            if os.fork():  # The child keeps the record open, as a DataLoader's worker would.
                die()
            flags.wait(RELEASE)
            os._exit(0)
        if rank == 3:
            dist.destroy_process_group()
        flags.wait(RELEASE)

    last = re.escape(" and last finished call 1 (all_reduce(2 x float32, MAX)).")
    with job(tmp_path, 4, body, killed={2}) as pids:

        def processes():
            return [rank["process"] for rank in report_when(pids[0])["groups"][0]["ranks"]]

        try:
            report_when(pids[0], "Rank 1 is stopped" + last, "Rank 2 is dead" + last)
            wait_until(lambda: processes() == ["running", "stopped", "dead", "left"])
        finally:
            os.kill(pids[1], signal.SIGCONT)


def two_machines(rank):
    return {"SHOAL_MACHINE": "ab"[rank // 2]}


def test_each_machine_shows_its_own_ranks(tmp_path):
    def body(rank, flags):
        if rank == 3:
            flags.wait(RELEASE)
        dist.barrier()

    with job(tmp_path, 4, body, environment=two_machines) as pids:
        found = report_when(pids[1], r'Ranks 0 and 1 are waiting for machine "b" \(ranks 2 and 3\)')
        assert [rank["pid"] for rank in found["groups"][0]["ranks"]] == pids[:2]
        assert "4 ranks, 2 on this machine" in status(pids[0])
        report_when(pids[2], "Rank 2 is waiting for rank 3, which has made no call")


def test_ranks_that_use_gloo_alone_are_one_job(tmp_path):
    with job(tmp_path, 3, rank_1_is_late, environment=lambda _: {"SHOAL_ROUTE": "gloo"}) as pids:
        report_when(pids[2], re.escape(LATE))


def test_record_holds_no_data_and_is_hidden_from_other_users(tmp_path):
    secret = b"a tensor's bytes"

    def body(rank, flags):
        data = torch.frombuffer(bytearray(secret), dtype=torch.uint8)
        dist.broadcast(data, 0)
        (dist.recv if rank else dist.send)(data, 1 - rank)
        if rank == 1:
            flags.wait(RELEASE)
        dist.barrier()

    def as_another_user(_):
        sys.argv = ["shoal", "status", str(pids[0])]
        if os.geteuid() != 0:  # Then the job can only be made to look like another user's.
            os.geteuid = lambda: 0
            return _shoal_command.main()
        os.seteuid(65534)
        with pytest.raises(PermissionError):
            record.read_bytes()
        outcome = _shoal_command.main()
        os.seteuid(0)
        return outcome

    with job(tmp_path, 2, body) as pids:
        report_when(pids[0], "Rank 0 is waiting for rank 1, which last finished recv")
        files = Path(f"/proc/{pids[0]}/fd").iterdir()
        (record,) = [file for file in files if "shoal-record" in os.path.realpath(file)]
        assert secret not in record.read_bytes()
        assert run_processes(1, as_another_user) == [1]


@pytest.mark.parametrize(
    ("last", "expected"),
    [
        ("nothing", "rank 1 had made no call in this group"),
        ("collective", "rank 1 had last finished call 2, all_reduce(5 x int64, SUM)"),
        ("message", "rank 1 had last finished send(3 x float32, destination 0, tag 9)"),
        ("receive", "rank 1 had last begun recv(3 x float32, source any, tag 0)"),
    ],
)
def test_failure_quotes_the_last_call_of_a_dead_rank(last, expected):
    def body(rank):
        if last != "nothing":
            dist.barrier()
            dist.all_reduce(torch.ones(5, dtype=torch.int64))
        if rank == 1:
            if last == "message":
                dist.send(torch.ones(3), 0, tag=9)
            if last == "receive":
                dist.irecv(torch.ones(3))
            die()
        assert expected in error_of(dist.barrier)

    run_ranks(3, body, killed={1})


def test_failure_quotes_a_call_of_a_rank_on_another_machine(tmp_path):
    def body(rank):
        os.environ.update(SHOAL_MACHINE=str(rank), GLOO_SOCKET_IFNAME="lo")
        join(tmp_path / "store", rank, 2)
        dist.all_reduce(torch.ones(5))
        flags.set(rank)
        if rank == 1:
            flags.wait(0)
            die()
        assert "rank 1 was last seen in call 1, all_reduce(5 x " in error_of(dist.barrier)

    flags = Flags()
    run_processes(2, body, killed={1})


@pytest.mark.parametrize(
    ("machines", "stall", "expected"),
    [
        ("aaaa", dist.barrier, r"rank [013] has waited 200ms for rank 2 in call 2, barrier"),
        ("abcd", dist.barrier, r"rank 1 has waited 200ms for rank 2 in call 2, barrier"),
        ("aaaa", None, r"rank 0 has waited 200ms for rank 2 in recv\(1 x float32, source 2"),
    ],
)
def test_one_rank_warns_once_of_a_long_wait(tmp_path, machines, stall, expected):
    log, flags = tmp_path / "log", Flags()

    def body(rank):
        os.environ.update(SHOAL_WARN_AFTER="0.2", SHOAL_MACHINE=machines[rank])
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        join(tmp_path / "store", rank, 4)
        dist.barrier()
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 2)
        flags.set(rank)
        flags.wait(0, 1, 2, 3)
        if rank == 2:
            wait_until(lambda: "rank 2" in log.read_text())
            time.sleep(0.5)
            (tmp_path / "seen").write_text(log.read_text())
        if stall:
            stall()
        elif rank in (0, 2):
            (dist.send if rank else dist.recv)(torch.ones(1), 2 - rank)
        flags.set(10 + rank)
        flags.wait(10, 11, 12, 13)

    log.touch()
    run_processes(4, body)
    # On a loaded machine, another rank may have been late too.
    (warning,) = [line for line in (tmp_path / "seen").read_text().splitlines() if "rank 2" in line]
    assert re.match("shoal: " + expected, warning) or "rank 2, " in warning or ", rank 2" in warning


def test_bad_warning_time_names_the_setting(tmp_path):
    def body(_):
        os.environ["SHOAL_WARN_AFTER"] = "-1"
        assert 'SHOAL_WARN_AFTER is "-1"' in error_of(join, tmp_path / "store", 0, 1)

    run_processes(1, body)


@pytest.mark.parametrize("machines", ["aaaa", "aabb", "abcd"])
def test_a_wait_is_counted_for_the_rank_that_came_last(tmp_path, machines):
    """Ranks 1 and 2 are late too, but always come before rank 3."""

    def body(rank):
        os.environ.update(SHOAL_MACHINE=machines[rank], GLOO_SOCKET_IFNAME="lo")
        join(tmp_path / "store", rank, 4)
        if rank > 0:
            flags.wait(*range(rank))
            time.sleep(1.5 if rank == 3 else 0.1)
        began = time.monotonic()
        when_waiting(lambda: flags.set(rank))
        dist.all_reduce(torch.ones(1))
        waited = time.monotonic() - began
        flags.set(10 + rank)
        flags.wait(10, 11, 12, 13)
        return waited, shoal.stats()["waited_for"]

    def when_waiting(action):
        def watch():
            wait_until(lambda: dist.group.WORLD._get_sequence_number_for_group() > 0)
            action()

        threading.Thread(target=watch).start()

    flags = Flags()
    for rank, (waited, waited_for) in enumerate(run_processes(4, body)[:3]):
        assert set(waited_for) == {0, 1, 2, 3} - {rank}
        assert sum(waited_for.values()) <= waited
        assert waited_for[3] > 0.05, (rank, waited_for)
        if machines == "aaaa":
            assert waited_for[3] == sum(waited_for.values())


def test_waits_for_messages_are_counted_by_global_rank():
    def body(rank):
        group = dist.new_group([1, 2])
        if rank == 1:
            when_blocked(lambda: flags.set(0))
            dist.recv(torch.ones(1), group=group)
            return shoal.stats(group)["waited_for"], shoal.stats()["waited_for"]
        if rank == 2:
            flags.wait(0)
            time.sleep(0.2)
            dist.send(torch.ones(1), 1, group=group)

    flags = Flags()
    in_group, in_world = run_ranks(3, body)[1]
    assert list(in_group) == [2] and in_group[2] > 0.1
    assert in_world == {0: 0, 2: 0}
