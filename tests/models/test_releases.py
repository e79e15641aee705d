"""Whole models as the releases pickled them on torch 2.11. The fixtures are never regenerated."""

import io
import lzma
import pickle
import subprocess
import sys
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
    "name",
    [
        *("densenet_efficient", "lean", "layers", "torchvision", "timm", "monai"),
        *("nested", "flat", "residual", "post-norm"),
    ],
)
def test_every_kind_of_model_of_the_last_release_loads_and_trains(name):
    if name in ("timm", "monai"):
        library(name)
    stored = fixture("pickled-by-5ea1a3d.pt.xz")
    model, x = load(stored[name]["pickle"]), stored["input"]
    assert routes(model, x) == stored[name]["routes"]
    same(step(pickle.loads(pickle.dumps(model)), x), stored[name]["step"])


@pytest.mark.parametrize(
    ("module", "name"),
    [
        *((module, "SharedStorage") for module in ("ops.storage", "recompute.storage")),
        *((module, "concat_bn_relu") for module in ("ops.concat", "recompute.concat")),
        ("interop.builders", "densenet121"),
    ],
)
def test_a_pickle_finds_what_has_moved(module, name):
    named = f"cdensenet_efficient.{module}\n{name}\n.".encode()
    assert pickle.loads(named) is getattr(densenet_efficient, name)


@pytest.mark.parametrize(
    "named",
    [
        "ops.storage\nSharedStorage",
        "recompute.storage\nSharedStorage",
        "interop.from_torchvision\nDenseBlock",
    ],
)
def test_unpickling_may_be_what_imports_the_package(named):
    program = "import pickle, sys; print(pickle.loads(sys.stdin.buffer.read()).__name__)"
    content = f"cdensenet_efficient.{named}\n.".encode()
    printed = subprocess.check_output([sys.executable, "-c", program], input=content)
    assert printed.decode().strip() == named.split()[1]
