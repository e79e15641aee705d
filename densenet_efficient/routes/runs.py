"""Runs: consecutive dense layers in a Sequential that have no block module around them."""

from collections import OrderedDict
from dataclasses import dataclass

from torch import Tensor, nn

from .. import _torch
from ..guards.context import needs_plain
from . import fallback
from .choose import call_block
from .unknown import Options, UnknownBlock


class _Run(UnknownBlock, nn.Sequential):
    """A temporary block that wraps a run for one call. Global hooks do not see it."""

    _dense_base = nn.Sequential

    def forward(self, input: Tensor) -> Tensor:
        return call_block(self, input)

    def __call__(self, input: Tensor) -> Tensor:
        return self.forward(input)

    def _identity(self) -> nn.Module:
        return self[0]

    def _in_turn(self) -> list[nn.Module]:
        return list(self)

    _dense_forward = forward


@dataclass
class Runs:
    """The runs of a Sequential, stored as its `_dense_runs`. Pickled models name this class."""

    spans: list[tuple[str, ...]]  # the names of each run's children
    recompute_bottleneck: bool = False
    label: fallback.Label = _Run._dense_label

    def grouped(self, sequence: nn.Sequential, x: Tensor) -> list[nn.Module]:
        """Return the children of `sequence`, with each run replaced by a block."""
        children = dict(_torch.children(sequence))
        plain = needs_plain(x)
        if plain is not None and plain.cure is None:  # a tracer must see the real modules
            return list(children.values())
        for span in self.spans:
            # a sliced Sequential has only some
            inside = [name for name in children if name in span]
            names = list(children)
            if len(inside) > 1 and names[names.index(inside[0]) :][: len(inside)] == inside:
                run = _Run(OrderedDict((name, children[name]) for name in inside))
                run._dense_options = Options(None, self.recompute_bottleneck)
                run._dense_label = f"{self.label[0]}.{inside[0]} to {inside[-1]}", self.label[1]
                children = {k: m for k, m in children.items() if k not in inside[1:]}
                children[inside[0]] = run
        return list(children.values())
