"""Chooses and configures the device that a command runs on."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import psutil
import torch
from torch import Tensor

from .._device import convolves_channels_last, reports_memory
from ..errors import InputError


def pick_device(
    name: str | None, local_rank: int | None = None, for_workers: bool = False
) -> torch.device:
    """Returns the named device, or else the best available. `local_rank` is torchrun's.

    With `for_workers`, CUDA is not initialised: a GPU in exclusive mode allows only one process.
    """
    if name is None:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        # The processes of a run use NCCL or gloo, which support no accelerator but CUDA.
        usable = accelerator and (local_rank is None or accelerator.type == "cuda")
        name = accelerator.type if accelerator and usable else "cpu"
    try:
        device = torch.device(name)
        if local_rank is not None and device.type == "cuda":
            if device.index is not None:
                raise InputError(
                    f"--device {name}: under torchrun use cuda, for one GPU per process"
                )
            device = torch.device("cuda", local_rank)
        present = device.type == "cuda" and (device.index or 0) < torch.cuda.device_count()
        if for_workers and present:
            return device
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).strip().partition("\n")[0].partition(". ")[0]
        hint = "name an available device, such as cpu, cuda or cuda:1"
        raise InputError(f"--device {name} is not available ({reason}); {hint}") from None
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    return device


def memory_format(device: torch.device, dims: int = 4) -> torch.memory_format:
    """The memory format that the commands use for models and for batches of `dims` dimensions."""
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    usable = dims in formats and convolves_channels_last(device)
    return formats[dims] if usable else torch.contiguous_format


def upload(values: Tensor, device: torch.device) -> Tensor:
    """Copies a tensor to `device`. A copy to CUDA is asynchronous, through pinned memory."""
    if device.type == "cuda" and values.is_cpu:
        return values.pin_memory().to(device, non_blocking=True)
    return values.to(device)


@contextmanager
def tuned_convolutions(deterministic: bool) -> Iterator[None]:
    """Enables cuDNN's benchmark mode, or its deterministic mode if `deterministic`."""
    cudnn = torch.backends.cudnn
    before = cudnn.benchmark, cudnn.deterministic
    cudnn.benchmark, cudnn.deterministic = not deterministic, deterministic
    try:
        yield
    finally:
        cudnn.benchmark, cudnn.deterministic = before


def can_measure(device: torch.device) -> bool:
    return device.type == "cpu" or reports_memory(device)


def autocast(device: torch.device, precision: str) -> AbstractContextManager[object]:
    dtype = getattr(torch, precision)
    return nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype)


def peak_memory(device: torch.device) -> int:
    """Peak bytes: allocated on an accelerator since the last call, or else the process's RSS."""
    if reports_memory(device):
        peak = torch.accelerator.max_memory_allocated(device)
        torch.accelerator.reset_peak_memory_stats(device)
        return peak
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
