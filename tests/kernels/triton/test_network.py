"""Whole networks through DENSENET_EFFICIENT_BACKEND=triton."""

import copy

import pytest
import torch

from densenet_efficient import DenseNet
from densenet_efficient.kernels.accelerator import as_on_accelerator
from densenet_efficient.kernels.selection import VARIABLE
from densenet_efficient.kernels.triton import launch

SMALL = {"growth_rate": 4, "block_config": (2, 1), "num_init_features": 6, "bn_size": 2}
NETWORKS = {
    "bottleneck": ({}, (2, 3, 7, 5)),
    "imagenet_stem": ({"small_inputs": False, "recompute_bottleneck": True}, (2, 3, 17, 14)),
    "basic_1d": ({"bottleneck": False, "spatial_dims": 1}, (3, 3, 13)),
    "dropout_after_each": ({"drop_rate": 0.2, "drop_after": "conv"}, (2, 3, 5, 4)),
    "dropout_3d": ({"drop_rate": 0.2, "spatial_dims": 3}, (2, 3, 3, 4, 2)),
}


def build(name, device):
    options, size = NETWORKS[name]
    torch.manual_seed(0)
    model = DenseNet(**SMALL, **options)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model.to(device), torch.randn(size).to(device)


@pytest.fixture
def step(monkeypatch):
    """Runs a copy of a model on a backend, and returns all that the step computed."""
    run, launched = launch.run, []
    monkeypatch.setattr(launch, "run", lambda call: (launched.append(call.kernel), run(call)))

    def step(backend, model, x, dtype=None, compiled=False):
        monkeypatch.setenv(VARIABLE, backend)
        model, x = copy.deepcopy(model), x.clone().requires_grad_()
        forward = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
        launched.clear()
        torch.manual_seed(1)
        # The torch backend's primitives round where Triton's do.
        with (
            torch.autocast(x.device.type, dtype, enabled=dtype is not None),
            as_on_accelerator.set(False),
        ):
            out = forward(x)
        out.float().square().sum().backward()
        assert bool(launched) == (backend == "triton")
        grads = {name: parameter.grad for name, parameter in model.named_parameters()}
        return {"out": out, "x": x.grad, **grads, **dict(model.named_buffers())}

    return step


@pytest.mark.parametrize("name", NETWORKS)
def test_training_step_matches_torch_backend(target, step, name):
    model, x = build(name, target)
    actual, expected = step("triton", model, x), step("torch", model, x)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-5)


def test_frozen_norms_and_weights(target, step):
    model, x = build("bottleneck", target)
    block = model.features.denseblock1
    for norm in (block.denselayer1.norm1, block.denselayer2.norm2, model.features.transition1.norm):
        norm.eval()
    block.denselayer2.requires_grad_(False)
    actual, expected = step("triton", model, x), step("torch", model, x)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("bottleneck", torch.float16),
        ("bottleneck", torch.bfloat16),
        ("dropout_after_each", torch.float16),
    ],
    ids=str,
)
def test_autocast_matches_torch_backend(target, step, name, dtype):
    assert_same_under_autocast(step, *build(name, target), dtype)


@pytest.mark.parametrize("layer", ["denselayer1", "denselayer2"])
def test_a_conv2_of_size_1_among_others(target, step, layer):
    """Its bottleneck's gradient is float32, and its neighbour's is not."""
    model, x = build("bottleneck", target)
    conv = torch.nn.Conv2d(8, 4, 1, bias=False, device=target)
    getattr(model.features.denseblock1, layer).conv2 = conv
    assert_same_under_autocast(step, model, x, torch.float16)


def assert_same_under_autocast(step, model, x, dtype):
    actual, expected = (
        torch.cat([value.flatten().float() for value in step(backend, model, x, dtype).values()])
        for backend in ("triton", "torch")
    )
    assert (actual - expected).norm() < 2 * torch.finfo(dtype).eps * expected.norm()


def test_under_torch_compile(target, step):
    model, x = build("bottleneck", target)
    actual = step("triton", model, x, compiled=True)
    torch.testing.assert_close(actual, step("torch", model, x), rtol=1e-4, atol=2e-5)


def test_saved_buffers_may_come_back_in_another_layout(target, step):
    model, x = build("bottleneck", target)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().contiguous(), lambda x: x):
        actual = step("triton", model, x)
    torch.testing.assert_close(actual, step("torch", model, x), rtol=1e-4, atol=2e-5)
