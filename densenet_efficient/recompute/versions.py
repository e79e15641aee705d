"""Detects writes to the tensors that backward will read, by version counters and checksums."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from .. import _torch
from ..guards.context import is_capturing

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_PARTS = 16
Checksum = list[int] | Tensor  # a tensor on an accelerator, to avoid a host sync


class Version:
    """Records a tensor's version. It keeps the version counter alive, but not the storage."""

    def __init__(self, x: Tensor, first: int | None = None) -> None:
        self._size, self._first = tuple(x.shape), _torch.version(x) if first is None else first
        self._counter = x.detach()
        self._counter.data = torch.empty(0, dtype=x.dtype, device=x.device)

    def holds(self) -> bool:
        return _torch.version(self._counter) == self._first

    def check(self) -> None:
        if not self.holds():
            raise changed_in_place(self._size, self._first, _torch.version(self._counter))


def changed_in_place(size: tuple[int, ...], first: int, now: int) -> RuntimeError:
    """An error whose message begins like torch's own for an in-place modification."""
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: a tensor of size {size} is at version {now}; expected version {first}. "
        "Write to a clone of it instead"
    )


def unchecked_versions(tensors: Iterable[Tensor]) -> list[Version]:
    """The versions to check in backward: none, unless hooks stop torch from checking them."""
    if torch.compiler.is_compiling() or _torch.saved_tensor_hooks() is None:
        return []
    return [Version(x) for x in tensors if not x.is_inference()]


def checksum(x: Tensor) -> Checksum:
    """Sum a few parts of `x`, each in a fixed order, and return the bits of the sums."""
    if x.is_meta or not x.numel():
        return []
    with _torch.without_dispatch_modes():
        x = torch.view_as_real(x.detach()) if x.is_complex() else x.detach()
        x, count, word = x if is_dense(x) else x.clone(), x.numel(), _WORDS[x.element_size()]
        # Sum as integers if rounding could hide a change, or a GPU could vary the summation order.
        x = x if x.is_cpu and x.element_size() >= 4 else x.view(word)
        # The parts overlap a little. Each has an odd length, or flipped sign bits would cancel.
        step = count // _PARTS
        step -= step > 0 and (count - step) % 2 == 0
        parts = x.as_strided((_PARTS, count - (_PARTS - 1) * step), (step, 1))
        sums = parts.sum(1, dtype=x.dtype).view(word)
        return sums.tolist() if x.is_cpu else sums


def check_checksums(
    first: Checksum, now: Checksum, size: Sequence[int], wait: bool = False
) -> None:
    """Raise if the checksums differ, which shows a write that changed no version counter.

    Args:
        wait: whether to synchronise with an accelerator. If False, a device-side assert is used.
    """
    same = first == now
    if same is True:
        return
    message = (
        "one of the variables needed for gradient computation has been modified through .data, "
        "NumPy or a pointer, or by a fused optimizer: an untracked inplace write to a tensor of "
        f"size {tuple(size)}. Wait until backward is done"
    )
    if isinstance(same, Tensor) and (not wait or is_capturing(same.device)):
        _torch.assert_on_device(same.all(), message[:254])  # the most that CUDA takes
    elif not (isinstance(same, Tensor) and same.all()):
        raise RuntimeError(message)


def is_dense(x: Tensor) -> bool:
    """Whether `x` is contiguous in the default or the channels-last memory format."""
    return x.is_contiguous() or (x.dim() > 2 and x.movedim(1, -1).is_contiguous())
