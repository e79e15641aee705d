"""Drawn arguments for the primitives, and their comparison with the torch backend on the CPU."""

import math
import random

import torch

from densenet_efficient.kernels.activations import Activation
from densenet_efficient.kernels.interface import Filter, Norm, Pending, Statistics, Window
from densenet_efficient.kernels.torch_backend import TorchBackend
from densenet_efficient.kernels.triton.backend import TritonBackend
from tests.support import EVERY_ACTIVATION

# Shares of a result's largest value: a few roundings of each type.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 2 * 2**-10, torch.bfloat16: 2 * 2**-7}


class Draws:
    """The same seed gives the same tensors on any device.

    Features are multiples of 1/8 and every ReLU bends halfway between two of those. So rounding
    cannot move a value across a bend, and a maximum has exact ties but no near ones.
    """

    def __init__(self, seed, dtype, device, batch=None, shape=None):
        self.random, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.dtype, self.device = dtype, torch.device(device)
        self.unit = 4 if seed % 2 else 1  # odd seeds allow vector loads
        axes = 1 + seed % 3
        self.batch = batch or self.random.randint(1, 3)
        self.shape = shape or [self.random.randint(3, (70, 9, 4)[axes - 1]) for _ in range(axes)]
        self.buffers, self.activation = [], Activation()

    def flag(self):
        return self.random.random() < 0.5

    def width(self, most):
        return self.unit * self.random.randint(1, most // self.unit)

    def normal(self, *size):
        return torch.randn(size, generator=self.generator).to(self.device)

    def buffer(self, width, dtype=None, shape=None):
        """Some channels of a wider buffer, all of which `compare` checks."""
        before, after = (self.unit * self.random.randint(0, 2) for _ in range(2))
        values = self.normal(self.batch, *(shape or self.shape), before + width + after)
        whole = (values * 8).round().div(8).to(dtype or self.dtype).movedim(-1, 1)
        self.buffers.append(whole)
        return whole[:, before : before + width]

    def between(self, width):
        return ((self.normal(width) * 4).round() + 0.5) / 8

    def norm(self, width):
        mean, var, eps = self.between(width), self.normal(width).square() + 0.3, 0.05
        weight = self.normal(width)
        weight += weight.sign() / 2
        bias = weight * (var + eps).rsqrt() * (mean - self.between(width))
        if width > 2:
            weight[0] = 0
        affine = self.random.choice([(weight, bias)] * 3 + [(weight, None), (None, None)])
        return Norm(mean, var, *affine, eps, self.random.random() < 0.7, self.activation)

    def pending(self, width):
        buffers = self.buffer(width, torch.float32), self.buffer(width)
        return Pending(*buffers, *self.normal(3, width) / 4)

    def weight(self, outputs, inputs, sizes):
        weight = self.normal(outputs, *sizes, inputs).movedim(-1, 1)
        weight = (weight / math.sqrt(weight[0].numel())).to(self.dtype)
        weight = weight.contiguous() if self.flag() else weight
        return weight.float() if self.flag() else weight


def statistics(backend, draws):
    x = draws.buffer(draws.width(70))
    out = Statistics(*draws.normal(2, x.shape[1]))
    backend.statistics(x, out)
    return out


def finish(backend, draws):
    backend.finish(draws.pending(draws.width(70)))
    return []


def convolution(size, outputs=None, inputs=None):
    """A scenario that runs one convolution forward and then backward."""

    def scenario(backend, draws):
        reads, writes = inputs or draws.width(72), outputs or draws.width(72 if size == 1 else 20)
        sizes = [size, *(draws.random.choice([1, size, size]) for _ in draws.shape[1:])]
        norm, weight = draws.norm(reads), draws.weight(writes, reads, sizes)
        into, grad = draws.pending(reads), draws.pending(writes)
        measured = Statistics(*draws.normal(2, writes)) if draws.random.random() < 0.7 else None
        conv = Filter(weight, tuple(draws.random.choice([1, 1, 2]) for _ in sizes))
        backend.conv(into.values, norm, conv, draws.buffer(writes), measured)
        add, weight_grad = draws.flag(), draws.random.random() < 0.8
        if not add:
            into.sums.fill_(torch.nan)
        grads = backend.conv_backward(norm, conv, grad, into, add, weight_grad)
        assert grads[2] is None or grads[2].stride() == torch.empty_like(weight).stride()
        grad.sums.zero_()  # a backend may spoil it
        return *grads, into.p, into.q, *(measured or ())

    return scenario


def pooling(maximum):
    def scenario(backend, draws):
        size = tuple(draws.random.randint(1, 3) for _ in draws.shape)
        stride = tuple(draws.random.randint(1, 3) for _ in draws.shape)
        padding = tuple(draws.random.randint(0, n // 2 * maximum) for n in size)
        window, width = Window(maximum, size, stride, padding), draws.width(36)
        norm, into = draws.norm(width), draws.pending(width)
        out, grad = (draws.buffer(width, shape=window.pooled(draws.shape)) for _ in range(2))
        backend.pool(into.values, norm, window, out)
        into.sums.fill_(torch.nan)
        return *backend.pool_backward(norm, window, grad, into), into.p, into.q

    return scenario


def activated(scenario, activations):
    def run(backend, draws):
        draws.activation = draws.random.choice(activations)
        return scenario(backend, draws)

    return run


OTHERS = [
    activation for activation in EVERY_ACTIVATION if activation.kind not in ("relu", "hardtanh")
]
SCENARIOS = {
    "statistics": statistics,
    "finish": finish,
    "pointwise": convolution(1),
    "spatial": convolution(3),
    "average": pooling(False),
    "maximum": pooling(True),
    "leaky maximum": activated(pooling(True), [Activation("leaky_relu", (0.25,))]),
    "pointwise, other activations": activated(convolution(1), OTHERS),
    "spatial, other activations": activated(convolution(3), OTHERS),
}


def compare(scenario, seed, dtype, device, tolerance=0, **sizes):
    """`scenario(backend, draws)` must return, and leave in every buffer, the same on both."""
    results = []
    for kind, place in ((TorchBackend, "cpu"), (TritonBackend, device)):
        draws = Draws(seed, dtype, place, **sizes)
        returned = scenario(kind(draws.batch, draws.shape, dtype, draws.device), draws)
        results.append([*returned, *draws.buffers])
    for index, (expected, actual) in enumerate(zip(*results, strict=True)):
        if expected is None:
            assert actual is None
            continue
        largest = expected.nan_to_num(0, 0, 0).abs().max().item()
        torch.testing.assert_close(
            actual.cpu(),
            expected,
            rtol=0,
            atol=max(TOLERANCES[dtype], tolerance) * largest,
            equal_nan=True,
            msg=lambda text, index=index: f"result {index}: {text}",
        )
