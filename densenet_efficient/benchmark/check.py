"""One backend's part of `densenet-efficient check`, which runs it in a process of its own."""

import copy
import statistics
from collections.abc import Callable, Iterator
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import nn

from .._device import autocast, can_measure, memory_format
from ..kernels.selection import BACKENDS, use_backend
from ..kernels.triton.launch import LaunchError
from ..memory.measure import measure_memory
from ..models.densenet import DenseNet
from ..models.presets import Architecture
from . import agreement
from .system import step_seconds
from .twins import NETWORKS, torchvision_twin
from .workload import Json

ROUNDS = {"accelerator": 15, "cpu": 3, "interpreter": 1}


def unavailable(backend: str, device: torch.device) -> str | None:
    return BACKENDS[backend].missing() or BACKENDS[backend].refuses(device, torch.float32)


def scale_of(backend: str, device: torch.device) -> str:
    if device.type != "cpu":
        return "accelerator"
    return "interpreter" if backend == "triton" else "cpu"


def examine(job: Json) -> Json:
    """A backend's agreement and, if it has that, its costs."""
    backend, scale, device = job["name"], job["scale"], torch.device(job["device"])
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
    return sum(case.shape["block_config"]) > 10


def _types(device: torch.device) -> list[str]:
    if device.type == "cpu":
        return ["float32", "bfloat16"]
    old = device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
    return (
        ["float32", "float16"]
        if old or device.type == "mps"
        else ["float32", "bfloat16", "float16"]
    )


def _workloads(scale: str) -> list[tuple[str, Architecture, tuple[int, ...]]]:
    if scale == "interpreter":
        shape: Architecture = {"growth_rate": 2, "block_config": [1], "num_init_features": 4}
        return [("one layer", shape | {"num_classes": 2}, (2, 3, 3, 3))]
    if scale == "cpu":
        return [("bc100", NETWORKS["bc100"].architecture, (8, 3, 32, 32))]
    return [(name, shape, (n, 3, side, side)) for name, (shape, n, side, _) in NETWORKS.items()]


def _costs(backend: str, device: torch.device, scale: str) -> Iterator[Json]:
    """A training step beside its peers', in rounds that take turns."""
    for name, shape, size in _workloads(scale):
        ours = DenseNet(**shape)
        models = {
            backend: ours,
            **({"torch": copy.deepcopy(ours)} if backend == "triton" else {}),
            "torchvision": torchvision_twin(ours, shape),
            "torchvision-checkpoint": torchvision_twin(ours, shape, checkpointed=True),
        }
        for precision in _types(device) if scale == "accelerator" else ["float32"]:
            steps = {
                row: _step(row, model, size, device, precision) for row, model in models.items()
            }
            seconds: dict[str, list[float]] = {row: [] for row in steps}
            for _ in range(1 + ROUNDS[scale]):  # the first warms up
                for row, step in steps.items():
                    seconds[row].append(step_seconds(step, device, 1))
            measurable = can_measure(device)
            yield {
                "workload": f"{name}, {'x'.join(map(str, size))}",
                "precision": precision,
                "seconds": {row: statistics.median(times[1:]) for row, times in seconds.items()},
                "tensor_bytes": {
                    row: measure_memory(step, device) if measurable else None
                    for row, step in steps.items()
                },
            }


def _step(
    row: str, model: nn.Module, size: tuple[int, ...], device: torch.device, precision: str
) -> Callable[[], None]:
    layout = memory_format(device)
    model.to(device, memory_format=layout)  # type: ignore[call-overload]
    images = torch.randn(size).to(device, memory_format=layout)
    labels = torch.zeros(size[0], dtype=torch.int64, device=device)

    def step() -> None:
        with use_backend(row) if row in BACKENDS else nullcontext(), autocast(device, precision):
            loss = F.cross_entropy(model(images), labels)
        loss.backward()
        model.zero_grad()

    return step


def faster_types(triton: Json) -> list[str]:
    """Those in which Triton, being exact, beat the torch backend on every workload."""
    verdicts: dict[str, bool] = {}
    for cost in triton["costs"] if triton["status"] == "agrees" else []:
        faster = cost["seconds"]["triton"] < cost["seconds"]["torch"]
        verdicts[cost["precision"]] = verdicts.get(cost["precision"], True) and faster
    return [precision for precision, faster in verdicts.items() if faster]
