"""The memory that converted blocks of unknown classes take."""

import contextlib
import copy
import gc

import pytest
import torch
from torch import nn

from densenet_efficient import convert, measure_memory
from tests.interop.networks import (
    PostNorm,
    Residual,
    nested,
)
from tests.interop.support import every_network, pair, peak
from tests.support import images


def share(model, x, context=contextlib.nullcontext):
    ours = convert(copy.deepcopy(model), example_inputs=(x,))
    return peak(ours, x, context) / peak(model, x, context)


@pytest.mark.parametrize(
    ("make", "channels", "most"),
    [
        (lambda: nested(16, 12), 3, 0.25),
        (lambda: nested(16, 12, new_first=True), 3, 0.3),
        (lambda: nn.Sequential(*(Residual(16, 8) for _ in range(12))), 16, 0.4),
        (lambda: nn.Sequential(PostNorm(8, 5), PostNorm(8, 5)), 8, 0.75),
    ],
    ids=["nested", "new first", "residual", "post-norm"],
)
def test_memory(make, channels, most):
    assert share(make(), torch.randn(4, channels, 32, 32)) <= most


def test_memory_under_autocast():
    model = nn.Sequential(*(Residual(8, 8, 12) for _ in range(8)))
    assert share(model, torch.randn(4, 8, 32, 32), lambda: torch.autocast("cpu")) <= 0.4


@pytest.mark.parametrize("retain", [False, True])
def test_rebuilt_tensors_do_not_pile_up(retain):
    def highest(layers):
        x = torch.randn(2, 4, 32, 32)
        model = convert(Residual(4, 4, layers), example_inputs=(x,))
        return measure_memory(lambda: model(x).sum().backward(retain_graph=retain))

    assert highest(32) <= 2.1 * highest(16)


@every_network
def test_nothing_outlives_a_step_or_an_unused_graph(name):
    model, _, x = pair(name, images(size=(4, 3, 32, 32)))
    ballast = 2**26

    def run():
        model(x)
        loss = model(x).sum()
        loss.backward()
        model.zero_grad()
        torch.empty(ballast, dtype=torch.uint8)

    gc.disable()
    try:
        assert measure_memory(run) - ballast < x.nbytes / 4
    finally:
        gc.enable()


def test_pieces_made_from_a_concatenation_are_rebuilt():
    class Mirrors(Residual):
        def read(self, joined):
            return torch.cat([joined, -joined], 1).relu()

    model = Mirrors(4, 4, 24)
    model.convs = nn.ModuleList(nn.Conv2d(2 * conv.in_channels, 4, 1) for conv in model.convs)
    assert share(model, torch.randn(2, 4, 16, 16)) < 0.45
