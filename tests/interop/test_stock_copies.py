"""Which blocks of unknown classes count as copies of the stock block, and so are fused."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm, weight_norm
from torch.utils.checkpoint import checkpoint

from densenet_efficient import convert, explain, use_route
from tests.interop.networks import (
    Grow,
    build,
    nested,
)
from tests.interop.support import SIZE, Reversed, clips, pair
from tests.models.test_variants import frozen_norm
from tests.support import routes, same, state, step


def test_python_values_are_read_on_every_call():
    *models, x = pair(nested())
    for change, route in (
        ({"rate": 0.4}, "fused"),
        ({"act": F.silu}, "fused"),
        ({"act": torch.sin}, "recipes"),
        ({"act": F.gelu}, "fused"),
    ):
        for model in models:
            vars(model[1][1]).update(change)
        same(*(step(model, x) for model in models))
        assert routes(models[0], x) == [route]


def without_grad(layer, x):
    with torch.no_grad():
        return Grow.forward(layer, x)


def keeps(layer, x):
    layer.kept = Grow.forward(layer, x)
    return layer.kept


def swallows(layer, x):
    with contextlib.suppress(Exception):
        x = x * 2
    return Grow.forward(layer, x)


def hooks(layer, x):
    if x.requires_grad:
        x.register_hook(lambda grad: grad * 2)
    return Grow.forward(layer, x)


def draws(layer, x):
    out = Grow.forward(layer, x)
    layer.drawn = torch.rand(())
    return out


def discards_a_mask(layer, x):
    new = layer.spread(layer.b(layer.squeeze(layer.a(x).relu())).relu())
    F.dropout(new, 0.5)
    return torch.cat([x, F.dropout(new, 0.2)], 1)


def measures_twice(layer, x):
    layer.a(x)
    return Grow.forward(layer, x)


def replaces(layer, x):
    out = Grow.forward(layer, x)
    layer.squeeze.weight.data = layer.squeeze.weight.data / 2
    return out


def reads_statistics(layer, x):
    out = Grow.forward(layer, x)
    layer.kept = layer.a.running_mean.clone()
    return out


LOOK_ALIKES = {
    **{f.__name__: f for f in (clips, replaces, reads_statistics, discards_a_mask)},
    "its own Function": lambda layer, x: Grow.forward(layer, Reversed.apply(x, False)),
    "its own Function, in place": lambda layer, x: Reversed.apply(Grow.forward(layer, x), True),
    "detaches": lambda layer, x: Grow.forward(layer, x.detach()),
    **{f.__name__: f for f in (without_grad, keeps, swallows, hooks, draws, measures_twice)},
}


@pytest.mark.parametrize("kind", LOOK_ALIKES)
@pytest.mark.parametrize("when", ["before", "after"])
def test_what_only_looks_like_the_stock_block_is_not_fused(kind, when):
    class Switched(Grow):
        odd = when == "before"

        def forward(self, x):
            return (LOOK_ALIKES[kind] if self.odd else Grow.forward)(self, x)

    original = nested(rate=0.2)
    original[1][1].__class__ = Switched
    *models, x = pair(original)
    Switched.odd = True
    same(*(step(model, x) | {"kept": getattr(model[1][1], "kept", None)} for model in models))
    with use_route("fused"), pytest.raises(RuntimeError, match="forces the fused route, but"):
        models[0](x)


def test_hooks_parametrizations_and_subclasses():
    original = nested()
    spectral_norm(original[1][0].squeeze)
    *models, x = pair(original)
    tagged = x.as_subclass(type("Tagged", (torch.Tensor,), {}))
    for given in (x, tagged):
        same(*(step(model, given) for model in models))
        assert routes(models[0], given) == ["fused"]
    seen = []
    for model in models:
        model[1][1].a.register_forward_hook(lambda _, __, out: seen.append(out) or out * 2)
    same(*(step(model, tagged) for model in models))
    assert len(seen) == 2


def test_other_spellings_and_frozen_norms():
    class Spelled(Grow):
        def forward(self, x):
            new = self.spread(F.relu6(self.b(self.squeeze(torch.relu(self.a(x.contiguous()))))))
            return torch.concatenate([x, new], axis=1)

    original = nested()
    for layer in original[1]:
        layer.__class__, layer.a = Spelled, frozen_norm(layer.a.num_features)
    ours, theirs, x = pair(original)
    same(step(ours, x), step(theirs, x))
    assert routes(ours, x) == ["fused"]


def test_a_block_is_fused_once_its_hook_is_gone():
    model, x = nested(), torch.randn(SIZE)
    with model[1][1].a.register_forward_hook(lambda *_: None):
        assert routes(convert(model, example_inputs=(x,)), x) == ["recipes"]
    assert routes(model, x) == ["fused"]


def test_slices_and_a_head_with_one_axis():
    original = nn.Sequential(*build("flat"), nn.Flatten(0), nn.Sigmoid(), nn.Identity())
    ours, theirs, x = pair(original)
    same(step(ours, x), step(theirs, x))
    assert routes(ours[:3], x) == ["fused"] and routes(ours[:-1], x) == ["fused"] * 2


def test_a_failed_attempt_to_fuse_is_not_repeated():
    ours, _, x = pair(nested())
    calls = []
    ours[1][1].act = lambda x: calls.append(type(x)) or x.sin()
    for _ in range(3):
        ours(x)
    assert len(calls) == 4


class Checkpointed(Grow):
    """As in gpleiss's efficient_densenet_pytorch."""

    reentrant, inside = True, contextlib.nullcontext

    def narrow(self, x):
        with self.inside():
            x = self.a(x)
        return self.squeeze(x.relu())

    def forward(self, x):
        new = checkpoint(self.narrow, x, use_reentrant=self.reentrant)
        return torch.cat([x, F.dropout(self.spread(self.b(new).relu()), 0.2, self.training)], 1)


