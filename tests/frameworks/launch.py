"""Runs a program as its user would, but cut off from the network, and reads what it left."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent

# A network with only loopback, where every port is free. The process namespace ends all of the
# program's processes when its launcher ends.
ISOLATE = [
    *("unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"),
    *("sh", "-c", 'ip link set lo up && exec "$@"', "sh"),
]

NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_UPDATE_CHECK": "1",
    "VLLM_NO_USAGE_STATS": "1",
}
LOCAL = {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1", "VLLM_HOST_IP": "127.0.0.1"}


class Run(NamedTuple):
    output: str
    results: list  # What each rank wrote to result-RANK.json.
    backends: set  # The kinds of backend that any process made.
    processes: int  # How many processes sent anything through Shoal.
    calls: Counter  # Shoal's calls by operation, over all groups and ranks.
    routes: set


def launch(command, folder, replace_gloo, timeout=600):
    """Runs a shell command in a new folder, in which `programs` holds the programs."""
    folder.mkdir()
    (folder / "programs").symlink_to(HERE / "programs")
    log = folder / "observed.jsonl"
    log.touch()
    environment = {**os.environ, **NO_TELEMETRY, **LOCAL, "OMP_NUM_THREADS": "1"}
    environment["OBSERVER_LOG"] = str(log)
    for name, first in ("PATH", Path(sys.executable).parent), ("PYTHONPATH", HERE / "observer"):
        environment[name] = os.pathsep.join(filter(None, [str(first), os.environ.get(name)]))
    environment.pop("SHOAL_REPLACE_GLOO", None)
    if replace_gloo:
        environment["SHOAL_REPLACE_GLOO"] = "1"
    with open(folder / "output.txt", "w+") as file:
        try:
            status = subprocess.run(
                [*ISOLATE, "sh", "-c", command],
                cwd=folder,
                env=environment,
                stdout=file,
                stderr=file,
                timeout=timeout,
            ).returncode
        finally:
            file.seek(0)
            output = file.read()
            print(f"{folder.name}: {command}\n{output}")  # Shown if the test fails.
    assert status == 0, f"{folder.name}: {command}"

    records = [json.loads(line) for line in log.read_text().splitlines()]
    calls, routes = Counter(), set()
    for record in records:
        for operation, by_route in record.get("operations", {}).items():
            calls[operation] += sum(traffic["calls"] for traffic in by_route.values())
            routes.update(by_route)
    return Run(
        output=output,
        results=[json.loads(path.read_text()) for path in sorted(folder.glob("result-*.json"))],
        backends={record["backend"] for record in records if "backend" in record},
        processes=len({record["process"] for record in records if record.get("operations")}),
        calls=calls,
        routes=routes,
    )
