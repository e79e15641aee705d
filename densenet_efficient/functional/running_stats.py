"""Updates running statistics as torch's batch norm does."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _torch


def unbiased(var: Tensor, count: int) -> Tensor:
    return var * (count / (count - 1))


def move_towards(
    running: Sequence[Tensor], batch: Sequence[Tensor], momentum: float | Tensor
) -> None:
    """Update each running statistic in place to `(1 - momentum) * running + momentum * batch`."""
    if not torch.compiler.is_compiling():
        # Like torch, leave the version counter unchanged. Incrementing it would fail the backward
        # of any ordinary batch norm call that had saved the same buffer.
        running = [vector.data for vector in running]
    if isinstance(momentum, Tensor) or any(a.dtype != b.dtype for a, b in zip(running, batch)):
        for old, new in zip(running, batch):
            old.copy_(old + (new - old) * momentum)
    else:
        _torch.lerp_all(list(running), list(batch), momentum)
