"""How much memory a training step may use.

An accelerator's caching allocator reserves more memory than its tensors occupy. The factors below
cover what a simulation of torch's CUDA allocator reserves for BC-100, BC-250 and DenseNet-121. The
simulation is in tests/memory/test_fragmentation.py.
"""

import torch

from .._device import memory_of

_FRAGMENTATION = 1.3  # reserved bytes per byte of peak tensor memory
_CHECKPOINTED_FRAGMENTATION = 1.6  # torchvision's layers each free a slightly larger temporary
_PARTLY_USED_BYTES = 2**26  # unused space in segments, which take 20 MiB even for a 1 MiB tensor


def default_budget(device: torch.device) -> int:
    """Return most of the free memory, leaving some for libraries, malloc and the data."""
    return int(memory_of(device)[0] * (0.8 if device.type == "cpu" else 0.95))


def for_tensors(room: float, device: torch.device, checkpointed: bool = False) -> float:
    """Return the peak tensor memory at which the allocator reserves at most `room` bytes."""
    if device.type == "cpu":
        return room
    partly_used = min(_PARTLY_USED_BYTES * (4 if checkpointed else 1), room / 2)
    return (room - partly_used) / (_CHECKPOINTED_FRAGMENTATION if checkpointed else _FRAGMENTATION)
