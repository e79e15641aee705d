"""The memory that many `concat_bn_relu` calls write their results to."""

import math
from collections.abc import Sequence
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage

from .. import _torch


class SharedStorage:
    """One buffer that grows to the largest result written to it, on whichever device that is.

    A result that is still in use at the next call keeps its memory, and the storage takes a new
    buffer. Each thread needs its own storage. A copy or a pickle of one is empty.
    """

    def __init__(self) -> None:
        self._buffer: Tensor | None = None
        self._given_up: WeakSet[UntypedStorage] = WeakSet()  # to results that are still in use

    @property
    def nbytes(self) -> int:
        """The buffer's present size."""
        return 0 if self._buffer is None else self._buffer.nbytes

    def data_ptr(self) -> int:
        """The buffer's address, or 0 before the first write."""
        return 0 if self._buffer is None else self._buffer.data_ptr()

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), ()

    def _results_in_use(self) -> int:
        return len(self._given_up)

    def _take(
        self, size: Sequence[int], channels_last: bool, dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        """A view to write the next result to."""
        count, buffer = math.prod(size), self._buffer
        if buffer is not None and _torch.tensors_on(buffer.untyped_storage()) > 1:
            self._given_up.add(buffer.untyped_storage())
            buffer = None
        if (
            buffer is None
            or buffer.numel() < count
            or (buffer.dtype, buffer.device) != (dtype, device)
        ):
            self._buffer = buffer = None  # let go of the old before asking for the new
            # An inference tensor has no version counter, and could not be used in training later.
            with torch.inference_mode(False):
                self._buffer = buffer = torch.empty(count, dtype=dtype, device=device)
        if channels_last:
            return buffer[:count].view(size[0], *size[2:], size[1]).movedim(-1, 1)
        return buffer[:count].view(size)
