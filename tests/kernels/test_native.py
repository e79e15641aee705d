"""Each instruction-set build, primitive by primitive, against the torch backend in float64."""

import contextlib
import copy
import os
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from densenet_efficient import freeze, use_backend
from densenet_efficient.kernels.activations import Activation
from densenet_efficient.kernels.interface import (
    Filter,
    Norm,
    Pending,
    Statistics,
    Window,
    sum_dtype,
)
from densenet_efficient.kernels.native import abi
from densenet_efficient.kernels.native.backend import NativeBackend
from densenet_efficient.kernels.torch_backend import TorchBackend
from tests.support import (
    EVERY_ACTIVATION,
    images,
    needs_native,
    same,
    skipping_zeros,
    small,
    step,
    torch_threads,
)

pytestmark = needs_native
# Relative to a result's largest value.
TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-5, torch.bfloat16: 2e-2}
every_build = pytest.mark.parametrize("build", abi.usable_builds())
every_type = pytest.mark.parametrize("dtype", TOLERANCES)
CPU = torch.device("cpu")


@contextlib.contextmanager
def running(build, threads):
    with torch_threads(threads), mock.patch.dict(os.environ, {abi.BUILD_VARIABLE: build}):
        yield


class Poisoned(NativeBackend):
    """New buffers and scratch are full of NaN, and scratch is no larger than was asked for."""

    def empty(self, channels, dtype):
        return super().empty(channels, dtype).fill_(torch.nan)

    def _call(self, name, *arguments):
        library, job = self._session
        job.scratch, job.scratch_bytes = None, 0
        if wanted := abi.invoke(library, name, job, abi.prepare(arguments)):
            scratch = torch.full((wanted,), 255, dtype=torch.uint8)
            job.scratch, job.scratch_bytes = scratch.data_ptr(), wanted
            assert abi.invoke(library, name, job, abi.prepare(arguments)) == 0


class Bench:
    """Seeded inputs for one backend. Their values are exact in every type.

    Features are multiples of 1/8 and each norm's zero lies between two, so that no rounding can
    move a value across a ReLU or break a tie in a maximum differently.
    """

    def __init__(self, kind, dtype, batch, shape):
        self.kind, self.dtype, self.batch = kind, dtype, batch
        self.backend = self.on(shape)
        self.generator = torch.Generator().manual_seed(0)

    def on(self, shape):
        return self.kind(self.batch, shape, self.dtype, CPU)

    def random(self, *size):
        return (torch.randint(-24, 25, size, generator=self.generator) / 8).to(
            sum_dtype(self.dtype)
        )

    def buffer(self, channels, dtype=None, backend=None, last=False):
        """A slice from the middle of a wider buffer."""
        backend = backend or self.backend
        x = self.random(self.batch, channels + 3, *backend.shape).to(self.dtype)
        buffer = backend.empty(channels + 3, dtype or self.dtype)
        backend.load(x.movedim(1, -1).contiguous().movedim(-1, 1) if last else x, buffer)
        return buffer[:, 1:-2]

    def read(self, buffer, backend=None, last=False):
        backend = backend or self.backend
        size = (self.batch, *backend.shape, buffer.shape[1])
        out = torch.empty(size, dtype=self.dtype).movedim(-1, 1)
        out = out if last else out.contiguous()
        backend.store(buffer, out)
        return out

    def norm(self, channels, affine, batch, activation):
        mean, var = self.random(channels) + 1 / 16, self.random(channels).abs() + 0.5
        weight = self.random(channels)
        bias = weight * self.random(channels) / (var + 0.01).sqrt()
        return Norm(
            mean, var, *((weight, bias) if affine else (None, None)), 0.01, batch, activation
        )

    def pending(self, values):
        channels = values.shape[1]
        sums = self.buffer(channels, sum_dtype(self.dtype))
        return Pending(sums, values, *(self.random(channels) / 4 for _ in range(3)))

    def blank_statistics(self, channels):
        return Statistics(self.random(channels), self.random(channels))


def compare(run, build, dtype, threads, batch, shape):
    expected = run(Bench(TorchBackend, torch.float64, batch, shape))
    with running(build, threads):
        actual = run(Bench(Poisoned, dtype, batch, shape))
    for name, value in expected.items():
        bound = TOLERANCES[dtype] * max(value.abs().max().item(), 1)
        error = (actual[name].double() - value).abs().max().item()
        assert error <= bound, name


