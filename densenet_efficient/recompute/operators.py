"""Classifies ATen operators, so that the recorder knows whether and how to run them again."""

import enum
import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _torch
from ..guards.context import Args, writes
from .draws import is_random

_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "_addmm_activation", "_trilinear"}
_FILLS = {"copy_", "fill_", "zero_", "bernoulli_", "uniform_", "normal_"}
# These return a workspace only while gradients are on.
_RECURRENT = ("rnn", "lstm", "gru")


class Kind(enum.Enum):
    VIEW = enum.auto()
    CAT = enum.auto()
    NORM = enum.auto()
    PRODUCT = enum.auto()  # a convolution, a matrix product or attention: the costly ones
    FACTORY = enum.auto()  # such as `empty_like`. Code that torch does not see may fill its result.
    OTHER = enum.auto()
    UNREPEATABLE = enum.auto()


class Operator(NamedTuple):
    kind: Kind
    writes: bool
    in_place: bool  # it writes its first argument, and no other
    overwrites: bool  # it does not read what it writes to
    random: bool
    increments_versions: bool  # itself, which it fails to do under a dispatch mode
    channel_axis: int  # of a product's result


@functools.cache
def describe(func: _torch.Operator) -> Operator:
    schema = _torch.schema(func)
    space, _, name = schema.name.partition("::")
    written = [place for place, _ in writes(func)]
    in_place = written == [0] and str(schema.arguments[0].type) == "Tensor"
    has_out = any(argument.is_out for argument in schema.arguments)
    if func.is_view or name in ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"):
        kind = Kind.VIEW
    elif space != "aten" or has_out or torch.Tag.inplace_view in func.tags:
        kind = Kind.UNREPEATABLE
    elif func is torch.ops.aten.cat.default:
        kind = Kind.CAT
    elif any(f"{word}_norm" in name for word in ("batch", "group", "layer", "rms")):
        kind = Kind.NORM
    elif (written and not in_place) or any(word in name for word in _RECURRENT):
        kind = Kind.UNREPEATABLE
    elif name in _PRODUCTS or "convolution" in name or "attention" in name:
        kind = Kind.PRODUCT
    elif name.removeprefix("new_").startswith(("empty", "zeros", "ones", "full")):
        kind = Kind.FACTORY
    else:
        kind = Kind.OTHER
    counts, axis = name.startswith(("_foreach", "_fused")), 1 if "convolution" in name else -1
    return Operator(kind, bool(written), in_place, name in _FILLS, is_random(func), counts, axis)


def with_known_statistics(func: object, args: Args, results: Sequence[Tensor]) -> Args | None:
    """Arguments with which batch norm reproduces `results` without computing statistics, or None.

    The CPU's kernel computes `x * a + (bias - mean * a)` with `a = weight * invstd` in either
    mode, so the results are bitwise equal. Other kernels round in another order.
    """
    if func is not torch.ops.aten.native_batch_norm.default:
        return None
    (x, weight, bias, _, _, training, *_), (_, mean, invstd) = args, results
    dense = x.is_contiguous() or (
        x.dim() == 4 and x.is_contiguous(memory_format=torch.channels_last)
    )
    vectors = all(v is None or v.is_contiguous() for v in args[1:5])
    if not (training and x.is_cpu and x.dtype.itemsize >= 4 and dense and vectors):
        return None
    scale = invstd if weight is None else invstd * weight
    return x, scale, bias, mean, torch.ones_like(mean), False, 0.0, 0.0
