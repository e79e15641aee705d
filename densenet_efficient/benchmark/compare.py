"""Runs contenders in fresh processes: first their losses and memory, then their times."""

import dataclasses
import json
import math
import os
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from ..errors import RunError
from . import contenders, layers, system
from .runtimes import RUNTIMES
from .worker import OUT_OF_MEMORY
from .workload import Json, Workload

# With this process's path, so that it imports this very copy of the package and not a checkout
# in the current folder.
_WORKER = f"import sys; sys.path[:] = {{!r}}; from {__package__}.worker import main; main()"


@dataclass(frozen=True)
class Settings:
    rounds: int
    formats: list[str]  # those tried for time; memory is measured in the first
    allocator: str
    memory_limit: int | None


def compare_networks(workload: Workload, names: Sequence[str], settings: Settings) -> Json:
    job = {**_network_job(workload, settings), "formats": settings.formats}
    absent = {name: why for name in names if (why := contenders.unavailable(name, workload))}
    flops = workload.flops()  # also refuses an input that is too small, before any process starts
    rows = _compare(job, names, absent, frozenset(), workload.precision, settings)
    peers = [row for row in rows if row["name"] in (*contenders.PEERS, *RUNTIMES)]
    title, described = workload.describe(), dataclasses.asdict(workload)
    return {"title": title, "workload": described, "flops": flops, "rows": _ranked(rows, peers)}


def compare_layers(device: str, precision: str, settings: Settings) -> list[Json]:
    results = []
    for case, steps in layers.layer_cases(torch.device("meta"), torch.float32).items():
        job = {"case": case, "device": device, "precision": precision}
        rows = _compare(job, list(steps), {}, layers.DIFFERENT, precision, settings)
        results.append({"title": f"{case}, {precision}", "rows": _ranked(rows, rows[1:])})
    return results


def tensor_bytes(workload: Workload, name: str, settings: Settings) -> int | None:
    """Parameters and a step's peak together, or None if the step ran out of memory."""
    job = {**_network_job(workload, settings), "task": "memory", "name": name}
    row = ask_worker({**job, "limit": settings.memory_limit, "tensors_only": True}, {})
    return None if "failure" in row else row["parameter_bytes"] + row["tensor_bytes"]


def _network_job(workload: Workload, settings: Settings) -> Json:
    return {
        "workload": dataclasses.asdict(workload),
        "device": workload.device,
        "channels_last": settings.formats[0] == "channels_last",
    }


def _compare(
    job: Json,
    names: Sequence[str],
    absent: dict[str, str],
    different: frozenset[str],
    precision: str,
    settings: Settings,
) -> list[Json]:
    rows = []
    for name in names:
        asked = {**job, "task": "memory", "name": name, "limit": settings.memory_limit}
        rows.append(
            {
                "name": name,
                **({"failure": absent[name]} if name in absent else ask_worker(asked, {})),
            }
        )
    ran = [row for row in rows if "failure" not in row]
    check_agreement([row for row in ran if row["name"] not in different], precision)
    for row in ran:
        row.pop("logits", None)

    if ran and settings.rounds:
        asked = {
            **job,
            "task": "timing",
            "names": [r["name"] for r in ran],
            "rounds": settings.rounds,
        }
        times = ask_worker(asked, system.WARM_ALLOCATOR if settings.allocator == "warm" else {})
        for row in ran:
            if "failure" in times:
                row["failure"] = "out of memory when timed beside the others"
            else:
                row.update(times[row["name"]])
                row["median_seconds"] = statistics.median(row["seconds"])
    return rows


def check_agreement(rows: Sequence[Json], precision: str) -> None:
    """Any untrained network's loss is near log(classes), so the logits are compared too."""
    tolerance = 1e-3 if precision == "float32" else 0.1
    for row in rows:
        first = rows[0]
        ours, theirs = first.get("logits", []), row.get("logits", [])
        close = math.isclose(row["loss"], first["loss"], rel_tol=tolerance)
        if not (close and math.dist(ours, theirs) <= tolerance * math.hypot(*ours)):
            raise RunError(
                f"{row['name']} (loss {row['loss']:.6g}) and {first['name']} (loss "
                f"{first['loss']:.6g}) disagree on the loss or the logits, so nothing was timed"
            )


def _ranked(rows: list[Json], peers: list[Json]) -> list[Json]:
    fastest = min((row["median_seconds"] for row in peers if "median_seconds" in row), default=None)
    for row in rows:
        if fastest is not None and "median_seconds" in row:
            row["speed_up"] = fastest / row["median_seconds"]
    return rows


def ask_worker(job: Json, variables: dict[str, str]) -> Json:
    environment = {k: v for k, v in os.environ.items() if k not in system.WARM_ALLOCATOR}
    environment |= variables
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "answer.json")
        command = [sys.executable, "-c", _WORKER.format([*map(str, sys.path)]), str(answer)]
        done = subprocess.run(
            command, input=json.dumps(job), text=True, capture_output=True, env=environment
        )
        if done.returncode == 0:
            return json.loads(answer.read_text())
    killed = done.returncode == -getattr(signal, "SIGKILL", 0)  # as the kernel does when short
    if killed or any(sign in done.stderr for sign in ("bad_alloc", "Thread creation failed")):
        return dict(OUT_OF_MEMORY)
    last = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
    raise RunError(f"measuring {job.get('name') or 'the times'} failed: {last}")
