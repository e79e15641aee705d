"""Describes the machine, times steps, and measures and limits this process's memory."""

import ctypes
import gc
import importlib.metadata
import os
import platform
import re
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import psutil
import torch

from ...kernels.native import abi
from ...kernels.selection import choose_backend
from ..device import peak_memory
from .worker import in_worker
from .workload import Json

K = TypeVar("K")
_VARIABLES = re.compile("DENSENET_EFFICIENT_|ONEDNN_MAX_CPU_ISA|ATEN_CPU_CAPABILITY")


def _proc(file: str, field: str) -> str | None:
    """A line of one of Linux's status files."""
    try:
        found = re.search(rf"^{field}\s*:\s*(.+)$", Path("/proc", file).read_text(), re.MULTILINE)
    except OSError:
        return None
    return found[1] if found else None


def process_peak(device: torch.device) -> int:
    """The most memory that this process has held: resident, or reserved on a CUDA device."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    resident = _proc("self/status", "VmHWM")  # Linux's ru_maxrss starts from the parent's
    return int(resident.split()[0]) * 1024 if resident else peak_memory(device)


def reset_peak(device: torch.device) -> None:
    """Return freed memory to the system, and reset `process_peak` to the current usage."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.synchronize(device)  # which also starts CUDA, as resetting needs
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    elif sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)
        with suppress(OSError):  # some sandboxes lack this file
            Path("/proc/self/clear_refs").write_text("5")


def limit_memory(device: torch.device, limit: int | None) -> None:
    """Make allocations fail past `limit` more bytes or, on Linux, before the machine runs out."""
    if device.type == "cuda":
        if limit is not None:
            total = torch.cuda.get_device_properties(device).total_memory
            torch.cuda.set_per_process_memory_fraction(min(limit / total, 1.0), device.index)
    elif sys.platform == "linux":
        import resource

        used, free = psutil.Process().memory_info().data, psutil.virtual_memory().available
        _, hard = resource.getrlimit(resource.RLIMIT_DATA)
        soft = used + min(limit or free, free * 9 // 10)
        resource.setrlimit(resource.RLIMIT_DATA, (soft if hard < 0 else min(soft, hard), hard))


def take_turns(
    steps: Mapping[K, Callable[[], object]],
    device: torch.device,
    rounds: int,
    repeats: Mapping[K, int] | None = None,
    pause: float = 0,
) -> dict[K, list[float]]:
    """Time the steps in turn, and return each one's seconds in each round.

    With `pause`, each timing is preceded by a sleep and an untimed step.
    """
    seconds: dict[K, list[float]] = {key: [] for key in steps}
    for key, step in rounds * list(steps.items()):
        if pause:
            time.sleep(pause)
            step()
        count, start = repeats[key] if repeats else 1, time.perf_counter()
        for _ in range(count):
            step()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        seconds[key].append((time.perf_counter() - start) / count)
    return seconds


def median_seconds(
    steps: Mapping[str, Callable[[], object]], device: torch.device, rounds: int
) -> dict[str, float]:
    """The median seconds of each step, after one warm-up round."""
    return {k: statistics.median(s[1:]) for k, s in take_turns(steps, device, 1 + rounds).items()}


def fma_peak() -> float | None:
    """The float32 FLOP/s of a loop of nothing but multiply-adds, on all of torch's threads."""
    if abi.missing():
        return None
    job, rates = abi.new_job(torch.float32), []
    values = torch.full((job.threads, 1024), 0.5, dtype=torch.float32, device="cpu")
    for _ in range(10):
        start = time.perf_counter()
        flops = abi.invoke(abi.library(), "de_multiply_add", job, abi.prepare((values, 10**7)))
        rates.append(flops / (time.perf_counter() - start))
    return max(rates)


def describe(device: torch.device, dtype: torch.dtype) -> Json:
    if device.type == "cuda":  # only workers may initialise CUDA
        return in_worker("the GPU", _describe, device, dtype)
    return _describe(device, dtype)


def _describe(device: torch.device, dtype: torch.dtype) -> Json:
    versions = {"python": platform.python_version()}
    peers = ("torchvision", "timm", "monai", "onnxruntime", "openvino", "nncf")
    for package in ("densenet-efficient", "torch", *peers, "triton"):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    backend = choose_backend(device, dtype)[0]
    hardware = {
        "processor": _proc("cpuinfo", "model name") or platform.processor(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "system": f"{platform.system()} {platform.machine()}",
        "fma_peak_flops": fma_peak() if device.type == "cpu" else None,
    }
    return {
        "hardware": hardware,
        "versions": versions,
        "backend": f"native ({abi.chosen_build()})" if backend == "native" else backend,
        "environment": {k: v for k, v in os.environ.items() if _VARIABLES.match(k)},
    }
