"""Which of a block's parameters are copied for backward.

Fused optimizers and `.data` modify a parameter without incrementing its version counter. The plain
network's backward reads only the convolution weights (under autocast, copies of them) and the norm
weights. The fused backward also recomputes activations, so forward copies the tensors that this
recomputation reads. A "place" is an index into the flat list of the block's tensors.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _torch
from ..kernels.interface import in_memory, sum_dtype
from ..recompute.versions import Checksum, checksum
from .spec import BlockSpec, StepTensors, Tensors

_FIELDS = len(StepTensors._fields)
_WEIGHT, _MASK = map(StepTensors._fields.index, ("conv_weight", "keep"))


def recomputing(spec: BlockSpec) -> range:
    """Return the places of the convolution weights whose output backward recomputes."""
    if spec.stem is not None:
        return range(_WEIGHT, _FIELDS, _FIELDS)
    return range(_WEIGHT, spec.recomputed * 2 * _FIELDS, 2 * _FIELDS)


def to_copy(spec: BlockSpec, dtype: torch.dtype, tensors: Tensors) -> tuple[list[int], list[int]]:
    """Return the places of the vectors and of the weights to copy, for features of `dtype`."""
    present = [place for place, x in enumerate(tensors) if x is not None]
    again = recomputing(spec) if spec.copies_weights else ()
    vectors = [place for place in present if place % _FIELDS not in (_WEIGHT, _MASK)]
    weights = [
        place
        for place in range(_WEIGHT, len(tensors), _FIELDS)
        if (x := tensors[place]) is not None and (x.dtype != dtype or place in again)
    ]
    return vectors, weights


def copies(spec: BlockSpec, dtype: torch.dtype, tensors: Tensors) -> dict[int, Tensor]:
    """Return the copies by place. The vectors take one launch, and the weights another."""
    made: dict[int, Tensor] = {}
    for places, own in zip(to_copy(spec, dtype, tensors), (sum_dtype(dtype), dtype)):
        sources = [_readable(tensors[place]) for place in places]
        targets = [torch.empty_like(x, dtype=own) for x in sources]
        _torch.copy_all(targets, sources)
        made.update(zip(places, targets))
    return made


def _readable(x: Tensor | None) -> Tensor:
    """Raise if the tensor's storage has been freed, since torch's kernels would crash on it."""
    assert x is not None
    if not x.untyped_storage().nbytes():
        raise RuntimeError(f"a tensor of size {tuple(x.shape)} has had its storage freed")
    return x


def replaced(tensors: Tensors, new: dict[int, Tensor]) -> list[Tensor | None]:
    return [new.get(place, x) for place, x in enumerate(tensors)]


def checksums(weights: Sequence[Tensor]) -> list[Checksum]:
    """Checksum CPU weights. On an accelerator, comparing checksums would synchronise."""
    return [checksum(in_memory(_readable(x))) for x in weights]


def check_unchanged(weights: Sequence[Tensor], before: list[Checksum]) -> None:
    if checksums(weights) != before:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            "operation: a convolution's weight has changed since the forward pass, as by a fused "
            "optimizer or through .data. Step the optimizer after the last backward pass"
        )
