"""The memory that many `concat_bn_relu` calls write their results to."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


class SharedStorage:
    """One buffer that grows to the largest result written to it, on whichever device that is.

    It holds one result at a time, so a thread needs its own. A copy or a pickle of it is empty.
    """

    def __init__(self) -> None:
        self._buffer: Tensor | None = None

    @property
    def nbytes(self) -> int:
        """The buffer's present size."""
        return 0 if self._buffer is None else self._buffer.nbytes

    def data_ptr(self) -> int:
        """The buffer's address, or 0 before the first write."""
        return 0 if self._buffer is None else self._buffer.data_ptr()

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), ()

    def _holds(self, x: Tensor) -> bool:
        return self._buffer is not None and x.untyped_storage().data_ptr() == self.data_ptr()

    def _take(
        self, size: Sequence[int], channels_last: bool, dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        """A view to write the next result to. All views share one version counter."""
        count, buffer = math.prod(size), self._buffer
        if buffer is not None:
            torch.autograd.graph.increment_version(buffer)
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
