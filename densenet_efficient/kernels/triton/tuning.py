"""Tile sizes. They are fixed, because autotuning would synchronise the CPU with the GPU.

They were chosen by the compiler's report of registers and shared memory, and never timed.
"""

from typing import NamedTuple

import torch

VECTOR = 4  # channels per load or store, if all widths and strides are multiples of it
MOST_OUTPUTS = 128  # the most output channels of a 1x1 convolution with a fused backward


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int  # the channels that one matrix product sums over
    warps: int
    stages: int  # of the pipeline that loads ahead of the products
    resident: int  # programs for each multiprocessor


ELEMENTWISE = Tiling(rows=32, columns=32, depth=0, warps=4, stages=3, resident=8)


def pointwise(outputs: int, dtype: torch.dtype, aligned: bool) -> Tiling:
    if dtype == torch.float32 or not aligned:
        return Tiling(rows=64, columns=64, depth=16, warps=8, stages=3, resident=2)
    rows, columns = (128, 64) if outputs <= 64 else (64, 128)
    return Tiling(rows, columns, depth=32, warps=8, stages=3, resident=2)


def pointwise_backward(outputs: int, dtype: torch.dtype, aligned: bool) -> Tiling:
    few = outputs <= 64
    depth = 64 if few else MOST_OUTPUTS
    if dtype == torch.float32 or not aligned:
        return Tiling(32 if few else 16, columns=32, depth=depth, warps=8, stages=2, resident=2)
    return Tiling(rows=32, columns=64, depth=depth, warps=4 if few else 8, stages=3, resident=2)
