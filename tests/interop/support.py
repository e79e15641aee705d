"""What the tests of `convert` with example inputs share."""

import contextlib
import copy

import pytest
import torch

from densenet_efficient import convert, measure_memory
from tests.interop.networks import (
    NETWORKS,
    Grow,
    build,
)
from tests.support import images

every_network = pytest.mark.parametrize("name", NETWORKS)
SIZE = (2, 3, 8, 10)


def pair(original, x=None):
    original = build(original) if isinstance(original, str) else original.double()
    x = images(size=SIZE) if x is None else x
    return convert(copy.deepcopy(original), example_inputs=(x,)), original, x


def peak(model, x, context=contextlib.nullcontext):
    def run():
        with context():
            out = model(x)
        out.sum().backward()

    return measure_memory(run)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, in_place):
        if in_place:
            ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad, None


def clips(layer, x):
    out = Grow.forward(layer, x)
    layer.squeeze.weight.data.clamp_(-0.1, 0.1)
    return out
