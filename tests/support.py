"""Small networks, their torchvision twins, and comparisons of everything that a step produces."""

import contextlib
import copy
import importlib
from unittest import mock

import pytest
import torch
import torchvision
from torch import nn

from densenet_efficient import DenseNet, explain, use_route
from densenet_efficient.kernels.activations import KINDS, Activation
from densenet_efficient.kernels.native import abi

needs_native = pytest.mark.skipif(bool(abi.missing()), reason=f"native: {abi.missing()}")
SMALL = {"growth_rate": 4, "block_config": (2, 3), "num_init_features": 6, "bn_size": 2}
needs_jit = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason=f"torch {torch.__version__} has no TorchScript"
)
EVERY_ACTIVATION = [
    *(Activation(name, kind.defaults) for name, kind in KINDS.items()),
    *(Activation("hardtanh", (0.0, 6.0)), Activation("gelu", ("tanh",))),
]


@contextlib.contextmanager
def torch_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def pretending(count):
    """Work is cut for that many threads, and done by those that torch really has."""
    real = abi.new_job
    return mock.patch.object(abi, "new_job", lambda *given, threads=0: real(*given, threads=count))


def skipping_zeros(when):
    """The kernels skip zeros "where it pays", "always" that they can, or "never"."""
    real = abi.new_job

    def new_job(*given, **named):
        job = real(*given, **named)
        job.skipping = ("where it pays", "always", "never").index(when)
        return job

    return mock.patch.object(abi, "new_job", new_job)


def library(name):
    """The imported module. The test is skipped if it is absent or does not suit this torch."""
    try:
        return importlib.import_module(name)
    except (ImportError, AttributeError) as error:
        pytest.skip(f"{name} does not import on torch {torch.__version__}: {error}")


def scramble(model):
    """Norms start as the identity, which would hide most mistakes. Some scales end up negative."""
    with torch.no_grad():
        for norm in model.modules():
            if isinstance(norm, nn.modules.batchnorm._BatchNorm):
                for vector, mean in ((norm.weight, 0.7), (norm.bias, 0.2), (norm.running_mean, 0)):
                    if vector is not None:
                        vector.normal_(mean, 0.5)
                if norm.running_var is not None:
                    norm.running_var.uniform_(0.5, 2)
    return model


def small(device="cpu", **arguments):
    return scramble(DenseNet(**{**SMALL, "num_classes": 5, **arguments})).double().to(device)


def twins(device="cpu", small_inputs=False, drop_rate=0.0, **arguments):
    """Our network and torchvision's, in float64 with the same weights."""
    ours = small(device, small_inputs=small_inputs, drop_rate=drop_rate, **arguments)
    shape = {key: arguments.get(key, value) for key, value in SMALL.items()}
    theirs = torchvision.models.DenseNet(**shape, drop_rate=drop_rate, num_classes=5)
    if small_inputs:
        theirs.features.conv0 = copy.deepcopy(ours.features.conv0)
        del theirs.features.norm0, theirs.features.relu0, theirs.features.pool0
    theirs.double().to(device).load_state_dict(ours.state_dict())
    return ours, theirs


def images(device="cpu", size=(3, 3, 21, 26)):
    return torch.randn(size, dtype=torch.float64).to(device)


def loss_of(out):
    """A loss that sends a different gradient to each element."""
    steps = torch.arange(out.numel(), device=out.device).view(out.shape)
    return (out * steps.to(torch.promote_types(out.dtype, torch.float32)).mul(1.7).cos()).sum()


def state(model, **more):
    grads = {f"{name}.grad": p.grad for name, p in model.named_parameters()}
    return copy.deepcopy({**grads, **dict(model.named_buffers())}) | more


def step(model, x, forward=contextlib.nullcontext):
    """Output, gradients and buffers. Backward runs outside the `forward` context."""
    x = x.detach().requires_grad_()
    model.zero_grad()
    torch.manual_seed(7)
    with forward():
        out = model(x)
    loss_of(out).backward()
    return state(model, out=out.detach(), input_grad=x.grad)


def plainly():
    return use_route("plain")


def same(actual, expected, tolerance=1e-9):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def matches_plain(model, x, forward=contextlib.nullcontext):
    expected = step(copy.deepcopy(model), x, plainly)
    same(step(model, x, forward), expected)


def routes(model, x):
    return [choice.route for choice in explain(model, x)]


def relative_error(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm()).item()
