"""What the machine is, what it can do, and how much of it this process uses."""

import importlib.metadata
import os
import platform
import re
import sys
import time
from pathlib import Path
from typing import Any

import torch

from ..kernels.native import abi
from ..kernels.selection import choose_backend

# With these glibc keeps freed memory. Otherwise every large tensor is mapped afresh, and the page
# faults slow whichever contender allocates most.
WARM_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
_VARIABLES = re.compile("DENSENET_EFFICIENT_|ONEDNN_MAX_CPU_ISA|ATEN_CPU_CAPABILITY")


def _proc(file: str, field: str) -> str | None:
    """A line of one of Linux's status files."""
    try:
        found = re.search(rf"^{field}\s*:\s*(.+)$", Path("/proc", file).read_text(), re.MULTILINE)
    except OSError:
        return None
    return found[1] if found else None


def _proc_bytes(file: str, field: str) -> int | None:
    text = _proc(file, field)
    return None if text is None else int(text.split()[0]) * 1024


def process_peak(device: torch.device) -> int | None:
    """The most memory that this process has held: resident, or reserved on a CUDA device."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return _proc_bytes("self/status", "VmHWM")  # Linux's ru_maxrss starts from the parent's


def limit_memory(device: torch.device, limit: int | None) -> None:
    """Make allocations fail past `limit` more bytes or, on Linux, before the machine runs out."""
    if device.type == "cuda":
        if limit is not None:
            total = torch.cuda.get_device_properties(device).total_memory
            torch.cuda.set_per_process_memory_fraction(min(limit / total, 1.0), device.index)
        return
    used, free = _proc_bytes("self/status", "VmData"), _proc_bytes("meminfo", "MemAvailable")
    if used is not None and free is not None:
        import resource

        _, hard = resource.getrlimit(resource.RLIMIT_DATA)
        soft = used + min(limit or free, free * 9 // 10)
        resource.setrlimit(resource.RLIMIT_DATA, (soft if hard < 0 else min(soft, hard), hard))


def fma_peak() -> float | None:
    """The float32 FLOP/s of a loop of nothing but multiply-adds, on all of torch's threads."""
    if abi.missing():
        return None
    job, rates = abi.Job(threads=torch.get_num_threads()), []
    values = torch.full((job.threads, 1024), 0.5, dtype=torch.float32, device="cpu")
    for _ in range(10):
        start = time.perf_counter()
        flops = abi.library().de_multiply_add(job, values.data_ptr(), 10**7)
        rates.append(flops / (time.perf_counter() - start))
    return max(rates)


def describe(device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in ("densenet-efficient", "torch", "torchvision", "timm", "monai", "triton"):
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            continue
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
