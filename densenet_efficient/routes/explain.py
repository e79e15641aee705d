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
    """Report which route and backend each dense block of `model` takes, and why.

    This runs one forward pass without gradients, so hooks fire. The model's buffers and the random
    state are restored afterwards.

    Args:
        model: the module to run.
        x: the model's first positional argument. Omit it if all arguments are passed by keyword.
        *args: further positional arguments for the model.
        **kwargs: keyword arguments for the model.

    Returns:
        A tuple that prints as a table, with one record for each call of a dense block. A record
        has the strings `name`, `route`, `backend` and `reason`. If `convert` measured the block,
        `reason` ends with the block's memory before and after conversion.

    Example:
        >>> import torch
        >>> from densenet_efficient import DenseNet, explain
        >>> model = DenseNet(growth_rate=4, block_config=(2, 2), efficient=True)
        >>> [block.route for block in explain(model, torch.randn(2, 3, 8, 8))]
        ['fused', 'fused']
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
