"""The description of a fused block: what is fixed for a call, and the tensors it reads."""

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
    """A norm and activation, with the convolution and dropout that follow unless a pool does."""

    eps: float
    batch: bool  # normalise by the batch's statistics rather than the running ones
    keep_scale: float  # what dropout multiplies the values that it keeps by
    weight_size: tuple[int, ...]  # the convolution's; empty for a step that pools
    dilation: tuple[int, ...]
    activation: Activation


class StepTensors(NamedTuple):
    """What a step reads, or the gradients of that."""

    norm_weight: Tensor | None = None
    norm_bias: Tensor | None = None
    mean: Tensor | None = None  # running statistics, for a norm that does not use the batch's
    var: Tensor | None = None
    conv_weight: Tensor | None = None
    conv_bias: Tensor | None = None
    keep: Tensor | None = None  # dropout's boolean mask


Tensors = Sequence[Tensor | None]  # each step's `StepTensors`, end to end


class BlockSpec(NamedTuple):
    """Dense layers of one or two steps each, then, if there is a window, a step that pools.

    With no layers it is a transition's or the stem's norm, activation and pool alone.
    """

    steps: tuple[StepSpec, ...]
    bottleneck: bool
    window: Window | None
    recompute_bottleneck: bool
    backend: str
    channels_last: bool  # the input's memory format, which the output and the gradient follow
    accelerator: bool = False  # whether `accelerator.py` runs it, not the primitives
    # Triton was not forced. Should it fail, `accelerator.py` goes on from the same buffers.
    falls_back: bool = False
    peers: Peers | None = None  # the processes that share every norm's statistics
    stem: Stem | None = None  # comes before a step that pools, and has that step's `conv_weight`
    copies_weights: bool = False  # those with which backward convolves again; see `saving.py`
    kept: int = 0  # the last layers that keep their bottleneck despite `recompute_bottleneck`

    @property
    def recomputed(self) -> int:
        """The number of layers, from the first, whose bottleneck backward computes again."""
        lean = self.bottleneck and self.recompute_bottleneck
        return len(self.steps) // 2 - self.kept if lean else 0


class Place(NamedTuple):
    """Where a step's input and output lie among the channels that have statistics.

    The block's features come first, and then each layer's bottleneck.
    """

    reads: tuple[int, int]
    writes: tuple[int, int]


def group_tensors(flat: Tensors) -> list[StepTensors]:
    count = len(StepTensors._fields)
    return [StepTensors(*flat[start : start + count]) for start in range(0, len(flat), count)]


def to_text(spec: BlockSpec) -> str:
    """An operator takes no records, so the spec travels as JSON."""
    return _json(_constants(spec))


def _constants(value: object) -> object:
    """Plain tuples, with the numbers that the compiler keeps symbolic fixed at their values."""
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
    """Each step's place, the number of features, and that number with the bottlenecks."""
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
