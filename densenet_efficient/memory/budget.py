"""How much memory a training step may count on.

An accelerator's caching allocator reserves more than its tensors hold. The figures below cover
what a model of torch's CUDA allocator needs for BC-100, BC-250 and DenseNet-121; the model is in
tests/memory/test_fragmentation.py.
"""

import torch

from .._device import memory_of

_FRAGMENTATION = 1.3  # reserved bytes for each byte of the tensors' peak
_CHECKPOINTED_FRAGMENTATION = 1.6  # torchvision's layers each free a slightly larger temporary
_PARTLY_USED_BYTES = 2**26  # in segments, which are 20 MiB even for a tensor of 1 MiB


def default_budget(device: torch.device) -> int:
    """Most of the free memory. The rest is for libraries and, on a CPU, for malloc and the data."""
    return int(memory_of(device)[0] * (0.8 if device.type == "cpu" else 0.95))


def for_tensors(room: float, device: torch.device, checkpointed: bool = False) -> float:
    """The highest peak of a step's tensors at which the device's allocator stays within `room`."""
    if device.type == "cpu":
        return room
    partly_used = min(_PARTLY_USED_BYTES * (4 if checkpointed else 1), room / 2)
    return (room - partly_used) / (_CHECKPOINTED_FRAGMENTATION if checkpointed else _FRAGMENTATION)
