"""What `convert` checks on its example, and what it then refuses or warns of."""

import collections
import copy
import itertools
import random
import sys
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from densenet_efficient import MemoryFallbackWarning, _torch, convert
from densenet_efficient.routes.fallback import withheld
from densenet_efficient.routes.forcing import forced_route
from densenet_efficient.routes.plan import meter
from tests.interop.networks import (
    Grows,
    Residual,
    build,
    nested,
)
from tests.interop.support import SIZE, Reversed, every_network, pair
from tests.support import images, routes, same, step

FILES = ("convert.py", "trial.py", "snapshot.py", "_setting.py", "contextlib.py", "_dispatch.py")


@every_network
def test_converting_leaves_no_trace(name):
    model, x = build(name), images(size=SIZE)
    objects = [*model.parameters(), *model.buffers(), *model.modules()]
    before = copy.deepcopy((model.state_dict(), torch.get_rng_state(), x)), random.getstate()
    classes = [type(module) for module in model.modules()]
    assert convert(convert(model, example_inputs=(x,)), example_inputs=x) is model
    same((model.state_dict(), torch.get_rng_state(), x), before[0], 0)
    assert random.getstate() == before[1] and all(p.grad is None for p in model.parameters())
    assert all(
        a is b for a, b in zip(objects, [*model.parameters(), *model.buffers(), *model.modules()])
    )
    assert all(map(isinstance, model.modules(), classes))
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


