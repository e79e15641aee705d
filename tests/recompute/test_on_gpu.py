"""Other people's networks, converted where they lie on a GPU."""

import copy

import pytest
import torch
from torch import nn

from densenet_efficient import convert, measure_memory
from densenet_efficient.app.device import autocast
from tests.interop.networks import NETWORKS, Grows, Residual, build
from tests.support import relative_error, routes, same, step


@pytest.mark.parametrize("lean", [False, True], ids=["default", "lean"])
@pytest.mark.parametrize("name", NETWORKS)
def test_a_converted_network_gives_the_same_numbers(gpu, name, lean):
    original, x = build(name).to(gpu), torch.randn(2, 3, 8, 10).double().to(gpu)
    model = convert(copy.deepcopy(original), example_inputs=(x,), recompute_bottleneck=lean)
    assert lean or set(routes(model, x)) == {NETWORKS[name][1]}
    same(step(model, x), step(original, x))


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_recipes_repeat_dropout_and_autocast(gpu, precision):
    def layer(width):
        return nn.Sequential(nn.GroupNorm(1, width), nn.Dropout(0.3), nn.Conv2d(width, 4, 3, 1, 1))

    original, x = Grows(layer, 4).to(gpu), torch.randn(2, 4, 8, 8).to(gpu)
    model = convert(copy.deepcopy(original), example_inputs=(x,))
    assert routes(model, x) == ["recipes"]
    found, expected = (step(m, x, lambda: autocast(gpu, precision)) for m in (model, original))
    for key, value in expected.items():
        assert relative_error(found[key], value) < (1e-4 if precision == "float32" else 2e-2), key


def test_recipes_save_memory(gpu):
    layers = 100 if gpu.type == "cuda" else 16  # enough to outweigh cuDNN's workspace
    original, x = Residual(k=4, layers=layers).to(gpu), torch.randn(8, 3, 32, 32).to(gpu)
    model = convert(copy.deepcopy(original), example_inputs=(x,))
    ours, plain = (
        measure_memory(lambda m=m: m(x).sum().backward(), gpu) for m in (model, original)
    )
    assert ours < plain / 2