@st.composite
def grids(draw):
    axes = draw(st.integers(1, 3))
    shape = tuple(draw(st.integers(1, (300, 30, 10)[axes - 1])) for _ in range(axes))
    return draw(st.sampled_from([1, 2, 3, 7])), draw(st.integers(1, 4)), shape  # threads, batch


channel_counts = st.integers(1, 20) | st.integers(21, 150)
flags = st.tuples(*[st.booleans()] * 5)
# Their bends are at zero or out of reach, where rounding cannot move a value across one.
RELU, SILU = Activation(), Activation("silu")
activations = st.just(RELU) | st.sampled_from(
    [
        SILU,
        Activation("leaky_relu", (0.25,)),
        Activation("elu", (0.5,)),
        Activation("hardtanh", (0.0, 99.0)),
    ]
    + [Activation("gelu", (form,)) for form in ("none", "tanh")]
)
dilations = st.tuples(*[st.sampled_from([1, 1, 1, 2, 4, 11])] * 3)
EVERYTHING = (True,) * 5


@every_build
@every_type
@settings(max_examples=40)
@given(
    grids(),
    channel_counts,
    st.integers(1, 50),
    st.tuples(*[st.sampled_from([3, 3, 1])] * 3),
    flags,
    activations,
    dilations,
)
@example(
    (1, 2, (26, 28)), 70, 7, (3, 3, 3), EVERYTHING, RELU, (1, 1, 1)
)  # several strips, in pairs
@example(
    (2, 3, (21, 23)), 131, 5, (3, 3, 3), EVERYTHING, RELU, (1, 1, 1)
)  # several strips, not in pairs
@example(
    (2, 1, (3, 10, 34)), 5, 3, (3, 3, 3), EVERYTHING, RELU, (1, 1, 1)
)  # halos of several tiles
@example((2, 2, (26, 28)), 9, 7, (3, 3, 3), EVERYTHING, SILU, (5, 1, 1))  # dilated, in pairs
@example(
    (2, 2, (5, 90)), 9, 7, (3, 3, 3), EVERYTHING, SILU, (9, 70, 1)
)  # past a tile and the image
@example(
    (3, 2, (7, 7)), 600, 128, (1, 1, 1), EVERYTHING, RELU, (1, 1, 1)
)  # more parts than one a thread
@example((2, 1, (3, 26, 52)), 5, 3, (3, 3, 3), EVERYTHING, RELU, (1, 1, 1))  # 3 bands, in pairs
@example((3, 2, (3, 25, 27)), 3, 2, (3, 3, 3), EVERYTHING, RELU, (1, 1, 1))  # 3 bands, not in pairs
@example((2, 1, (3, 1500)), 40, 3, (3, 3, 3), EVERYTHING, RELU, (1, 701, 1))  # 7 bands, 2 chunks
@example(
    (2, 1, (3, 6, 8)), 3, 101, (3, 3, 3), (True, True, False, True, True), RELU, (1, 1, 1)
)  # passes
@example((2, 3, (13, 15)), 70, 13, (3, 3, 3), EVERYTHING, RELU, (1, 1, 1))  # squares, cut at edges
@example((7, 2, (20, 70)), 33, 32, (3, 3, 3), (True, True, False, True, False), SILU, (1, 1, 1))
@example((3, 2, (3, 7, 7)), 48, 48, (1, 3, 3), (False,) * 5, RELU, (1, 1, 1))  # squares by slice
@example((2, 2, (5, 7, 9)), 70, 13, (3, 3, 3), EVERYTHING, RELU, (1, 1, 1))  # three slices
@example((3, 2, (5, 8, 8)), 33, 32, (3, 3, 3), (True, True, False, True, False), SILU, (2, 1, 1))
@example((1, 4, (2, 6, 6)), 32, 48, (3, 3, 3), EVERYTHING, RELU, (11, 1, 1))
@example((2, 5, (14, 38)), 70, 13, (3, 3, 3), EVERYTHING, RELU, (1, 1, 1))  # forward by squares
@example((1, 3, (2, 256)), 3, 48, (3, 3, 3), (True, True, False, True, False), SILU, (1, 1, 1))
@example((3, 7, (8, 6, 12)), 9, 8, (1, 3, 3), EVERYTHING, RELU, (1, 1, 1))  # the same, by slice
@example((2, 29, (17, 19)), 33, 5, (1, 1, 1), EVERYTHING, RELU, (1, 1, 1))  # shares in four pieces
@example((2, 29, (17, 19)), 33, 5, (3, 3, 3), EVERYTHING, RELU, (1, 1, 1))
def test_convolution(build, dtype, grid, inputs, outputs, sizes, flags, activation, dilation):
    with skipping_zeros("never"):
        compare(
            convolution(inputs, outputs, sizes, flags, activation, dilation), build, dtype, *grid
        )


