"""Records of a block: `Unit` holds its modules, and `Step` holds their tensors and settings."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..functional.peers import ProcessGroup
from ..kernels.activations import Activation
from ..kernels.interface import Window


class Dropout(NamedTuple):
    """A layer's call of `F.dropout`. It is immutable, so a recomputation gets the same settings."""

    p: float
    training: bool

    def __call__(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.p, self.training)


class Unit(NamedTuple):
    """Modules that run in a row. A dense layer is one unit, or two if it has a bottleneck."""

    norm: nn.Module
    act: nn.Module | None  # None if the norm module includes the activation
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
    tracks: bool = False  # whether this call updates the running statistics
    momentum: float | None = None  # None means a cumulative average over `counter` batches
    counter: Tensor | None = None
    group: ProcessGroup | None = None  # the process group of a SyncBatchNorm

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
    """The order of a concatenation of the block's input (piece 0) and its layers' outputs."""

    widths: tuple[int, ...]  # the channel count of every piece so far
    pieces: tuple[int, ...]

    def is_permutation(self) -> bool:
        return sorted(self.pieces) == list(range(len(self.widths)))

    def arrange(self, features: Tensor) -> Tensor:
        pieces = features.split(list(self.widths), 1)
        return torch.cat([pieces[piece] for piece in self.pieces], 1)


class Step(NamedTuple):
    """The tensors and settings of a unit. A step that pools has no convolution."""

    norm: BatchNorm
    activation: Activation
    conv: Conv | None = None
    dropout: Callable[[Tensor], Tensor] | Dropout | None = None  # None unless it is active
    drop_rate: float = 0.0
    # the order of its input features, if they are not in the usual order
    order: Order | None = None


class Layers(NamedTuple):
    steps: list[Step]
    bottleneck: bool
    channels: int  # after the last layer
    # the order of the output features, if they are not in the usual order
    order: Order | None = None


class Pooling(NamedTuple):
    step: Step
    window: Window
    conv: nn.Module | None  # a transition's 1x1 convolution, which commutes with the pool
    modules: int  # how many consecutive modules it replaces
