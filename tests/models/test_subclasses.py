"""Tensor subclasses: fused if they only carry metadata, and exact if they do more."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision import tv_tensors

from densenet_efficient import DenseBlock, DenseNet, MemoryFallbackWarning, measure_memory
from tests.support import images, library, loss_of, plainly, routes, same, small, state


class Bare(torch.Tensor):
    pass


class Counting(torch.Tensor):
    """Its metadata depends on what is called."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        out = super().__torch_function__(func, types, args, kwargs)
        if isinstance(out, cls):
            given = args[0] if isinstance(args[0], list) else args[:1]
            out.depth = max(getattr(x, "depth", 0) for x in given) + (func is torch.conv2d)
        return out


def changing(change):
    class Changing(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            def call(func=func, args=args):
                return super(Changing, cls).__torch_function__(func, types, args, kwargs)

            return change(func, args, call)

    return Changing


def hooked(out):
    out.register_hook(lambda grad: grad * 2)
    return out


CARRIERS = {
    "bare": lambda x: x.as_subclass(Bare),
    "counting": lambda x: x.as_subclass(Counting),
    "torchvision": tv_tensors.Image,
    "monai": lambda x: library("monai.data").MetaTensor(x, meta={"patient": "a"}),
}


class Guided(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.relu_()

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp_min(0)


CHANGES = {
    "backward": lambda func, args, call: Guided.apply(args[0]) if func is F.relu else call(),
    "activation": lambda func, args, call: call(F.silu) if func is F.relu else call(),
    "result": lambda func, args, call: call() * 1.5 if func is torch.cat else call(),
    "weight": lambda func, args, call: (
        call(args=(args[0], args[1].flip(2), *args[2:])) if func is torch.conv2d else call()
    ),
    "order": lambda func, args, call: (
        call(args=(args[0][::-1], 1)) if func is torch.cat else call()
    ),
    "by value": lambda func, args, call: (
        call() + 1 if func is torch.cat and args[0][0].max() > 0 else call()
    ),
    "gradient": lambda func, args, call: hooked(call()) if func is torch.cat else call(),
}


def outcome(model, x):
    torch.manual_seed(1)
    out = model(x)
    loss_of(out.as_subclass(torch.Tensor)).backward()
    return state(model, out=out.as_subclass(torch.Tensor).detach()), out


@pytest.mark.filterwarnings("error::densenet_efficient.MemoryFallbackWarning")
@pytest.mark.parametrize(("act", "route"), [(None, "fused"), (nn.Mish, "layerwise")])
@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize("kind", CARRIERS)
def test_metadata_comes_out_as_from_the_plain_network(kind, whole, act, route):
    model = small(small_inputs=False, drop_rate=0.2, act_layer=act)
    model = model if whole else DenseBlock(2, 3, act_layer=act).double()
    x = CARRIERS[kind](images())
    with plainly():
        expected, like = outcome(copy.deepcopy(model), x)
    actual, out = outcome(model, x)
    same(actual, expected)
    assert type(out) is type(like) and str(vars(out)) == str(vars(like))
    assert set(routes(model, x)) == {route}


@pytest.mark.parametrize("kind", CARRIERS)
def test_metadata_costs_no_memory(kind):
    model, x = DenseNet(8, (6, 6), small_inputs=False), torch.randn(4, 3, 64, 64)

    def peak(x):
        model.zero_grad()
        return measure_memory(lambda: model(x).sum().backward())

    assert peak(CARRIERS[kind](x)) <= 1.1 * peak(x)


def test_metadata_under_autocast():
    model, x = small().float(), images().float()
    with torch.autocast("cpu"):
        assert routes(model, x.as_subclass(Counting)) == ["fused"] * 2
        same(model(x.as_subclass(Counting)).as_subclass(torch.Tensor), model(x), 0)


@pytest.mark.parametrize("kind", CHANGES)
def test_other_arithmetic_stays_exact(kind):
    model, x = small(), images().as_subclass(changing(CHANGES[kind]))
    with plainly():
        expected, _ = outcome(copy.deepcopy(model), x)
    with pytest.warns(MemoryFallbackWarning, match="subclass"):
        same(outcome(model, x)[0], expected)