@every_build
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@settings(max_examples=40)
@given(grids(), channel_counts, st.integers(1, 50), st.sampled_from([3, 3, 1]), flags)
@example((2, 3, (21, 23)), 131, 32, 3, EVERYTHING)  # several strips and chunks
@example((3, 2, (7, 7)), 600, 128, 1, EVERYTHING)  # more parts than one a thread
@example((1, 2, (30, 31)), 70, 128, 1, EVERYTHING)  # groups that take turns
@example((2, 1, (4, 700)), 65, 17, 3, EVERYTHING)  # gaps between the rows that are read
@example((1, 300, (3, 1)), 5, 160, 3, EVERYTHING)  # the most spare positions, the longest row
@example((2, 2, (9, 9)), 3, 512, 1, (True, True, False, False, False))
def test_convolution_that_skips_zeros(build, dtype, grid, inputs, outputs, size, flags):
    sizes = (1, size, size)[-len(grid[2]) :]
    with skipping_zeros("always"):
        compare(convolution(inputs, outputs, sizes, flags, RELU, (1, 1, 1)), build, dtype, *grid)


def convolution(inputs, outputs, sizes, flags, activation, dilation):
    affine, batch_statistics, add, weight_grad, last = flags

    def run(bench):
        backend, x = bench.backend, bench.buffer(inputs, last=last)
        norm = bench.norm(inputs, affine, batch_statistics, activation)
        weight = bench.random(outputs, inputs, *sizes[: len(backend.shape)])
        weight = weight.movedim(1, -1).contiguous().movedim(-1, 1) if last else weight
        out, statistics = (
            backend.empty(outputs + 1, bench.dtype)[:, 1:],
            bench.blank_statistics(outputs),
        )
        conv = Filter(weight, dilation[: len(backend.shape)])
        backend.conv(x, norm, conv, out, statistics)
        if bench.kind is Poisoned:
            assert not out.transpose(0, 1).flatten(1)[:, bench.read(out)[:, 0].numel() :].any()
        grad, into = bench.pending(bench.buffer(outputs)), bench.pending(x)
        grads = backend.conv_backward(norm, conv, grad, into, add, weight_grad)
        assert (grads[2] is not None) == weight_grad
        named = dict(zip(("norm weight", "norm bias", "weight"), grads[: 2 + weight_grad]))
        # The mean is judged against the spread, since it may be a sum that cancels.
        named["statistics"] = torch.stack([statistics.mean, statistics.var.sqrt()])
        return named | {
            "out": bench.read(out, last=last),
            "sums": bench.read(into.sums),
            "p": into.p,
            "q": into.q,
        }

    return run


