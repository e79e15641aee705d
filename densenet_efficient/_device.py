"""The device that a command runs on."""

import sys
from contextlib import AbstractContextManager, nullcontext

import psutil
import torch

from .errors import InputError


def pick_device(name: str | None, local_rank: int | None = None) -> torch.device:
    """The one named, or else the best present. `local_rank` numbers torchrun's processes."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        if local_rank is not None and device.type == "cuda":
            if device.index is not None:
                raise InputError(f"--device {name}: under torchrun use cuda, for one GPU a process")
            device = torch.device("cuda", local_rank)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).strip().partition("\n")[0].partition(". ")[0]
        hint = "name one that is, such as cpu, cuda or cuda:1"
        raise InputError(f"--device {name} is not available ({reason}); {hint}") from None
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    return device


def autocast(device: torch.device, precision: str) -> AbstractContextManager[object]:
    dtype = getattr(torch, precision)
    return nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype)


def peak_memory(device: torch.device) -> int:
    """Bytes. On CUDA, tensors' peak since the last call; otherwise the process's resident peak."""
    if device.type == "cuda":
        peak = torch.cuda.max_memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        return peak
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