def checkpointing(**settings):
    model = nested()
    for layer in model[1]:
        layer.__class__, layer.b.momentum = Checkpointed, 0.1
        layer.a.track_running_stats = False  # the checkpoint would move them twice
        vars(layer).update(settings)
    return model


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("reentrant", [True, False])
def test_a_copy_that_checkpoints_itself_is_fused(reentrant):
    original = checkpointing(reentrant=reentrant)
    weight_norm(original[1][1].squeeze if reentrant else original[1][1].spread)
    ours, theirs, x = pair(original)
    same(step(ours, x, lambda: use_route("fused")), step(theirs, x))
    assert routes(ours, x) == ["fused"]


def test_a_checkpoint_that_prevents_fusing_is_named():
    *models, x = pair(checkpointing(reentrant=False))
    for model in models:
        weight_norm(model[1][1].squeeze)  # its backward would run the checkpoint again
    same(*(step(model, x) for model in models))
    assert "with its checkpoint on" in explain(models[0], x)[0].reason


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("change", ["no_grad inside", "frozen stem"])
def test_what_a_reentrant_checkpoint_gives_no_gradient_gets_none(change):
    *models, x = pair(checkpointing())
    for model in models:
        if change == "frozen stem":
            model[0].requires_grad_(False)
        else:
            model[1][1].inside = torch.no_grad
        torch.manual_seed(0)
        model(x).square().sum().backward()
    same(*map(state, models))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("reentrant", [True, False])
def test_a_compiled_copy_that_checkpoints_itself(reentrant):
    ours, theirs, x = pair(checkpointing(reentrant=reentrant))
    torch.compiler.reset()
    ours.compile(backend="aot_eager")
    same(step(ours, x), step(theirs, x))


def test_explain_gives_the_route_of_a_training_step():
    class Switched(Grow):
        odd = False

        def forward(self, x):
            return (hooks if self.odd else Grow.forward)(self, x)

    original = nested()
    original[1][1].__class__ = Switched
    ours, _, x = pair(original)
    ours[1][1].odd = True
    assert routes(ours, x) == ["recipes"]
