"""What a block is read into: first its modules, then the numbers and tensors that they hold."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..functional.peers import ProcessGroup
from ..kernels.activations import Activation
from ..kernels.interface import Window


class Dropout(NamedTuple):
    """The dropout that a layer calls as a function. It is immutable, so it can be run again."""

    p: float
    training: bool

    def __call__(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.p, self.training)


class Unit(NamedTuple):
    """Modules that run in a row. A dense layer is one unit, or two if it has a bottleneck."""

    norm: nn.Module
    act: nn.Module | None  # None if the norm holds its own
    conv: nn.Module
    dropout: Dropout | nn.Module | None

    def head(self) -> list[nn.Module]:
        return [m for m in (self.norm, self.act, self.conv) if m is not None]


class BatchNorm(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None
    running_mean: Tensor | None
    running_var: Tensor | None
    eps: float
    training: bool = False
    tracks: bool = False  # whether this call moves the running statistics
    momentum: float | None = None  # None averages over `counter` batches
    counter: Tensor | None = None
    group: ProcessGroup | None = None  # with which it shares its statistics

    @property
    def uses_batch(self) -> bool:
        return self.training or self.running_mean is None


class Conv(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    stride: tuple[int, ...]
    padding: tuple[int, ...] | str
    dilation: tuple[int, ...]
    groups: int


class Order(NamedTuple):
    """A concatenation of the block's input (piece 0) and its layers' outputs, not in that order."""

    widths: tuple[int, ...]  # of every piece so far
    pieces: tuple[int, ...]

    def is_permutation(self) -> bool:
        return sorted(self.pieces) == list(range(len(self.widths)))

    def arrange(self, features: Tensor) -> Tensor:
        pieces = features.split(list(self.widths), 1)
        return torch.cat([pieces[piece] for piece in self.pieces], 1)


class Step(NamedTuple):
    """A unit as the fused route runs it. One that pools has no convolution."""

    norm: BatchNorm
    activation: Activation
    conv: Conv | None = None
    dropout: Callable[[Tensor], Tensor] | None = None  # None unless it is active
    drop_rate: float = 0.0
    order: Order | None = None  # in which it reads the features


class Layers(NamedTuple):
    steps: list[Step]
    bottleneck: bool
    channels: int  # after the last layer
    order: Order | None = None  # of the output


class Pooling(NamedTuple):
    step: Step
    window: Window
    conv: nn.Module | None  # a transition's, which runs after the pool that it commutes with
    modules: int  # how many neighbours it stands for
