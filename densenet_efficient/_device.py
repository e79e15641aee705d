"""Which memory formats a device supports, and how much memory it has."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

# The devices whose batch norm and convolution kernels are correct for channels-last tensors.
# Before torch 2.14, MPS's batch norm backward crashes or gives wrong results for such tensors
# (pytorch/pytorch#175189, #188371).
BROKEN_NORM_DEVICES = ("mps",) if torch.__version__ < "2.14" else ()
CHANNELS_LAST_DEVICES = ("cpu", "cuda", "xpu", *([] if BROKEN_NORM_DEVICES else ["mps"]))


def takes_channels_last(device: torch.device) -> bool:
    return device.type in CHANNELS_LAST_DEVICES


def breaks_channels_last_norms(device: torch.device) -> bool:
    return device.type in BROKEN_NORM_DEVICES


def convolves_channels_last(device: torch.device) -> bool:
    """On ROCm, convolutions run channels-first unless PYTORCH_MIOPEN_SUGGEST_NHWC is set."""
    if device.type == "cuda" and torch.version.hip:
        return os.environ.get("PYTORCH_MIOPEN_SUGGEST_NHWC") == "1"
    return takes_channels_last(device)


def reports_memory(device: torch.device) -> bool:
    """Whether `device` is an accelerator with allocator statistics. Does not initialise it."""
    present = torch.accelerator.current_accelerator(check_available=True)
    if present is None or present.type != device.type:
        return False
    try:
        torch.accelerator.memory_stats(device.index or 0)
    except RuntimeError:  # as on MPS in older releases of torch
        return False
    return True


def memory_of(device: torch.device) -> tuple[int, int]:
    """Return the bytes that are free for tensors, and the device's total bytes."""
    if reports_memory(device):
        with suppress(NotImplementedError):
            free, total = torch.accelerator.get_memory_info(device)
            held = torch.accelerator.memory_reserved(device)
            # The driver counts the blocks that torch's allocator has cached as used.
            return free + held - torch.accelerator.memory_allocated(device), total
    host = psutil.virtual_memory()
    total = min([host.total, *_cgroup_limits()])
    return min(host.available, total - psutil.Process().memory_info().rss), total


def _cgroup_limits(root: Path = Path("/")) -> Iterator[int]:
    """The memory limits on this process's cgroup and its parents, as set by Docker or Slurm."""
    groups = root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"  # version 1, or 2
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):  # the file is missing, or says "max"
                yield int((root / "sys/fs/cgroup" / controllers / folder / name).read_text())
