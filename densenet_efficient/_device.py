"""The device that a command runs on."""

import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

import psutil
import torch
from torch import Tensor

from .errors import InputError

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


def pick_device(
    name: str | None, local_rank: int | None = None, for_workers: bool = False
) -> torch.device:
    """The one named, or else the best present. `local_rank` numbers torchrun's processes.

    With `for_workers`, CUDA is not initialised: a GPU may admit only one process at a time.
    """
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
        present = device.type == "cuda" and (device.index or 0) < torch.cuda.device_count()
        if for_workers and present:
            return device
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
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    usable = dims in formats and convolves_channels_last(device)
    return formats[dims] if usable else torch.contiguous_format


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


def can_measure(device: torch.device) -> bool:
    return device.type == "cpu" or reports_memory(device)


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


def autocast(device: torch.device, precision: str) -> AbstractContextManager[object]:
    dtype = getattr(torch, precision)
    return nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype)


def peak_memory(device: torch.device) -> int:
    """Bytes: an accelerator's tensors' peak since the last call, or the process's resident peak."""
    if reports_memory(device):
        peak = torch.accelerator.max_memory_allocated(device)
        torch.accelerator.reset_peak_memory_stats(device)
        return peak
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
