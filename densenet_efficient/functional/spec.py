"""What the fused operator is given: the settings of a block, and the tensors that it reads."""

import functools
import json
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from .._torch import constant_when_compiled
from ..kernels.activations import Activation
from ..kernels.interface import Stem, Window
from .peers import Peers


class StepSpec(NamedTuple):
    """The settings of a step: a norm, an activation, then a convolution and dropout, or a pool."""

    eps: float
    batch: bool  # normalise with the batch statistics rather than the running statistics
    keep_scale: float  # the factor by which dropout scales the values that it keeps
    weight_size: tuple[int, ...]  # the shape of the convolution's weight; empty if the step pools
    dilation: tuple[int, ...]
    activation: Activation


class StepTensors(NamedTuple):
    """The tensors that a step reads, or their gradients."""

    norm_weight: Tensor | None = None
    norm_bias: Tensor | None = None
    mean: Tensor | None = None  # the running statistics, if the norm uses them
    var: Tensor | None = None
    conv_weight: Tensor | None = None
    conv_bias: Tensor | None = None
    keep: Tensor | None = None  # dropout's boolean mask


Tensors = Sequence[Tensor | None]  # the `StepTensors` of all steps, flattened into one list


class BlockSpec(NamedTuple):
    """The settings of a block: dense layers of one or two steps, then a pool if `window` is set.

    A spec with no layers describes only the norm, activation and pool of a transition or a stem.
    """

    steps: tuple[StepSpec, ...]
    bottleneck: bool
    window: Window | None
    recompute_bottleneck: bool
    backend: str
    channels_last: bool  # the input's memory format, which the output and the gradient follow
    accelerator: bool = False  # use `AcceleratorPass` instead of the backend's primitives
    # If Triton fails, continue with `AcceleratorPass` on the same buffers. False if it was forced.
    falls_back: bool = False
    peers: Peers | None = None  # the processes that share every norm's statistics
    # a convolution before the pooling step, with that step's `conv_weight`
    stem: Stem | None = None
    copies_weights: bool = False  # copy the weights that backward recomputes with; see `saving.py`
    kept: int = 0  # how many final layers keep their bottleneck despite `recompute_bottleneck`

    @property
    def recomputed(self) -> int:
        """The number of leading layers whose bottleneck is recomputed in backward."""
        lean = self.bottleneck and self.recompute_bottleneck
        return len(self.steps) // 2 - self.kept if lean else 0


class Place(NamedTuple):
    """The channel ranges of a step's input and output in the block's vectors of statistics.

    The block's features come first, and then each layer's bottleneck.
    """

    reads: tuple[int, int]
    writes: tuple[int, int]


def group_tensors(flat: Tensors) -> list[StepTensors]:
    count = len(StepTensors._fields)
    return [StepTensors(*flat[start : start + count]) for start in range(0, len(flat), count)]


def to_text(spec: BlockSpec) -> str:
    """Serialise the spec as JSON, because a custom operator cannot take a NamedTuple."""
    return _json(_constants(spec))


def _constants(value: object) -> object:
    """Convert to plain tuples, and specialise torch.compile's symbolic numbers to their values."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar  # slow to import

    if isinstance(value, tuple):
        return tuple(_constants(item) for item in value)
    return value if value is None or isinstance(value, str) else guard_scalar(value)  # type: ignore[arg-type]


@constant_when_compiled
def _json(values: object) -> str:
    return json.dumps(values)


@functools.lru_cache(maxsize=256)
def from_text(text: str) -> BlockSpec:
    spec = BlockSpec(*_tuples(json.loads(text)))
    steps = tuple(StepSpec._make((*rest, Activation(*last))) for *rest, last in spec.steps)
    window, stem = spec.window and Window(*spec.window), spec.stem and Stem(*spec.stem)
    return spec._replace(steps=steps, window=window, stem=stem)


def _tuples(values: Sequence[object]) -> tuple:
    return tuple(_tuples(v) if isinstance(v, list) else v for v in values)


def lay_out(spec: BlockSpec, inputs: int) -> tuple[list[Place], int, int]:
    """Return each step's `Place`, and the channel count without and with the bottlenecks."""
    widths = [step.weight_size[0] for step in spec.steps if step.weight_size]
    features = inputs + sum(widths[1::2] if spec.bottleneck else widths)
    places, filled, total = [], inputs, features
    for index, width in enumerate(widths):
        reads = (0, filled)
        if spec.bottleneck and index % 2 == 0:
            places.append(Place(reads, (total, total + width)))
            total += width
        else:
            reads = places[-1].writes if spec.bottleneck else reads
            places.append(Place(reads, (filled, filled + width)))
            filled += width
    if spec.window is not None:
        places.append(Place((0, features), (0, 0)))
    return places, features, total
