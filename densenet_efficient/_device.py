"""The device that a command runs on."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

import psutil
import torch
from torch import Tensor

from .errors import InputError


def pick_device(name: str | None, local_rank: int | None = None) -> torch.device:
    """The one named, or else the best present. `local_rank` numbers torchrun's processes."""
    if name is None:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        # The processes of a run talk over NCCL or gloo, which know no other accelerator.
        usable = accelerator and (local_rank is None or accelerator.type == "cuda")
        name = accelerator.type if accelerator and usable else "cpu"
    try:
        device = torch.device(name)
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


def memory_format(device: torch.device, dims: int = 4) -> torch.memory_format:
    """The layout that the commands give to models and batches of `dims` axes."""
    # Before torch 2.14, batch norm's backward on MPS crashes or is wrong for channels-last.
    formats = {} if device.type == "mps" else {4: torch.channels_last, 5: torch.channels_last_3d}
    return formats.get(dims, torch.contiguous_format)


def upload(values: Tensor, device: torch.device) -> Tensor:
    """To CUDA the host does not wait for the copy, which takes pinned memory."""
    if device.type == "cuda" and values.is_cpu:
        return values.pin_memory().to(device, non_blocking=True)
    return values.to(device)


@contextmanager
def tuned_convolutions(deterministic: bool) -> Iterator[None]:
    """cuDNN times its algorithms and takes the fastest, unless runs must repeat exactly."""
    cudnn = torch.backends.cudnn
    before = cudnn.benchmark, cudnn.deterministic
    cudnn.benchmark, cudnn.deterministic = not deterministic, deterministic
    try:
        yield
    finally:
        cudnn.benchmark, cudnn.deterministic = before


def memory_of(device: torch.device) -> tuple[int, int]:
    """The bytes that are free, and all that there are."""
    if device.type in ("cuda", "xpu"):
        return torch.get_device_module(device).mem_get_info(device)
    host = psutil.virtual_memory()
    free, total = host.available, host.total
    for file in ("memory.max", "memory/memory.limit_in_bytes"):  # a container's limit
        with suppress(OSError, ValueError):
            total = min(total, int(Path("/sys/fs/cgroup", file).read_text()))
    return min(free, total - psutil.Process().memory_info().rss), total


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
