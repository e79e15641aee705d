"""Another thread draws random numbers, as one that augments data does, while a block trains."""

import copy
import random
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from densenet_efficient import DenseBlock, convert, use_route
from densenet_efficient.recompute.recorder import with_recipes
from densenet_efficient.recompute.replay import replayed
from tests.interop.networks import nested
from tests.support import images, matches_plain, routes, same, step


class Intrudes(TorchDispatchMode):
    """Has a real thread draw from every global generator, at each operator with a large result."""

    def __init__(self):
        super().__init__()
        self.drawn = []

    def draw(self):
        self.drawn += [int(torch.randint(2**62, ())), random.random(), np.random.random()]

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        if isinstance(out, torch.Tensor) and out.dim() == 4:
            thread = threading.Thread(target=self.draw)
            thread.start()
            thread.join()
        return out


@pytest.fixture
def another_thread():
    done = threading.Event()
    thread = threading.Thread(target=done.wait)
    thread.start()
    yield
    done.set()
    thread.join()


class Noise(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.draw = draw

    def forward(self, x):
        return self.draw(x)


DRAWS = {
    "nothing": torch.sin,
    "dropout": lambda x: F.dropout(x, 0.3),
    "randn_like": lambda x: x * torch.randn_like(x),
    "rand": lambda x: x * torch.rand(x.shape),
    "rrelu": lambda x: F.rrelu(x - 3, training=True, inplace=True) * x / (x - 3),
}
SCOPES = {
    "recipes": lambda module, x: with_recipes(lambda: module(torch.cat([x, x], 1)))[0],
    "replay": lambda module, x: replayed(
        lambda m, _, xs: m[0](torch.cat(xs * 2, 1)), [module], [x]
    ),
}


@pytest.mark.parametrize("side", [4, 128])
@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.parametrize("draw", DRAWS)
def test_no_draw_is_repeated_and_backward_has_forwards(another_thread, draw, scope, side):
    weight = torch.ones(1, 4, 1, 1, dtype=torch.float64, requires_grad=True)
    x, module = images(size=(1, 2, side, side)), Noise(lambda x: DRAWS[draw](x) * weight)
    with Intrudes() as other:
        for _ in range(2):
            out = SCOPES[scope](module, x)
            same(torch.autograd.grad(out.sum(), weight)[0].flatten(), out.detach().sum((0, 2, 3)))
    assert len(set(other.drawn)) == len(other.drawn) > 0


def test_a_copy_with_dropout_stays_fused(another_thread):
    x = images(size=(2, 3, 8, 8))
    model = convert(nested(rate=0.2).double(), example_inputs=(x,))
    with Intrudes() as other, use_route("fused"):
        step(model, x)
    assert len(set(other.drawn)) == len(other.drawn) > 0 and routes(model, x) == ["fused"]


def test_a_failed_attempt_to_fuse_rewinds_nothing(another_thread):
    x = images(size=(2, 3, 8, 8))
    model = convert(nested(rate=0.2).double(), example_inputs=(x,))
    model[1][2].act = torch.sin
    with Intrudes() as other, pytest.raises(RuntimeError, match="calls sin"), use_route("fused"):
        model(x)
    count = len(other.drawn)
    for _ in range(count):
        other.draw()
    assert len(set(other.drawn)) == len(other.drawn) > count


def test_a_layer_that_draws_from_numpy_beside_an_idle_thread(another_thread):
    def drops_one(x):
        mask = torch.ones(x.numel(), dtype=x.dtype)
        mask[np.random.randint(x.numel())] = 0
        return x * mask.view(x.shape)

    model, x, results = DenseBlock(3, 3, 2, 4).double(), images(), []
    model.denselayer2.relu1 = Noise(drops_one)
    for route in ("layerwise", "plain"):
        np.random.seed(0)
        results += [
            (step(copy.deepcopy(model), x, lambda r=route: use_route(r)), np.random.random())
        ]
    same(*results)


@pytest.mark.parametrize("scope", SCOPES)
def test_draws_inside_a_layer_that_runs_again(scope):
    inner = Noise(lambda x: x * torch.randn_like(x))
    model = DenseBlock(3, 3, 2, 4).double()
    model.denselayer2.relu1 = Noise(lambda x: SCOPES[scope](inner, x).sin()[:, :7])
    for _ in range(2):
        matches_plain(model, images())
