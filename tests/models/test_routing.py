"""Choosing and forcing routes and backends."""

import contextlib
import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from densenet_efficient import explain, use_backend, use_route
from densenet_efficient.kernels.native import abi
from densenet_efficient.kernels.native.backend import NativeBackend
from tests.support import (
    images,
    loss_of,
    matches_plain,
    needs_native,
    plainly,
    routes,
    same,
    small,
    step,
)

VARIABLE = "DENSENET_EFFICIENT_BACKEND"


@pytest.fixture(autouse=True)
def _unforced(monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)


@needs_native
def test_explain():
    model, x = small(drop_rate=0.5), images()
    model.features.denseblock2.denselayer3.conv2.register_forward_hook(lambda *_: None)
    before = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    first, second = explanation = explain(model, x)
    same((model.state_dict(), torch.get_rng_state()), before, 0)
    assert first[:3] == ("features.denseblock1", "fused", "native") and "transition" in first.reason
    assert second[1:3] == ("layerwise", "torch") and "denselayer3" in second.reason
    assert len(str(explanation).splitlines()) == 3
    assert {choice.reason for choice in explain(small(efficient=False), x)} == {"efficient=False"}


@pytest.mark.parametrize("route", ["fused", "layerwise", "recipes", "plain"])
@pytest.mark.parametrize("efficient", [True, False])
def test_use_route(route, efficient):
    model, x = small(efficient=efficient), images()
    with use_route(route):
        assert routes(model, x) == [route] * 2
    assert routes(model, x) == ["fused" if efficient else "plain"] * 2


def test_forcing_what_cannot_be_done():
    model = small()
    model.features.denseblock1.denselayer1.relu1 = torch.nn.Mish()
    with use_route("fused"), pytest.raises(RuntimeError, match="denselayer1"):
        model(images())
    with pytest.raises(ValueError, match="fused, layerwise, plain"):
        use_route("fast")
    with pytest.raises(ValueError, match="native, torch"):
        use_backend("cuda")


@needs_native
def test_the_variable_and_the_context(monkeypatch):
    model, x = small(), images()
    monkeypatch.setenv(VARIABLE, "torch")
    assert explain(model, x)[0].backend == "torch"
    with use_backend("native"):
        assert explain(model, x)[0].backend == "native"
    monkeypatch.setenv(VARIABLE, "nativ")
    with pytest.raises(ValueError, match=VARIABLE):
        model(x)


@needs_native
def test_a_type_that_native_lacks():
    model, x = small().half(), images().half()
    assert "float16" in explain(model, x)[0].reason and explain(model, x)[0].backend == "torch"
    with use_backend("native"), pytest.raises(RuntimeError, match="float16"):
        model(x)


@needs_native
def test_an_unusable_instruction_set(monkeypatch):
    monkeypatch.setenv(abi.BUILD_VARIABLE, "mmx")
    with pytest.raises(RuntimeError, match=f"usable here: {abi.BUILDS[0]}"):
        small()(images())


@pytest.mark.parametrize("content", [None, b"not a library"])
def test_without_the_compiled_kernels(monkeypatch, tmp_path, content):
    if content:
        (tmp_path / f"lib_{abi.BUILDS[0]}.so").write_bytes(content)
    monkeypatch.setattr(abi, "FOLDER", tmp_path)
    monkeypatch.setattr(abi, "_survey", abi._survey.__wrapped__)
    abi.announce_missing.cache_clear()
    with pytest.warns(RuntimeWarning, match="half as fast.*reinstall") as notices:
        choice = explain(small(), images())[0]
        matches_plain(small(), images())
    assert choice[1:3] == ("fused", "torch") and "reinstall" in choice.reason
    assert len(notices) == 1
    with pytest.raises(RuntimeError, match="native backend is missing"):
        use_backend("native")
    monkeypatch.setenv(VARIABLE, "native")
    with pytest.raises(RuntimeError, match="native backend is missing"):
        small()(images())


def on_another_thread(function):
    with ThreadPoolExecutor(1) as other:
        return other.submit(function).result()


@needs_native
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "force",
    [lambda: use_route("layerwise"), lambda: use_route("plain"), lambda: use_backend("torch")],
)
def test_a_checkpoint_repeats_what_was_forced(monkeypatch, force, reentrant):
    """CUDA runs backward, and so a checkpoint's second forward, on a thread of its own."""
    model, x = small(small_inputs=False), images().requires_grad_()
    expected = step(copy.deepcopy(model), x, plainly)["input_grad"]
    monkeypatch.setattr(NativeBackend, "load", lambda *_: pytest.fail("the default ran"))
    with force():
        loss = loss_of(checkpoint(model, x, use_reentrant=reentrant))
    on_another_thread(loss.backward)
    same(x.grad, expected)


def test_checkpoints_of_one_model_under_different_routes():
    model, x = small(), images().requires_grad_()
    expected = step(copy.deepcopy(model), x, plainly)["input_grad"]

    def forward(route):
        with use_route(route) if route else contextlib.nullcontext():
            return loss_of(checkpoint(model, x, use_reentrant=False))

    losses = [on_another_thread(lambda r=r: forward(r)) for r in ("layerwise", None, "plain")]
    for loss in losses:
        same(on_another_thread(lambda loss=loss: torch.autograd.grad(loss, x))[0], expected)


def test_explain_takes_what_the_model_takes():
    class Views(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.calls = small(), 0
            self.register_buffer("mean", torch.zeros(1, 1, 1).expand(3, 1, 1))

        def forward(self, views=(), *, batch=None):
            self.calls += 1
            return [self.net(view - self.mean) for view in (*views, *(batch or {}).values())]

    model = Views()
    assert len(explain(model, [images(), images()])) == 4
    assert len(explain(model, batch={"image": images()})) == 2
    assert len(explain(model=model, x=[images()])) == 2
    assert model.calls == 0
