"""The description of a fused block: what is fixed for a call, and the tensors it reads."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ..kernels.interface import Window


class StepSpec(NamedTuple):
    """A norm and ReLU, with the convolution and dropout that follow unless a pool does."""

    eps: float
    batch: bool  # normalise by the batch's statistics rather than the running ones
    keep_scale: float  # what dropout multiplies the values that it keeps by


class StepTensors(NamedTuple):
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    mean: Tensor | None  # running statistics, for a norm that does not use the batch's
    var: Tensor | None
    conv_weight: Tensor | None
    keep: Tensor | None  # dropout's boolean mask


TENSORS_PER_STEP = len(StepTensors._fields)


class BlockSpec(NamedTuple):
    """Dense layers of one or two steps each, then, if there is a window, a step that pools.

    With no layers it is a transition's or the stem's norm, ReLU and pool alone.
    """

    steps: tuple[StepSpec, ...]
    bottleneck: bool
    window: Window | None
    recompute_bottleneck: bool
    backend: str
    channels_last: bool  # the input's memory format, which the output and the gradient follow


class Place(NamedTuple):
    """Where a step's input and output lie among the channels that have statistics.

    The block's features come first, and then each layer's bottleneck.
    """

    reads: tuple[int, int]
    writes: tuple[int, int]


def group_tensors(flat: Sequence[Tensor | None]) -> list[StepTensors]:
    starts = range(0, len(flat), TENSORS_PER_STEP)
    return [StepTensors(*flat[start : start + TENSORS_PER_STEP]) for start in starts]


def lay_out(
    spec: BlockSpec, inputs: int, tensors: Sequence[StepTensors]
) -> tuple[list[Place], int, int]:
    """Each step's place, the number of features, and that number with the bottlenecks."""
    widths = [step.conv_weight.shape[0] for step in tensors if step.conv_weight is not None]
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