@every_build
@every_type
@settings(max_examples=40)
@given(grids(), channel_counts, flags, activations, st.data())
def test_pool(build, dtype, grid, channels, flags, activation, data):
    affine, batch_statistics, maximum, *_ = flags
    size = tuple(data.draw(st.integers(1, min(n, 3))) for n in grid[2])
    stride = tuple(data.draw(st.integers(1, 3)) for _ in size)
    padding = tuple(data.draw(st.integers(0, maximum * n // 2)) for n in size)
    window = Window(maximum, size, stride, padding)
    if maximum and dtype != torch.float64 and activation.kind in ("elu", "silu", "gelu"):
        activation = Activation("leaky_relu", (0.25,))  # where they flatten, rounding makes ties

    def run(bench):
        backend, x = bench.backend, bench.buffer(channels)
        norm, pooled = (
            bench.norm(channels, affine, batch_statistics, activation),
            bench.on(window.pooled(grid[2])),
        )
        out, into = pooled.empty(channels, bench.dtype), bench.pending(x)
        backend.pool(x, norm, window, out)
        weight, bias = backend.pool_backward(
            norm, window, bench.buffer(channels, backend=pooled), into
        )
        named = {"out": bench.read(out, pooled), "sums": bench.read(into.sums)}
        return named | {"weight": weight, "bias": bias, "p": into.p, "q": into.q}

    compare(run, build, dtype, *grid)


@every_build
@every_type
@settings(max_examples=15)
@given(grids(), channel_counts, st.booleans())
def test_statistics_and_finishing(build, dtype, grid, channels, last):
    def run(bench):
        x, statistics = bench.buffer(channels, last=last), bench.blank_statistics(channels)
        bench.backend.statistics(x, statistics)
        grad = bench.pending(x)
        bench.backend.finish(grad)
        return {
            "x": bench.read(x, last=not last),
            "grad": bench.read(grad.sums),
            **statistics._asdict(),
        }

    compare(run, build, dtype, *grid)


@every_build
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("activation", EVERY_ACTIVATION, ids=str)
def test_activations_over_their_range(build, dtype, activation):
    special = torch.tensor([0, 6, -1, 1, 1e-6, -1e-6, 90, -90, 1e5, -1e5, torch.nan])
    x = torch.cat([torch.linspace(-12, 12, 1013), special]).to(dtype).view(1, 1, -1)
    results, window = [], Window(False, (1,), (1,), (0,))
    for kind, real in ((NativeBackend, dtype), (TorchBackend, torch.float64)):
        backend = kind(1, x.shape[2:], real, CPU)
        values, out, grad, sums = (backend.empty(1, real).fill_(1) for _ in range(4))
        zero, one = torch.zeros(1, dtype=real), torch.ones(1, dtype=real)
        norm = Norm(zero, one, None, None, 0.0, False, activation)
        with running(build, 1):
            backend.load(x.to(real), values)
            backend.pool(values, norm, window, out)
            backend.pool_backward(norm, window, grad, Pending(sums, values, zero, zero, zero))
        results.append((out.flatten().double(), sums.flatten()[:-1].double()))
    # In float64 the reference's own slope of GELU's tanh form cancels, to about 1e-14.
    tolerance = 1e-13 if dtype == torch.float64 else 1e-6
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance, equal_nan=True)


@every_build
def test_bfloat16_rounds_as_torch_does(build):
    values = torch.cat([torch.randn(58), torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 3.4e38, -0.0])])
    values = torch.cat([values, torch.tensor([torch.nan, -torch.inf])]).view(1, 1, 64)
    out = torch.empty_like(values, dtype=torch.bfloat16)
    with running(build, 1):
        NativeBackend(1, (64,), torch.bfloat16, CPU).store(values, out)
    torch.testing.assert_close(out, values.bfloat16(), rtol=0, atol=0, equal_nan=True)


@every_build
@pytest.mark.parametrize("threads", [1, 2, 5])
def test_results_repeat_bit_for_bit(build, threads):
    model, x = small(small_inputs=False).float(), images(size=(6, 3, 64, 56)).float()
    with running(build, threads), use_backend("native"):
        first, *others = (step(copy.deepcopy(model), x) for _ in range(3))
    same(others, [first] * 2, 0)


@pytest.mark.parametrize("training", [True, False])
def test_lazily_negated_tensors(training):
    model, x = small(small_inputs=False).train(training), images()
    expected = step(copy.deepcopy(model), x)
    for module in model.features.modules():
        for name, tensor in list(module.named_parameters(recurse=False)):
            setattr(module, name, torch.nn.Parameter((-tensor.detach())._neg_view()))
    hooks = torch.autograd.graph.saved_tensors_hooks(
        lambda t: -t.detach() if t.is_floating_point() else t,
        lambda t: t._neg_view() if t.is_floating_point() else t,
    )
    same(step(model, (-x)._neg_view(), lambda: hooks), expected)


@pytest.mark.parametrize("kind", [torch.tensor, np.uint8, np.int8])
def test_strides_and_dilations_that_are_not_python_ints(kind):
    """torch takes them for integers."""
    model, x = small(small_inputs=False), images()
    expected = step(reference := copy.deepcopy(model), x)
    for conv in model.modules():
        if isinstance(conv, torch.nn.Conv2d):
            for name in ("stride", "padding", "dilation"):
                setattr(conv, name, tuple(map(kind, getattr(conv, name))))
    with use_backend("native"):
        same(step(model, x), expected, 1e-6)
        same(freeze(model.eval())(x), reference.eval()(x), 1e-6)
