"""Notices in-place writes to saved tensors, which torch does not under saved-tensor hooks."""

from collections.abc import Iterable

import torch
from torch import Tensor

from .. import _torch


class Version:
    """A tensor's version as it is now. It keeps the counter alive, but none of the memory."""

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
    """An error that begins with the words of torch's own."""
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
