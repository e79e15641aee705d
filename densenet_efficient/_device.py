"""Which memory formats a device supports, and how much memory it has."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

# The devices whose batch norm and convolution kernels are trusted with channels-last tensors.
# Before torch 2.14, MPS's batch norm backward crashes or is wrong on them
# (pytorch/pytorch#175189, #188371).
BROKEN_NORM_DEVICES = ("mps",) if torch.__version__ < "2.14" else ()
CHANNELS_LAST_DEVICES = ("cpu", "cuda", "xpu", *([] if BROKEN_NORM_DEVICES else ["mps"]))


def takes_channels_last(device: torch.device) -> bool:
    return device.type in CHANNELS_LAST_DEVICES


def breaks_channels_last_norms(device: torch.device) -> bool:
    return device.type in BROKEN_NORM_DEVICES


def convolves_channels_last(device: torch.device) -> bool:
    """On ROCm torch converts a convolution's operands to channels-first, unless this is set."""
    if device.type == "cuda" and torch.version.hip:
        return os.environ.get("PYTORCH_MIOPEN_SUGGEST_NHWC") == "1"
    return takes_channels_last(device)


def reports_memory(device: torch.device) -> bool:
    """Whether this is an accelerator whose allocator keeps statistics. It is not started."""
    present = torch.accelerator.current_accelerator(check_available=True)
    if present is None or present.type != device.type:
        return False
    try:
        torch.accelerator.memory_stats(device.index or 0)
    except RuntimeError:  # as on MPS in older releases of torch
        return False
    return True


def memory_of(device: torch.device) -> tuple[int, int]:
    """The bytes that are free for tensors, and all that there are."""
    if reports_memory(device):
        with suppress(NotImplementedError):
            free, total = torch.accelerator.get_memory_info(device)
            held = torch.accelerator.memory_reserved(device)
            # To the driver, the blocks that torch's allocator keeps for reuse are in use.
            return free + held - torch.accelerator.memory_allocated(device), total
    host = psutil.virtual_memory()
    total = min([host.total, *_cgroup_limits()])
    return min(host.available, total - psutil.Process().memory_info().rss), total


def _cgroup_limits(root: Path = Path("/")) -> Iterator[int]:
    """Those of this process's group and all above it, as containers, Slurm and systemd set."""
    groups = root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"  # version 1, or 2
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):  # not there, or "max"
                yield int((root / "sys/fs/cgroup" / controllers / folder / name).read_text())