@pytest.mark.parametrize("name", ["nested", "post-norm"])
def test_an_interrupt_anywhere_leaves_no_trace(name):
    def everything():
        held = [(type(m), list(vars(m)), len(m._forward_hooks)) for m in model.modules()]
        threads = torch.is_grad_enabled(), _torch.saved_tensor_hooks(), _torch.dispatch_modes()
        settings = forced_route.value, withheld.value, meter.value, _torch.function_mode_active()
        tensors = [(id(p), p.grad) for p in model.parameters()], torch.get_rng_state().tolist()
        return held, threads, settings, tensors, [b.tolist() for b in model.buffers()]

    def interrupt_at(place):
        """Counts the lines that set something up or put it back, and raises at one of them."""

        def trace(frame, event, _):
            if not frame.f_code.co_filename.endswith(FILES) or frame.f_code is convert.__code__:
                return None
            lines.append((frame.f_code, frame.f_lineno))
            if len(lines) == place:
                raise KeyboardInterrupt
            return trace

        lines, before, target = [], sys.gettrace(), model if place else copy.deepcopy(model)
        sys.settrace(trace)
        try:
            convert(target, example_inputs=(x,))
        finally:
            sys.settrace(before)
        return lines

    model, x = build(name), images(size=(2, 3, 4, 4))
    interrupt_at(None)
    lines, before = interrupt_at(None), everything()
    firsts = {line: place for place, line in reversed(list(enumerate(lines, 1)))}
    places = sorted({*firsts.values(), *{line: i for i, line in enumerate(lines, 1)}.values()})
    interrupted = 0
    for place in places[:: len(places) // 30]:
        try:
            interrupt_at(place)
        except KeyboardInterrupt:
            assert everything() == before, lines[place - 1]
            interrupted += 1
        else:  # Python drops an exception in a finalizer
            model = build(name)
            before = everything()
    assert interrupted > 20


def test_a_warning_that_is_an_error_changes_nothing():
    model = Residual()
    model.forward = model.forward
    with warnings.catch_warnings(), pytest.raises(MemoryFallbackWarning):
        warnings.simplefilter("error", MemoryFallbackWarning)
        convert(model, example_inputs=(torch.randn(SIZE),))
    assert type(model) is Residual


def test_an_example_of_zeros():
    assert routes(convert(nested(8), example_inputs=torch.zeros(SIZE)), torch.zeros(SIZE)) == [
        "fused"
    ]


class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        out = torch.empty_like(x)
        np.multiply(np.from_dlpack(x.detach()), 2, out=np.from_dlpack(out))
        return out

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


class Doubles(nn.Module):
    def forward(self, x):
        return Opaque.apply(x)


def test_what_cannot_be_rebuilt_is_said_once_by_convert():
    def layer(c):
        return nn.Sequential(nn.BatchNorm2d(c), nn.ReLU(), Doubles(), nn.Conv2d(c, 4, 1))

    with pytest.warns(MemoryFallbackWarning, match=r"layers.\d.2 \(Doubles\) .* cannot be rebuilt"):
        ours, theirs, x = pair(Grows(layer, 8), images(size=(2, 4, 8, 8)))
    with warnings.catch_warnings():
        warnings.simplefilter("error", MemoryFallbackWarning)
        same(step(ours, x), step(theirs, x))


def test_a_block_that_gains_nothing_is_left_alone():
    model = nn.Sequential(Grows(lambda c: nn.Sequential(Doubles(), nn.Conv2d(c, 4, 1)), 8))
    with pytest.warns(MemoryFallbackWarning) as said:
        convert(model, example_inputs=(torch.randn(2, 4, 8, 8),))
    assert "(Doubles)" in str(said[0].message) and "unmodified" in str(said[1].message)
    assert [type(model), type(model[0])] == [nn.Sequential, Grows]


def test_a_block_that_is_left_beside_a_converted_one_is_named():
    left = Grows(lambda c: nn.Sequential(Doubles(), nn.Conv2d(c, 4, 1)), 8)
    model = nn.Sequential(Residual(8, 8, 8), nn.Conv2d(8, 4, 1), left)
    with pytest.warns(MemoryFallbackWarning) as said:
        convert(model, example_inputs=(torch.randn(2, 8, 8, 8),))
    assert "left 2 unmodified" in str(said[-1].message)
    assert type(model[0]) is not Residual and type(left) is Grows


def test_nothing_to_save():
    class Skip(nn.Module):
        def forward(self, x):
            return torch.cat([torch.cat([x.sin(), x], 1), x.cos()], 1).square()

    with pytest.raises(ValueError, match=r"nothing to convert.*torch.utils.checkpoint"):
        convert(Skip(), example_inputs=(images(),))
    with pytest.raises(ValueError, match="example_inputs"):
        convert(Residual())


@pytest.mark.parametrize("fault", ["output", "gradient", "buffer", "error", "drift"])
def test_a_difference_is_named_and_changes_nothing(fault):
    calls = itertools.count()

    class Picky(Residual):
        def read(self, joined):
            converted = type(self) is not Picky
            self.count += converted and fault == "buffer"
            assert not (converted and fault == "error")
            if fault == "gradient" and converted:
                return Reversed.apply(joined, False)
            return joined * (
                1 + (next(calls) if fault == "drift" else converted and fault == "output")
            )

    model = nn.ModuleDict({"fine": Residual(), "picky": Picky()})
    model["picky"].register_buffer("count", torch.zeros(()))
    model = nn.Sequential(collections.OrderedDict(model))
    before = [(type(m), set(vars(m))) for m in model.modules()]
    with pytest.raises(
        RuntimeError,
        match="differs between runs"
        if fault == "drift"
        else f"converting picky changes.*{fault.replace('error', 'raises')}",
    ):
        convert(model, example_inputs=(images(size=SIZE).float(),))
    assert before == [(type(m), set(vars(m))) for m in model.modules()] and model.picky.count == 0


class Wrapper(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.net, self.call = nested(), call

    def forward(self, x):
        return self.call(self.net, x)


def under_autocast(net, x):
    with torch.autocast("cpu"):
        return net(x)


@pytest.mark.parametrize(
    "call",
    [
        lambda net, x: checkpoint(net[2:], net[:2](x), use_reentrant=True),
        lambda net, x: net(x) * x.numpy().max(),
        lambda net, x: torch.distributions.Normal(net(x), 1.0),
        lambda net, x: torch.fft.fft2(net(x)),
        under_autocast,
    ],
    ids=["reentrant checkpoint", "numpy", "distribution", "complex", "autocast"],
)
def test_models_that_are_awkward_to_check(call):
    model, x, fired = Wrapper(call), torch.randn(SIZE), []
    model.net[0].weight.register_hook(fired.append)
    assert routes(convert(model, example_inputs=(x,)), x) == ["fused"]
    assert not fired and all(p.grad is None for p in model.parameters())


def test_a_forward_set_before_converting_is_said():
    model = Residual()
    model.forward = model.forward
    with pytest.warns(MemoryFallbackWarning, match="Convert before"):
        convert(model, example_inputs=(torch.randn(SIZE),))
