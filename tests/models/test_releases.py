"""Whole models as release 499f90e pickled them on torch 2.11. The fixture is never regenerated."""

import io
import lzma
from pathlib import Path

import pytest
import torch

from tests.support import library, routes, same

FIXTURE = Path(__file__).with_name("pickled-by-499f90e.pt.xz")


@pytest.mark.parametrize("name", ["densenet_efficient", "torchvision", "timm", "monai"])
def test_a_pickled_model_loads_and_trains(name):
    library(name)
    stored = torch.load(io.BytesIO(lzma.decompress(FIXTURE.read_bytes())), weights_only=False)
    model, x = torch.load(io.BytesIO(stored[name]["pickle"]), weights_only=False), stored["input"]
    assert routes(model, x) == ["fused"] * 2
    out = model(x)
    out.square().mul(torch.arange(3)).sum().backward()
    same(out, stored[name]["output"])
    same([p.grad for p in model.parameters()], stored[name]["grads"])
