"""Converted blocks of unknown classes under `torch.compile`."""

import copy

import pytest
import torch
from torch import nn

from densenet_efficient import MemoryFallbackWarning, convert
from tests.interop.networks import (
    Grow,
    Residual,
    build,
    nested,
)
from tests.interop.support import clips, pair, peak
from tests.support import same, step


def with_momentum(name):
    """Without one, torch's own norm reads its counter, which breaks the graph."""
    model = build(name)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 0.1
    return model


def fused_blocks_compiled(model, **options):
    """Compiles it, and returns a list that gets an entry for each fused block in a graph."""
    torch.compiler.reset()
    found = []

    def backend(graph, inputs):
        nodes = (n for m in graph.modules() if hasattr(m, "graph") for n in m.graph.nodes)
        found.extend(n for n in nodes if str(n.target) == "densenet_efficient.block.default")
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    model.compile(backend=backend, **options)
    return found


@pytest.mark.filterwarnings("error::densenet_efficient.MemoryFallbackWarning")
@pytest.mark.parametrize(
    ("name", "blocks"), [("lists", 1), pytest.param("flat", 2, marks=pytest.mark.slow)]
)
def test_a_copy_stays_fused_in_one_graph(name, blocks):
    ours, theirs, x = pair(with_momentum(name))
    fused = fused_blocks_compiled(ours, fullgraph=True)
    same(step(ours, x), step(theirs, x))
    assert len(fused) == blocks


@pytest.mark.slow
def test_a_compiled_copy_may_ask_about_its_input():
    class Asks(Grow):
        def forward(self, x):
            assert x.shape[1] and x.ndim == 4 and x.dtype.is_floating_point and not x.is_cuda
            assert x.device.type == "cpu" and x.size(0) == len(x)
            return super().forward(x)

    original = nested(2)[:2]
    for layer in original[1]:
        layer.__class__, layer.b.momentum = Asks, 0.1
    ours, theirs, x = pair(original)
    fused = fused_blocks_compiled(ours)
    same(step(ours, x), step(theirs, x))
    assert fused


@pytest.mark.slow
def test_a_compiled_copy_is_read_again_when_anything_that_it_reads_changes():
    class Switched(Grow):
        odd = None

        def forward(self, x):
            return (Switched.odd or Grow.forward)(self, x)

    original = nested(2)[:2]
    for layer in original[1]:
        layer.__class__, layer.b.momentum = Switched, 0.1
    *models, x = pair(original)
    fused = fused_blocks_compiled(models[0], dynamic=True)
    for change, odd, fuses in (({}, None, True), ({"rate": 0.4}, None, True), ({}, clips, False)):
        fused.clear()
        Switched.odd = odd
        for model in models:
            vars(model[1][1]).update(change)
        same(*(step(model, x) for model in models))
        assert bool(fused) == fuses


@pytest.mark.slow
def test_a_copy_whose_forward_breaks_the_graph():
    ours, theirs, x = pair(nested(2))
    fused = fused_blocks_compiled(ours)
    same(step(ours, x), step(theirs, x))
    assert fused


@pytest.mark.filterwarnings("error::densenet_efficient.MemoryFallbackWarning")
def test_compiled_recipes_keep_their_saving():
    model = nn.Sequential(Residual(8, 8, 8), nn.Tanh(), Residual(8, 8, 8))
    x = torch.randn(2, 8, 32, 32, requires_grad=True)
    ours, theirs = convert(copy.deepcopy(model), example_inputs=(x,)), model
    eager = peak(ours, x)
    fused_blocks_compiled(ours)
    same(step(ours, x), step(theirs, x), 1e-4)
    assert peak(ours, x) <= 1.1 * eager < 0.6 * peak(theirs, x)


def test_in_one_graph_recipes_are_exact_and_say_what_they_lose():
    ours, theirs, x = pair("residual")
    fused_blocks_compiled(ours, fullgraph=True)
    with pytest.warns(MemoryFallbackWarning, match="without fullgraph"):
        same(step(ours, x), step(theirs, x))
