"""The measurements, each made in a process of its own: reads a job and answers in JSON."""

import json
import math
import sys
import time
from pathlib import Path

import torch

from ..errors import is_out_of_memory
from ..memory.measure import measure_memory
from . import system
from .check import examine
from .contenders import Contender
from .layers import Timed, layer_cases
from .runtimes import RUNTIMES
from .system import step_seconds
from .workload import Json, Workload

OUT_OF_MEMORY = {"failure": "out of memory"}
SHORTEST_ROUND = 0.25  # seconds: a quick step is repeated, so that a round outlasts the noise


def memory(job: Json) -> Json:
    """One contender's loss and peaks."""
    device = torch.device(job["device"])
    system.limit_memory(device, job["limit"])
    if "workload" in job:
        last = job["channels_last"] and job["name"] not in RUNTIMES
        step: Timed = Contender(job["name"], Workload(**job["workload"]), last)
    else:
        step = _layer_steps(job)[job["name"]]
    result: Json = {}
    if not job.get("tensors_only"):
        # A step of its own, since the profiler that counts tensors takes memory too.
        result = {"loss": step().item(), "process_bytes": system.process_peak(device)}
    if isinstance(step, Contender):
        result["parameter_bytes"] = sum(p.nbytes for p in step.model.parameters())
        if "loss" in result:
            result["logits"] = step.logits.flatten()[:1000].tolist()
    if job["name"] in RUNTIMES:  # whose tensors are not torch's
        return result
    return {**result, "tensor_bytes": measure_memory(step, device)}


def timing(job: Json) -> Json:
    """Each contender's seconds a step, over rounds that take turns."""
    device = torch.device(job["device"])
    system.limit_memory(device, None)
    results: dict[str, Json] = {}
    steps: dict[str, Timed] = {}
    repeats: dict[str, int] = {}
    layers = None if "workload" in job else _layer_steps(job)
    for name in job["names"]:
        if layers is not None:
            options = {"": layers[name]}
        else:
            workload = Workload(**job["workload"])
            formats = [""] if name in RUNTIMES else job["formats"]  # they choose their own
            options = {f: Contender(name, workload, f == "channels_last") for f in formats}
        seconds = {key: step_seconds(step, device, 1) for key, step in options.items()}  # warms up
        if len(options) > 1 or max(seconds.values()) < 10 * SHORTEST_ROUND:
            for _ in range(2):
                for key, step in options.items():
                    seconds[key] = min(seconds[key], step_seconds(step, device, 1))
        best = min(seconds, key=seconds.__getitem__)
        steps[name], repeats[name] = options[best], math.ceil(SHORTEST_ROUND / seconds[best])
        results[name] = {"memory_format": best or None, "seconds": []}
    for _ in range(job["rounds"]):
        for name, step in steps.items():
            if not RUNTIMES.keys().isdisjoint(steps):
                # Each has threads of its own, which spin for a while after its last step.
                time.sleep(SHORTEST_ROUND)
                step()
            results[name]["seconds"].append(step_seconds(step, device, repeats[name]))
    return results


def _layer_steps(job: Json) -> dict[str, Timed]:
    return layer_cases(torch.device(job["device"]), getattr(torch, job["precision"]))[job["case"]]


def main() -> None:
    job = json.load(sys.stdin)
    try:
        result = {"memory": memory, "timing": timing, "check": examine}[job["task"]](job)
    except (RuntimeError, MemoryError) as error:
        # oneDNN reports a failed allocation in these words.
        if not is_out_of_memory(error) and "could not create a" not in str(error):
            raise
        result = OUT_OF_MEMORY
    Path(sys.argv[1]).write_text(json.dumps(result))
