"""The memory saving is never lost in silence."""

import copy
import pickle
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils import parametrizations
from torch.utils.flop_counter import FlopCounterMode

from densenet_efficient import MemoryFallbackWarning, convert, explain, use_route
from tests.support import images, small, twins


def said(*calls):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for call in calls:
            call()
    return [str(w.message) for w in caught if w.category is MemoryFallbackWarning]


def under(context):
    def run(model, x):
        with context():
            model(x)

    return run


def penalty(model, x):
    x = x.requires_grad_()
    torch.autograd.grad(model(x).sum(), x, create_graph=True)


def in_one_graph(change):
    def run(model, x):
        block = model.features.denseblock1
        for layer in () if hasattr(block, "changed") else block.values():
            block.changed = bool(change(layer.conv1))
        torch.compile(block, backend="eager", fullgraph=True)(model.features[0](x).detach())

    return run


def unfusable_spectral_norm(conv):
    conv.padding_mode = "circular"
    return parametrizations.spectral_norm(conv)


LOSSES = {
    "function mode": under(torch.overrides.BaseTorchFunctionMode),
    "TorchDispatchMode": under(lambda: FlopCounterMode(display=False)),
    "forward-mode": under(forward_ad.dual_level),
    "functional.relu": under(lambda: mock.patch.object(F, "relu", F.silu)),
    "a hook": in_one_graph(lambda conv: conv.register_forward_hook(lambda *_: None)),
    "torch.func": lambda model, x: torch.func.grad(lambda x: model.eval()(x).sum())(x),
    "itself differentiated": penalty,
    "spectral_norm": in_one_graph(unfusable_spectral_norm),
}


@pytest.mark.parametrize("cause", LOSSES)
def test_once_for_each_model_with_the_block_and_the_cause(cause):
    torch.compiler.reset()
    for model in (small(), convert(twins(small_inputs=True)[1])):
        (message,) = said(*[lambda model=model: LOSSES[cause](model, images())] * 2)
        assert message.startswith("features.denseblock") and cause in message


def test_each_reason_and_each_copy_has_its_own():
    model, x = small(), images()
    assert len(said(lambda: penalty(model, x), lambda: LOSSES["forward-mode"](model, x))) == 2
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert len(said(lambda other=other: penalty(other, x))) == 1


@pytest.mark.parametrize(
    "quiet", [torch.no_grad, lambda: use_route("plain"), lambda: use_route("layerwise")]
)
def test_not_without_gradients_or_on_a_forced_route(quiet):
    with quiet():
        assert said(lambda: LOSSES["TorchDispatchMode"](small(), images())) == []


def test_not_where_nothing_is_lost_or_the_user_asked():
    model, x = small(), images()
    model.features.denseblock1.denselayer1.register_forward_hook(lambda *_: None)
    assert not said(
        lambda: model(x).sum().backward(),
        lambda: explain(model, x),
        lambda: under(lambda: register_module_forward_hook(lambda *_: None))(model, x),
        lambda: penalty(small(efficient=False), x),
        lambda: LOSSES["TorchDispatchMode"](small().requires_grad_(False), x.detach()),
        lambda: torch.export.export(small(), (x.detach(),)),
        lambda: torch.fx.symbolic_trace(small()),
        lambda: small().to("meta")(x.to("meta")),
    )
