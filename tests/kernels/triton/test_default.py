"""Triton as the saved default, and the torch backend taking over when one of its kernels fails."""

import contextlib
import copy
import json
import warnings

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from densenet_efficient import DenseNet, explain, use_backend
from densenet_efficient.kernels.triton import default as triton_default
from densenet_efficient.kernels.triton import launch
from tests.support import plainly, scramble, step

NO_COMPILER = "Failed to find C compiler. Please specify via CC environment variable"


@pytest.fixture
def network(target, cache):
    triton_default.save(target, ["float32"])
    model = scramble(DenseNet(2, (1, 1), num_init_features=4, bn_size=2))
    return model.to(target), torch.randn(2, 3, 4, 3, device=target)


def failing(monkeypatch, name, error):
    """Returns the list of the kernels that are asked for."""
    find, asked = launch.find_kernel, []

    def find_or_fail(kernel):
        asked.append(kernel)
        if kernel == name:
            raise error
        return find(kernel)

    monkeypatch.setattr(launch, "find_kernel", find_or_fail)
    return asked


def assert_exact(model, x):
    expected = step(copy.deepcopy(model), x, plainly)
    torch.testing.assert_close(step(model, x), expected, rtol=1e-4, atol=2e-5)


def test_a_record_makes_it_the_default_for_its_types(network, monkeypatch):
    model, x = network
    asked = failing(monkeypatch, None, None)
    assert_exact(model, x)
    assert "pointwise_backward" in asked
    choice = explain(model, x)[0]
    assert choice.backend == "triton" and "check --save` found" in choice.reason
    with torch.autocast(x.device.type, torch.float16):
        assert explain(model, x)[0].backend == "torch"
    with use_backend("torch"):
        asked.clear()
        assert_exact(model, x)
    assert not asked


@pytest.mark.parametrize("kernel", ["measure", "pool", "pool_backward", "pointwise_backward"])
def test_a_failure_gives_one_warning_and_the_same_step(network, monkeypatch, kernel):
    asked = failing(monkeypatch, kernel, RuntimeError(NO_COMPILER))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_exact(*network)
        assert_exact(*network)
    assert [NO_COMPILER in str(warning.message) for warning in caught] == [True]
    assert asked.index(kernel) == len(asked) - 1
    choice = explain(*network)[0]
    assert choice.backend == "torch" and NO_COMPILER in choice.reason


def test_a_checkpoint_repeats_a_forward_from_before_the_failure(network):
    model, x = network
    expected = step(copy.deepcopy(model), x, plainly)["input_grad"]

    class Checkpointed(torch.nn.Sequential):
        def forward(self, x):
            out = checkpoint(self[0], x, use_reentrant=False)
            with pytest.warns(RuntimeWarning):
                triton_default.disable("it failed elsewhere")
            return out

    actual = step(Checkpointed(model), x)["input_grad"]
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-5)


def test_a_failure_under_torch_compile(network, monkeypatch):
    model, x = network
    expected = step(copy.deepcopy(model), x, plainly)
    failing(monkeypatch, "finish", SyntaxError("at 3:4:\n    tl.dot(a, b)\nno such layout"))
    model.compile(backend="aot_eager", fullgraph=True)
    with pytest.warns(RuntimeWarning, match="no such layout"):
        torch.testing.assert_close(step(model, x), expected, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize(
    ("context", "error", "raised"),
    [
        (lambda: use_backend("triton"), RuntimeError(NO_COMPILER), launch.LaunchError),
        (contextlib.nullcontext, torch.OutOfMemoryError("no room"), torch.OutOfMemoryError),
    ],
    ids=["forced", "out of memory"],
)
def test_failures_that_are_raised(network, monkeypatch, context, error, raised):
    failing(monkeypatch, "measure", error)
    with context(), pytest.raises(raised, match=str(error)):
        step(*network)
    assert triton_default.failure() is None


@pytest.mark.parametrize("key", ["device", "torch", "triton", "densenet-efficient", "kernels"])
def test_a_record_is_for_one_machine(network, monkeypatch, key):
    machine = triton_default._machine(network[1].device)
    assert machine[key]
    monkeypatch.setattr(triton_default, "_machine", lambda _: {**machine, key: "another"})
    assert "not been checked" in triton_default.why_not_recorded(network[1].device, torch.float32)


@pytest.mark.parametrize("text", ["", "[1]", json.dumps({"default_for": "float32"}), "\xff"])
def test_a_damaged_record_is_no_record(target, cache, text):
    triton_default.save(target, ["float32"]).write_text(text, encoding="latin-1")
    assert "not been checked" in triton_default.why_not_recorded(target, torch.float32)
