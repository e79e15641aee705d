"""What a training step asks of an accelerator."""

import copy
import os

import pytest
import torch
from torch import nn

from densenet_efficient import DenseNet, _torch, convert, use_route
from densenet_efficient.app.device import autocast, memory_format
from tests.interop.networks import Residual
from tests.support import plainly, relative_error, same, scramble, step

CUDAS_PATH = os.environ.get("SIMULATED") == "cuda"


def counted(function):
    torch.ops.sim.take_counts()
    function()
    return torch.ops.sim.take_counts()


def test_the_device_notices_what_a_gpu_would(sim):
    x = torch.ones(3, device=sim)
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(3)
    for wait in (x.cpu, x[0].item, x.nonzero, lambda: x[x > 0]):
        assert counted(wait)["host waits"] >= 1
    assert counted(lambda: torch.ones(3).to(sim))["uploads"] == 1
    with torch.autocast("sim", torch.float16):
        assert (x[None] @ x[:, None]).dtype == torch.float16


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("route", ["fused", "layerwise"])
@pytest.mark.parametrize(
    "options",
    [{}, {"recompute_bottleneck": True, "small_inputs": False}, {"bottleneck": False}],
    ids=["default", "lean", "basic"],
)
def test_a_step_neither_waits_nor_uploads(sim, options, route, precision):
    model = DenseNet(4, (2, 2), **options).to(sim, memory_format=memory_format(sim))
    x = torch.randn(2, 3, 16, 16).to(sim, memory_format=memory_format(sim))

    def train():
        with use_route(route), autocast(sim, precision):
            loss = model(x).float().square().mean()
        loss.backward()

    counts = counted(train)
    assert counts["aten::convolution_backward"] >= 6
    assert "host waits" not in counts and "uploads" not in counts


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize("dims", [1, 2, 3])
@pytest.mark.parametrize(("growth", "inputs"), [(8, 8), (8, 6), (3, 5)])
def test_norms_that_go_to_cudnn(sim, monkeypatch, growth, inputs, dims, precision):
    """Parity tests are in float64, which never does. Odd widths leave some vectors unaligned."""
    options = {"num_init_features": inputs, "spatial_dims": dims, "act_layer": nn.SiLU}
    model, x = scramble(DenseNet(growth, (3, 2), **options)), torch.randn(3, 3, *[6] * dims)
    exact = step(copy.deepcopy(model).double(), x.double(), plainly)
    calls, name = [], "cudnn_batch_norm_backward"
    overload = getattr(torch.ops.aten, name)
    original = overload.default
    monkeypatch.setattr(overload, "default", lambda *given: calls.append(1) or original(*given))
    with autocast(sim, precision):
        ours, plain = (
            step(copy.deepcopy(model).to(sim), x.to(sim), lambda route=route: use_route(route))
            for route in ("fused", "plain")
        )
    for key, value in exact.items():
        if value.is_floating_point():
            eps = torch.finfo(getattr(torch, precision)).eps
            allowed = 3 * relative_error(plain[key].cpu(), value) + max(2e-5, 20 * eps)
            assert relative_error(ours[key].cpu(), value) <= allowed, key
    assert len(calls) >= 10 * (growth == 8) if CUDAS_PATH else not calls


def test_cudnn_gets_no_backward_that_needs_its_own_forward(sim, monkeypatch):
    model, x = DenseNet(8, (2, 2), act_layer=nn.SiLU).to(sim), torch.randn(3, 3, 6, 6).to(sim)
    expected = step(copy.deepcopy(model), x, plainly)
    monkeypatch.setattr(_torch, "cudnn_needs_reserve", lambda _: True)
    monkeypatch.setattr(torch.ops.aten.cudnn_batch_norm_backward, "default", pytest.fail)
    same(step(model, x), expected, 1e-4)


def test_convert_a_model_that_is_on_the_device(sim):
    model, x = Residual().double().to(sim), torch.randn(2, 3, 8, 8).double().to(sim)
    expected = step(copy.deepcopy(model), x)
    convert(model, example_inputs=(x,))
    same(step(model, x), expected)
    assert "host waits" not in counted(lambda: model(x).sum().backward())
