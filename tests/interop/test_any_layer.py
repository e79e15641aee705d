"""Recipes on layers that do more than normalise a concatenation, and what `convert` measures."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

from densenet_efficient import MemoryFallbackWarning, convert, explain, measure_memory, use_route
from tests.interop.networks import Grows, Residual
from tests.support import images, routes, same, step

pytestmark = pytest.mark.filterwarnings("error::densenet_efficient.MemoryFallbackWarning")


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Gate(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 1)

    def forward(self, x):
        return x * self.conv(x.mean((2, 3), keepdim=True)).sigmoid()


class DualPath(nn.Module):
    """It adds to the first channels, and appends to the others."""

    def __init__(self, depth):
        super().__init__()
        self.layers = nn.ModuleList(normed(4 + 4 * i, width=6) for i in range(depth))

    def forward(self, x):
        for layer in self.layers:
            new = layer(x)
            x = torch.cat([x[:, :2] + new[:, :2], x[:, 2:], new[:, 2:]], 1)
        return x


class Neighbours(nn.Module):
    def forward(self, x):
        near = (torch.arange(x.shape[2])[:, None] + torch.arange(12)) % x.shape[2]
        return (x[:, :, near] - x[:, :, :, None]).max(3)[0]


class Each(nn.Module):
    """It changes every feature anew for each concatenation."""

    def __init__(self, change, depth):
        super().__init__()
        self.change, self.layers = change, nn.ModuleList(normed(4 + 4 * i) for i in range(depth))

    def forward(self, x):
        maps = [x]
        for layer in self.layers:
            maps.append(layer(torch.cat([self.change(one) for one in maps], 1)))
        return torch.cat(maps, 1)


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, grad):
        return torch.ops.aten.silu_backward(grad, *ctx.saved_tensors)


def clamps(x):
    with torch.no_grad():
        x.data.clamp_(max=1)
    return x


def pooled(c):
    spread = Apply(lambda x: x.repeat_interleave(4, 2).repeat_interleave(2, 3))
    return nn.Sequential(nn.AvgPool2d((8, 2), (4, 2), (2, 0)), normed(c), spread)


def normed(c, *between, width=4, size=1):
    return nn.Sequential(nn.BatchNorm2d(c), nn.ReLU(), *between, nn.Conv2d(c, width, size))


def expanding(c):
    wide = nn.Conv2d(c, c, 3, padding=1, groups=c), nn.Conv2d(c, 2 * c, 1), nn.GELU()
    return nn.Sequential(*wide, nn.Conv2d(2 * c, 4, 1))


def grows(make, carry=None):
    return lambda depth: Grows(make, depth, carry)


resample = Apply(lambda x: F.avg_pool2d(F.interpolate(x, scale_factor=2), 2))
BLOCKS = {
    "expanding": grows(expanding),
    "circular": grows(lambda c: nn.Conv2d(c, 4, 3, padding=1, padding_mode="circular")),
    "dropout": grows(lambda c: normed(c, nn.Dropout(0.2))),
    "resampled": grows(lambda c: normed(c, resample)),
    "gated": grows(lambda c: normed(c, Gate(c))),
    "cropped": grows(lambda c: normed(c, size=(2, 1)), Apply(lambda x: x[:, :, 1:])),
    "dual path": DualPath,
    "neighbours": grows(lambda c: normed(c, Neighbours())),
    "window": grows(lambda c: normed(c, nn.MaxPool2d((16, 2)), nn.Upsample(scale_factor=(16, 2)))),
    "pooled": grows(pooled),
    "writes through data": grows(lambda c: normed(c, Apply(clamps))),
    "autograd Function": grows(lambda c: normed(c, Apply(Swish.apply))),
    "each dropped out": lambda depth: Each(nn.Dropout(0.2), depth),
    "each squashed": lambda depth: Each(nn.Tanh(), depth),
}
every_block = pytest.mark.parametrize("name", BLOCKS)


def converted(model, x, **options):
    return convert(copy.deepcopy(model), example_inputs=(x,), **options)


def peak(model, x, call=None):
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    return measure_memory(lambda: (call or model)(x).square().sum().backward())


@pytest.mark.parametrize("lean", [False, True])
@every_block
def test_results_buffers_and_random_state_keep_their_bits(name, lean):
    theirs, x = BLOCKS[name](6).double(), images(size=(2, 4, 16, 6))
    ours = converted(theirs, x, recompute_bottleneck=lean)
    same(*((step(model, x), torch.get_rng_state()) for model in (ours, theirs)), 0)
    assert routes(ours, x) in ([["recipes"], ["checkpoint"]] if lean else [["recipes"]])
    same(step(ours, x, lambda: use_route("recipes")), step(theirs, x), 0)


@every_block
def test_memory_is_linear_in_depth(name):
    x = torch.randn(2, 4, 64, 16)
    shallow, deep = (converted(BLOCKS[name](depth), x[:, :, :32, :4]) for depth in (8, 16))
    assert peak(deep, x) <= 2.1 * peak(shallow, x)


class Stashes(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.kept = x * 2  # where no saved-tensor hook sees it
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad


GROWING = {
    "stashed": grows(lambda c: normed(c, Apply(Stashes.apply))),
    "numpy": grows(lambda c: normed(c, Apply(lambda x: (x.detach().numpy(), x)[1]))),
    "rrelu": grows(lambda c: normed(c, nn.RReLU())),
}


@pytest.mark.parametrize("name", GROWING)
def test_memory_that_stays_quadratic_is_said(name):
    with pytest.warns(MemoryFallbackWarning) as said:
        converted(GROWING[name](8), torch.randn(2, 4, 8, 8))
    assert "quadratic" in str(said[0].message)


def test_layers_that_widen_or_whose_weights_are_computed_are_not_taken_for_quadratic():
    widths = [4, 8, 16, 32, 64, 128]
    model = Grows(nn.Identity, 0)
    model.layers.extend(normed(width, width=width) for width in widths)
    converted(model, torch.randn(2, 4, 8, 8))
    model = Grows(lambda c: normed(c, nn.Mish()), 8)
    for layer in model.layers:
        prune.random_unstructured(layer[-1], "weight", 0.5)
    convert(model, example_inputs=(torch.randn(2, 4, 2, 2),))


def test_the_lean_setting_takes_no_more_than_a_checkpoint_on_each_group():
    def checkpointed(x):
        for group in model:
            x = checkpoint(group, x, use_reentrant=False)
        return x

    model = nn.Sequential(*(nn.Sequential(*(Residual(8, 4) for _ in "ab")) for _ in range(8)))
    x = torch.randn(2, 8, 16, 16)
    usual, lean = (converted(model, x, recompute_bottleneck=lean) for lean in (False, True))
    assert peak(lean, x) <= peak(model, x, checkpointed) < peak(usual, x)
    same(step(lean, x), step(model, x), 0)


def test_converting_again_changes_the_setting():
    x = torch.randn(2, 8, 16, 16)
    model = converted(nn.Sequential(*(Residual(8, 8) for _ in range(6))), x)
    usual = peak(model, x)
    assert peak(convert(model, example_inputs=(x,), recompute_bottleneck=True), x) < 0.8 * usual
    with use_route("recipes"):
        assert peak(model, x) < 0.7 * usual
    assert peak(convert(model, example_inputs=(x,), recompute_bottleneck=False), x) == usual


def test_blocks_that_share_an_input_stay_apart():
    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right = Residual(), Residual()

        def forward(self, x):
            return self.left(x) + self.right(x)

    x = torch.randn(2, 3, 8, 8)
    model = converted(Heads(), x)
    assert type(model) is Heads and [block[0] for block in explain(model, x)] == ["left", "right"]


def test_explain_gives_what_each_block_keeps():
    x = torch.randn(2, 4, 8, 8)
    ((*_, reason),) = explain(converted(Residual(4, 4, 4), x), x)
    before, after = map(float, re.findall(r"([\d.]+) KiB", reason))
    # In maps of 2 KiB: four new ones and the output, with the concatenations or a copy of x.
    assert (before, after) == (2 * (5 + 1 + 2 + 3 + 4 + 5), 2 * (5 + 1))
