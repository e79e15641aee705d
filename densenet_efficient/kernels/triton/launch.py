"""Starts a kernel on its tensors' device and that device's current stream."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._setting import Setting
from ...errors import is_out_of_memory
from .tuning import VECTOR, Tiling

ASSUMED_MULTIPROCESSORS = 132  # for tensors that are not on a GPU: an H100's


class LaunchError(RuntimeError):
    """A kernel did not start."""


class Matrix(NamedTuple):
    """A buffer as a kernel takes it."""

    tensor: Tensor
    stride: int  # between positions


class Launch(NamedTuple):
    kernel: str
    grid: tuple[int, int]
    arguments: tuple[object, ...]
    constants: dict[str, object]
    updated: tuple[Tensor, ...]  # the arguments that it both reads and writes

    def bytes_moved(self) -> int:
        """The memory traffic, if each element is read or written exactly once."""
        return sum(x.nbytes for x in (*self.arguments, *self.updated) if isinstance(x, Tensor))


# While this holds a function, launches are given to it and not run.
dry_run: Setting[Callable[[Launch], None]] = Setting()


@functools.cache
def find_kernel(name: str) -> Any:
    from . import kernels  # which imports Triton

    return getattr(kernels, name)


def run(launch: Launch) -> None:
    if (instead := dry_run.value) is not None:
        instead(launch)
        return
    # Triton launches on the current device, wherever the tensors are.
    with torch.cuda.device_of(launch.arguments[0]):
        try:
            find_kernel(launch.kernel)[launch.grid](*launch.arguments, **launch.constants)
        except Exception as error:  # Triton's compiler and its C compiler raise every kind
            if is_out_of_memory(error):
                raise
            cause = f"{type(error).__name__}: {str(error).strip()}".splitlines()
            summary = cause[0] if len(cause) == 1 else f"{cause[0]} ... {cause[-1].strip()}"
            raise LaunchError(
                f"Triton could not build or start {launch.kernel} ({summary})"
            ) from error


@functools.cache
def multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return ASSUMED_MULTIPROCESSORS
    return torch.cuda.get_device_properties(device).multi_processor_count


def grid(x: Tensor, tiling: Tiling) -> tuple[int, int]:
    """Return the number of column tiles, and enough programs per tile to fill the GPU."""
    across, tiles = -(-x.shape[1] // tiling.columns), -(-x.numel() // (x.shape[1] * tiling.rows))
    return across, max(1, min(tiles, multiprocessors(x.device) * tiling.resident // across))


def matrix(x: Tensor) -> Matrix:
    """Describe a buffer whose channels are adjacent and whose positions are evenly spaced."""
    shape, strides = x.shape, x.stride()
    stride, rows, fits = shape[1], 1, shape[1] == 1 or strides[1] == 1
    for axis in (*range(len(shape) - 1, 1, -1), 0):
        if shape[axis] > 1:
            stride = strides[axis] if rows == 1 else stride
            fits, rows = fits and strides[axis] == stride * rows, rows * shape[axis]
    if not fits:
        raise ValueError(f"a buffer of size {tuple(shape)} has unsupported strides {strides}")
    return Matrix(x, stride)


def alignment(*arguments: object) -> int:
    """Return how many channels one load or store can move in every `Matrix` argument."""
    for x, stride in (argument for argument in arguments if isinstance(argument, Matrix)):
        if x.shape[1] % VECTOR or stride % VECTOR or x.data_ptr() % (VECTOR * x.element_size()):
            return 1
    return VECTOR
