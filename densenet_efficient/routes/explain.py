"""Reports how a model's blocks would run."""

from typing import NamedTuple

import torch
from torch import nn

from .._text import table
from ..recompute.snapshot import Snapshot
from .plan import Routed, choices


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
        return table(("block", "route", "backend", "reason"), self, "<<<<")


def explain(model: nn.Module, x: object = ..., *args: object, **kwargs: object) -> Explanation:
    """Which route and backend each dense block of `model` takes on these arguments, and why.

    The reason of a block that `convert` measured ends with its memory before and after.
    It runs one forward pass, so hooks fire. Buffers and random state are put back afterwards.
    """
    args = args if x is ... else (x, *args)
    log: list[tuple[Routed, str, str, str]] = []
    with Snapshot([model]), torch.no_grad(), choices.set(log):
        model(*args, **kwargs)
    names = {module: name or type(module).__name__ for name, module in model.named_modules()}
    return Explanation(
        BlockChoice(
            names.get(block, block._dense_label[0]), route, backend, why + _saving(block, route)
        )
        for block, route, backend, why in log
    )


def _saving(block: Routed, route: str) -> str:
    measured, before, after = vars(block._identity()).get("_dense_memory", (None, 0, 0))
    if measured != route:
        return ""
    unit, name = (2**20, "MiB") if before >= 2**20 else (2**10, "KiB")
    return f"; on example_inputs it kept {before / unit:.1f} {name}, now {after / unit:.1f} {name}"
