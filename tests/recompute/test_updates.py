"""An optimizer step between forward and backward, as in a GAN, wherever plain torch allows one."""

import contextlib
import copy
import functools

import pytest
import torch
from torch import nn

from densenet_efficient import DenseBlock, convert, use_route
from tests.interop.networks import Grows, Residual
from tests.support import loss_of, plainly, relative_error, same, scramble


def converted(make, lean):
    model = convert(make(), example_inputs=(torch.randn(2, 4, 16, 16),))
    model._dense_options = model._dense_options._replace(recompute_bottleneck=True, lean=lean)
    return model


def normed(c):
    layers = nn.BatchNorm2d(c), nn.Mish(), nn.Conv2d(c, 8, 1), nn.GroupNorm(2, 8), nn.ReLU()
    return nn.Sequential(*layers, nn.Conv2d(8, 4, 3, padding=1))


def layerwise(**options):
    block = DenseBlock(3, 4, 2, 4, **options)
    for layer in block.values():
        layer.conv1.bias = nn.Parameter(torch.randn(8))
    return block


MODELS = {
    "concat_bn_relu": (layerwise, "layerwise"),
    "layers run again": (lambda: layerwise(act_layer=nn.Mish), "layerwise"),
    "bottlenecks run again": (lambda: layerwise(recompute_bottleneck=True), "layerwise"),
    "recipes": (layerwise, "recipes"),
    **{
        f"{name}, {lean}": (functools.partial(converted, make, lean), None)
        for name, make in (
            ("residual", lambda: Residual(4, 4)),
            ("normed", lambda: Grows(normed, 4)),
        )
        for lean in ("pieces", "inputs", "checkpoint")
    },
}
every_model = pytest.mark.parametrize("name", MODELS)


def built(name):
    make, route = MODELS[name]
    return scramble(make()), contextlib.nullcontext if route is None else lambda: use_route(route)


def second_gradients(model, x, forward, fused, autocast=False, steps=True):
    model = copy.deepcopy(model)
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.Adam(trained, 0.1, fused=fused)
    with forward(), torch.autocast("cpu", enabled=autocast):
        out = model(x.to(torch.bfloat16 if autocast else x.dtype)).to(x.dtype)
    out.square().sum().backward(retain_graph=True)
    if steps:
        optimizer.step()
    optimizer.zero_grad()
    loss_of(out).backward()
    return torch.cat([p.grad.flatten() for p in trained])


@pytest.mark.parametrize("fused", [False, True])
@every_model
def test_only_biases_train(name, fused):
    (model, forward), x = built(name), torch.randn(2, 4, 8, 8).double()
    for key, parameter in model.double().named_parameters():
        parameter.requires_grad_(key.endswith("bias"))
    same(*(second_gradients(model, x, route, fused) for route in (forward, plainly)))


@pytest.mark.parametrize("fused", [False, True])
@every_model
def test_convolutions_train_under_autocast(name, fused):
    (model, forward), x = built(name), torch.randn(2, 4, 8, 8)
    for module in model.modules():
        if isinstance(module, (nn.BatchNorm2d, nn.GroupNorm)):
            module.weight.requires_grad_(False)
    for route in (plainly, forward):
        same(*(second_gradients(model, x, route, fused, True, s) for s in (True, False)), 0)


@every_model
def test_a_fused_step_of_everything_under_autocast(name):
    """torch's norms then use their new weights and their old inputs."""
    (model, forward), x = built(name), torch.randn(2, 4, 8, 8)
    ours, theirs = (second_gradients(model, x, route, True, True) for route in (forward, plainly))
    assert relative_error(ours, theirs.double()) < 0.02


@every_model
def test_a_fused_step_of_weights_that_torch_saves_gives_its_result_or_raises(name):
    (model, forward), x = built(name), torch.randn(2, 4, 8, 8).double()
    expected = second_gradients(model.double(), x, plainly, True)
    # On these, no convolution that backward runs again feeds another.
    if name in ("concat_bn_relu", "layers run again", "residual, pieces"):
        same(second_gradients(model, x, forward, True), expected)
    else:
        with pytest.raises(RuntimeError, match="fused optimizer"):
            second_gradients(model, x, forward, True)
