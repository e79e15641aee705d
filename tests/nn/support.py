"""Plain references for the layers, and what their tests share."""

import contextlib
import os
from unittest import mock

import torch

from densenet_efficient import use_backend
from densenet_efficient.kernels.native import abi

# The torch backend, and the native one in each build that this processor runs.
ENGINES = ["torch", *abi.usable_builds()]
BACKENDS = ["torch", *abi.usable_builds()[-1:]]


@contextlib.contextmanager
def engine(name, threads=None):
    before = torch.get_num_threads()
    variables = {} if name == "torch" else {abi.BUILD_VARIABLE: name}
    torch.set_num_threads(threads or before)
    try:
        with (
            mock.patch.dict(os.environ, variables),
            use_backend("native" if variables else "torch"),
        ):
            yield
    finally:
        torch.set_num_threads(before)


def randn(*size, dtype=torch.float64):
    return torch.randn(*size, dtype=torch.float64).to(dtype).requires_grad_()


def widened(tensors):
    return [t.detach().double().requires_grad_() for t in tensors]


def shaken(module):
    """Moves gains off 1 and biases off 0, where a mistake in their use would not show."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    return module


def assert_near(actual, expected, tolerance=1e-10):
    """Each tensor's largest error is within `tolerance` of its largest value, or of 1."""
    for index, (a, b) in enumerate(zip(actual, expected, strict=True)):
        assert a.shape == b.shape, f"tensor {index}"
        error = (a.double() - b.double()).abs().max() / b.abs().max().clamp_min(1)
        assert error <= tolerance, f"tensor {index} is off by {error:.2e}"


def derivatives(outputs, inputs, order):
    """The outputs, then the gradients of a fixed nonlinear loss of each list before, all joined."""
    results = list(outputs)
    for left in reversed(range(order)):
        loss = sum((t.double() * _pattern(t)).sin().sum() for t in outputs)
        outputs = torch.autograd.grad(loss, inputs, create_graph=left > 0, materialize_grads=True)
        results += outputs
    return results


def _pattern(like):
    steps = torch.arange(1, like.numel() + 1, dtype=torch.float64, device=like.device)
    return steps.cos().view(like.shape) / 2


def plain_norm(x, weight=None, bias=None, axes=(-1,), eps=1e-5):
    centred = x - x.mean(axes, keepdim=True)
    out = centred / (centred.square().mean(axes, keepdim=True) + eps).sqrt()
    out = out if weight is None else out * weight
    return out if bias is None else out + bias


def plain_cell(parameters, suffix, x, h, c, eps=1e-5):
    def norm(x, which):
        gain, bias = (parameters.get(f"{kind}_{which}{suffix}") for kind in ("gain", "bias"))
        return plain_norm(x, gain, bias, eps=eps)

    gates = norm(x @ parameters["weight_ih" + suffix].T, "ih")
    i, f, g, o = (gates + norm(h @ parameters["weight_hh" + suffix].T, "hh")).chunk(4, -1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * norm(c, "cell").tanh(), c


def plain_lstm(parameters, x, h, c, eps=1e-5):
    """The output and last state for an input of [steps, ..., features]."""
    directions = ["", "_reverse"] if "weight_ih_l0_reverse" in parameters else [""]
    last = []
    for layer in range(len(h) // len(directions)):
        outputs = []
        for direction in directions:
            state, steps = (h[len(last)], c[len(last)]), []
            for step in x.flip(0) if direction else x:
                state = plain_cell(parameters, f"_l{layer}{direction}", step, *state, eps)
                steps.append(state[0])
            outputs.append(torch.stack(steps[::-1] if direction else steps))
            last.append(state)
        x = torch.cat(outputs, -1)
    return x, *(torch.stack(part) for part in zip(*last))
