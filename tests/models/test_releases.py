"""Whole models as the releases pickled them on torch 2.11. The fixtures are never regenerated."""

import io
import lzma
import pickle
from pathlib import Path

import pytest
import torch

import densenet_efficient
from tests.support import library, routes, same, step


def load(content):
    return torch.load(io.BytesIO(content), weights_only=False)


def fixture(name):
    return load(lzma.decompress(Path(__file__).with_name(name).read_bytes()))


@pytest.mark.parametrize("name", ["densenet_efficient", "torchvision", "timm", "monai"])
def test_a_pickled_model_loads_and_trains(name):
    library(name)
    stored = fixture("pickled-by-499f90e.pt.xz")
    model, x = load(stored[name]["pickle"]), stored["input"]
    assert routes(model, x) == ["fused"] * 2
    out = model(x)
    out.square().mul(torch.arange(3)).sum().backward()
    same(out, stored[name]["output"])
    same([p.grad for p in model.parameters()], stored[name]["grads"])


@pytest.mark.parametrize("name", ["nested", "flat", "residual", "post-norm"])
def test_a_model_converted_with_example_inputs_loads_and_trains(name):
    """These are `tests.interop.networks`. The first and last have `recompute_bottleneck`."""
    stored = fixture("converted-by-d020e08.pt.xz")
    model, x = load(stored[name]["pickle"]), stored["input"]
    assert routes(model, x) == stored[name]["routes"]
    same(step(model, x), stored[name]["step"])


@pytest.mark.parametrize(
    ("module", "name"), [("ops.storage", "SharedStorage"), ("ops.concat", "concat_bn_relu")]
)
def test_a_pickle_finds_what_has_moved(module, name):
    named = f"cdensenet_efficient.{module}\n{name}\n.".encode()
    assert pickle.loads(named) is getattr(densenet_efficient, name)
