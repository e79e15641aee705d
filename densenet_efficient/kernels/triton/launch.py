"""Starts a kernel on its tensors' device and that device's current stream."""

import functools
import importlib
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..._setting import Setting
from ...errors import is_out_of_memory
from .tuning import VECTOR, Tiling

# Each kernel's module. They import Triton, so they are loaded by the first launch.
KERNELS = {
    "measure": "norm",
    "norm_relu": "norm",
    "norm_relu_backward": "norm",
    "finish": "norm",
    "pointwise": "pointwise",
    "pointwise_backward": "pointwise",
    "pool": "pooling",
    "pool_backward": "pooling",
}
ASSUMED_MULTIPROCESSORS = 132  # for tensors that are not on a GPU: an H100's


class LaunchError(RuntimeError):
    """A kernel did not start."""


class Kernel(Protocol):
    def __getitem__(self, grid: tuple[int, int]) -> Callable[..., object]: ...


class Launch(NamedTuple):
    kernel: str
    grid: tuple[int, int]
    arguments: tuple[object, ...]
    constants: dict[str, object]
    updated: tuple[Tensor, ...]  # the arguments that it both reads and writes

    def bytes_moved(self) -> int:
        """If each element that it reads or writes crosses the memory bus once."""
        return sum(x.nbytes for x in (*self.arguments, *self.updated) if isinstance(x, Tensor))


# While this holds a function, launches are given to it and not run.
dry_run: Setting[Callable[[Launch], None]] = Setting()


@functools.cache
def find_kernel(name: str) -> Kernel:
    return getattr(importlib.import_module(f".{KERNELS[name]}", __package__), name)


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


def grid(device: torch.device, positions: int, width: int, tiling: Tiling) -> tuple[int, int]:
    """Tiles of columns, and how many programs share the rows of each: enough to fill the GPU."""
    across, tiles = -(-width // tiling.columns), -(-positions // tiling.rows)
    return across, max(1, min(tiles, multiprocessors(device) * tiling.resident // across))


def row_stride(x: Tensor) -> int | None:
    """The distance between positions, if `x` is a matrix of positions by adjacent channels."""
    shape, strides = x.shape, x.stride()
    if shape[1] > 1 and strides[1] != 1:
        return None
    stride, rows = shape[1], 1
    for axis in (*range(len(shape) - 1, 1, -1), 0):
        if shape[axis] > 1:
            if rows == 1:
                stride = strides[axis]
            elif strides[axis] != stride * rows:
                return None
            rows *= shape[axis]
    return stride


def matrix(x: Tensor) -> tuple[Tensor, int]:
    """A buffer as a kernel takes it."""
    stride = row_stride(x)
    if stride is None:
        raise ValueError(f"a buffer of size {tuple(x.shape)} has foreign strides {x.stride()}")
    return x, stride


def alignment(*matrices: tuple[Tensor, int]) -> int:
    """How many channels may be moved at a time."""
    for x, stride in matrices:
        if x.shape[1] % VECTOR or stride % VECTOR or x.data_ptr() % (VECTOR * x.element_size()):
            return 1
    return VECTOR
