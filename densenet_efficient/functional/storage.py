"""The memory that many `concat_bn_relu` calls write their results to."""

import math
from collections.abc import Sequence
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage

from .. import _torch


class SharedStorage:
    """A buffer that successive `concat_bn_relu` calls write their results to.

    The constructor takes no arguments. The buffer grows to fit the largest result, and follows the
    dtype and device of the latest one. A result that is still in use at the next call is not
    overwritten: the storage allocates a new buffer instead. Each thread needs its own storage.
    Copying or pickling a storage gives an empty one.

    Example:
        >>> import torch
        >>> from densenet_efficient import SharedStorage, concat_bn_relu
        >>> storage, x = SharedStorage(), torch.randn(2, 4, 8, 8)
        >>> out = concat_bn_relu([x, x], None, None, training=True, storage=storage)
        >>> out.data_ptr() == storage.data_ptr()
        True
        >>> storage.nbytes
        4096
    """

    def __init__(self) -> None:
        self._buffer: Tensor | None = None
        self._abandoned: WeakSet[UntypedStorage] = WeakSet()  # old buffers that results still use

    @property
    def nbytes(self) -> int:
        """The buffer's current size in bytes, or 0 before the first write."""
        return 0 if self._buffer is None else self._buffer.nbytes

    def data_ptr(self) -> int:
        """Return the buffer's address, or 0 before the first write."""
        return 0 if self._buffer is None else self._buffer.data_ptr()

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), ()

    def _results_in_use(self) -> int:
        return len(self._abandoned)

    def _take(
        self, size: Sequence[int], channels_last: bool, dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        """A view to write the next result to."""
        count, buffer = math.prod(size), self._buffer
        if buffer is not None and _torch.tensors_on(buffer.untyped_storage()) > 1:
            self._abandoned.add(buffer.untyped_storage())
            buffer = None
        if (
            buffer is None
            or buffer.numel() < count
            or (buffer.dtype, buffer.device) != (dtype, device)
        ):
            self._buffer = buffer = None  # free the old buffer before allocating the new one
            # An inference tensor has no version counter, and could not be used in training later.
            with torch.inference_mode(False):
                self._buffer = buffer = torch.empty(count, dtype=dtype, device=device)
        if channels_last:
            return buffer[:count].view(size[0], *size[2:], size[1]).movedim(-1, 1)
        return buffer[:count].view(size)
