"""Runs `densenet-efficient check` for one backend: first its results, then its time and memory."""

from collections.abc import Iterator

import torch

from ..._device import memory_of
from ...errors import RunError
from ...kernels.selection import BACKENDS
from ...kernels.triton.launch import LaunchError
from ...memory.measure import measure_memory
from ...models.presets import Architecture
from ..device import can_measure
from . import agreement
from .contenders import Contender
from .system import median_seconds
from .worker import in_worker
from .workload import WORKLOADS, Json, Workload

PEERS = ("torchvision", "torchvision-checkpoint")
ROUNDS = {"accelerator": 15, "cpu": 3, "interpreter": 1}
# At the usual batch sizes a step is bound by the host, so Triton is judged at batches up to this
# many times larger.
LARGER = 16


def unavailable(backend: str, device: torch.device) -> str | None:
    return BACKENDS[backend].missing() or BACKENDS[backend].refuses(device, torch.float32)


def scale_of(backend: str, device: torch.device) -> str:
    if device.type != "cpu":
        return "accelerator"
    return "interpreter" if backend == "triton" else "cpu"


def examine(backend: str, device: torch.device) -> Json:
    """Test and time a backend in a separate process, since a broken kernel may crash it."""
    # Asking about a GPU would initialise CUDA, which is left to the workers.
    if device.type != "cuda" and (reason := unavailable(backend, device)):
        return {"status": "unavailable", "reason": reason}
    try:
        answer = in_worker(backend, _examine, backend, device, scale_of(backend, device))
    except RunError as error:
        answer = {"failure": str(error)}
    return {"status": "failed", "reason": answer["failure"]} if "failure" in answer else answer


def _examine(backend: str, device: torch.device, scale: str) -> Json:
    if reason := unavailable(backend, device):
        return {"status": "unavailable", "reason": reason}
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    types = _types(device)
    precisions = [*types, "tf32"] if device.type == "cuda" else types
    try:
        outcomes = [
            outcome
            for case in agreement.cases(scale)
            # Most CPUs only emulate bfloat16, which would take minutes on the deep networks.
            for outcome in agreement.compare(
                case, backend, device, types[:1] if scale == "cpu" and _deep(case) else precisions
            )
        ]
        agrees = all(outcome.agrees for outcome in outcomes)
        costs = list(_costs(backend, device, scale)) if agrees else []
    except LaunchError as error:
        if device.type == "cuda":
            torch.cuda.synchronize(device)  # raises if the cause was an earlier illegal access
        return {"status": "unavailable", "reason": str(error)}
    rows = [{**outcome._asdict(), "agrees": outcome.agrees} for outcome in outcomes]
    return {"status": "agrees" if agrees else "disagrees", "agreement": rows, "costs": costs}


def _deep(case: agreement.Case) -> bool:
    return sum(case.network["block_config"]) > 10


def _types(device: torch.device) -> list[str]:
    if device.type == "cpu":
        return ["float32", "bfloat16"]
    old = device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
    halves = ["float16"] if old or device.type == "mps" else ["bfloat16", "float16"]
    return ["float32", *halves]


def _timed_types(device: torch.device, scale: str) -> list[str]:
    """A CPU is timed in bfloat16 only if it has instructions for that, such as Intel's AMX."""
    has = torch.cpu.get_capabilities()
    fast = scale == "cpu" and any(has.get(name) for name in ("amx_bf16", "avx512_bf16", "bf16"))
    return _types(device) if fast or scale == "accelerator" else ["float32"]


def _workloads(scale: str) -> dict[str, Workload]:
    if scale == "interpreter":
        shape: Architecture = {"growth_rate": 2, "block_config": [1], "num_init_features": 4}
        return {"one layer": Workload(shape | {"num_classes": 2}, 2, 3)}
    return {"bc100": WORKLOADS["bc100"]._replace(batch_size=8)} if scale == "cpu" else WORKLOADS


def _costs(backend: str, device: torch.device, scale: str) -> Iterator[Json]:
    """The time and memory of a training step on this backend, and on its peers."""
    backends = [backend, "torch"] if backend == "triton" else [backend]
    for title, workload in _workloads(scale).items():
        for precision in _timed_types(device, scale):
            workload = workload._replace(precision=precision, device=str(device))
            usual = _cost(title, workload, [*backends, *PEERS], ROUNDS[scale])
            yield usual | {"decides": False}
            if backend == "triton":  # without the peers, which would not fit
                peak = max(usual["tensor_bytes"][row] for row in backends)
                times = max(1, min(LARGER, memory_of(device)[0] // (3 * peak)))
                large = workload._replace(batch_size=times * workload.batch_size)
                yield _cost(title, large, backends, max(1, ROUNDS[scale] // 3)) | {"decides": True}


def _cost(title: str, workload: Workload, rows: list[str], rounds: int) -> Json:
    device = torch.device(workload.device)
    steps = {row: Contender(row if row in PEERS else f"efficient-{row}", workload) for row in rows}
    return {
        "workload": f"{title}, {'x'.join(map(str, workload.input_size))}",
        "precision": workload.precision,
        "seconds": median_seconds(steps, device, rounds),
        "tensor_bytes": {
            row: measure_memory(step, device) if can_measure(device) else None
            for row, step in steps.items()
        },
    }


def faster_types(triton: Json) -> list[str]:
    """The precisions in which Triton was exact and beat the torch backend at each large batch."""
    verdicts: dict[str, bool] = {}
    for cost in triton["costs"] if triton["status"] == "agrees" else []:
        if cost["decides"]:
            faster = cost["seconds"]["triton"] < cost["seconds"]["torch"]
            verdicts[cost["precision"]] = verdicts.get(cost["precision"], True) and faster
    return [precision for precision, faster in verdicts.items() if faster]
