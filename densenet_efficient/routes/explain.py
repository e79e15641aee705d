"""Reports how a model's blocks would run."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from . import choose


class BlockChoice(NamedTuple):
    name: str
    route: str
    backend: str
    reason: str


class Explanation(tuple[BlockChoice, ...]):
    """One record for each call of a block. It prints as a table."""

    def __repr__(self) -> str:
        if not self:
            return "no efficient dense block ran"
        rows = [("block", "route", "backend", "reason"), *self]
        widths = [max(len(row[column]) for row in rows) for column in range(4)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def explain(model: nn.Module, x: Tensor, *args: object, **kwargs: object) -> Explanation:
    """Which route and backend each dense block of `model` takes on `x`, and why.

    It runs one forward pass, with any further arguments, so hooks fire. Buffers and random state
    are put back afterwards.
    """
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    devices = [] if x.is_cpu or x.is_meta else [x.device]
    log: list[tuple[nn.Module, str, str, str]] = []
    try:
        with (
            torch.no_grad(),
            torch.random.fork_rng(devices, device_type=x.device.type if devices else "cpu"),
            choose.choices.set(log),
        ):
            model(x, *args, **kwargs)
    finally:
        for buffer, before in buffers:
            buffer.data.copy_(before)
    names = {module: name or type(module).__name__ for name, module in model.named_modules()}
    return Explanation(BlockChoice(names.get(block, "?"), *rest) for block, *rest in log)
