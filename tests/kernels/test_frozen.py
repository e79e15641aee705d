"""The stages of a frozen network on each instruction-set build, against torch in float64."""

import os
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st

from densenet_efficient.kernels.native import abi
from densenet_efficient.kernels.native.frozen import DTYPES, Pointwise, Program, Stage, pack
from tests.support import EVERY_ACTIVATION, needs_native, pretending, skipping_zeros

pytestmark = [
    needs_native,
    pytest.mark.parametrize("build", abi.usable_builds()),
    pytest.mark.parametrize("dtype", DTYPES),
]
RELU = EVERY_ACTIVATION[0]


def pointwise(channels, activation):
    """With ReLU it promises few nonzeros, wrongly, which may only cost time."""
    density = 0.1 if activation is RELU else None
    return Pointwise(*torch.randn(2, channels, dtype=torch.float64), activation, density)


def reference(stages, x):
    def through(step, x):
        if step is None:
            return x
        x = (x.movedim(1, -1) * step.scale + step.shift).movedim(-1, 1)
        return step.activation(x) if step.activation else x

    main, axes = x, x.dim() - 2
    for stage in stages:
        x = through(stage.before, x)
        if stage.weight is not None:
            x = getattr(F, f"conv{axes}d")(x, stage.weight, stage.bias, *stage[1:4])
        else:
            x = getattr(F, f"{'max' if stage.maximum else 'avg'}_pool{axes}d")(x, *stage[:3])
        x = through(stage.after, x)
        if not stage.aside:
            main = x = torch.cat([main, x], 1) if stage.appends else x
    return x


def poisoned(library, name, job, prepared):
    scratch = torch.full((abi.invoke(library, name, job, prepared),), 255, dtype=torch.uint8)
    job.scratch, job.scratch_bytes = scratch.data_ptr(), len(scratch)
    assert abi.invoke(library, name, job, prepared) == 0


def compare(build, dtype, threads, stages, x, last):
    expected = reference(stages, x)
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if last else x
    bound = (1e-12 if dtype == torch.float64 else 2e-5) * max(expected.nan_to_num().abs().max(), 1)
    for when in ("never", "always")[: 1 + (dtype == torch.float32)]:
        with mock.patch.dict(os.environ, {abi.BUILD_VARIABLE: build}), skipping_zeros(when):
            program = Program(pack(stages, x.shape[1], dtype), dtype)
        with mock.patch.object(abi, "call", poisoned), pretending(threads):
            actual = program(x.to(dtype), last).double()
        torch.testing.assert_close(actual, expected, rtol=0, atol=bound, equal_nan=True)


def conv(inputs, outputs, size, stride, padding, dilation, **more):
    weight = torch.randn(outputs, inputs, *size, dtype=torch.float64) / inputs**0.5
    return Stage(size, stride, padding, dilation, weight, torch.randn(outputs).double(), **more)


shapes = st.integers(1, 3).flatmap(lambda n: st.tuples(*[st.integers(1, (90, 14, 6)[n - 1])] * n))
counts = st.integers(1, 20) | st.integers(21, 150)
runs = st.tuples(st.sampled_from([1, 2, 3, 8]), st.integers(1, 5), st.booleans())
activations = st.just(RELU) | st.sampled_from([None, *EVERY_ACTIVATION])


@settings(max_examples=30)
@given(runs, shapes, counts, counts, st.integers(0, 150), st.sampled_from([1, 1, 2]), activations)
@example((2, 1, False), (7, 7), 300, 12, 48, 1, RELU)  # a sum in several chunks
@example((1, 1, True), (3, 4, 5), 50, 280, 0, 1, RELU)  # more outputs than one task holds
@example((1, 1, False), (4, 700), 65, 17, 128, 1, RELU)  # gaps between the rows that are read
@example((2, 1, False), (1100, 1), 20, 160, 0, 1, RELU)  # the most spare positions
@example((3, 1, False), (40, 41), 130, 32, 128, 1, RELU)  # several strips
def test_dense_layers(build, dtype, run, shape, inputs, growth, width, dilation, activation):
    threads, batch, last = run
    ones, stages = (1,) * len(shape), []
    wide = (3,) * len(shape), ones, *[(dilation,) * len(shape)] * 2
    for channels in (inputs, inputs + growth):
        before = pointwise(channels, activation)
        if width:
            after, zeros = pointwise(width, activation), (0,) * len(shape)
            stages += [
                conv(channels, width, ones, ones, zeros, ones, before=before, after=after),
                conv(width, growth, *wide, appends=True),
            ]
            stages[-2] = stages[-2]._replace(aside=True)
        else:
            stages.append(conv(channels, growth, *wide, before=before, appends=True))
    compare(build, dtype, threads, stages, torch.randn(batch, inputs, *shape).double(), last)


@settings(max_examples=30)
@given(runs, shapes, st.integers(1, 4) | counts, counts, activations, st.data())
def test_any_convolution(build, dtype, run, shape, inputs, outputs, activation, data):
    threads, batch, last = run
    size, stride, padding, dilation = (
        tuple(data.draw(st.sampled_from(values)) for _ in shape)
        for values in ((3, 1, 2, 7), (1, 2, 3), (1, 0, 3), (1, 2))
    )
    shape = [n + (k - 1) * d for n, k, d in zip(shape, size, dilation)]
    inputs = min(inputs, 3000 // torch.Size(size).numel())
    stage = conv(inputs, outputs, size, stride, padding, dilation)
    stage = stage._replace(after=pointwise(outputs, activation))
    compare(build, dtype, threads, [stage], torch.randn(batch, inputs, *shape).double(), last)


@settings(max_examples=20)
@given(runs, shapes, counts, st.booleans(), activations, st.data())
def test_pools(build, dtype, run, shape, channels, maximum, activation, data):
    threads, batch, last = run
    size = tuple(data.draw(st.integers(1, min(n, 3))) for n in shape)
    stride = tuple(data.draw(st.integers(1, 3)) for _ in shape)
    padding = tuple(data.draw(st.integers(0, maximum * n // 2)) for n in size)
    stage = Stage(size, stride, padding, (1,) * len(shape), maximum=maximum)
    x = torch.randn(batch, channels, *shape).double()
    x.view(-1)[::17] = torch.nan
    compare(
        build, dtype, threads, [stage._replace(before=pointwise(channels, activation))], x, last
    )


def test_a_nan_reaches_only_the_outputs_that_read_it(build, dtype):
    x = torch.randn(2, 16, 6, 7).double()
    x[0, 3, 2, 3] = x[1, 0, 5, 0] = torch.nan
    stage = conv(16, 5, (3, 3), (1, 1), (1, 1), (1, 1), after=pointwise(5, RELU))
    compare(build, dtype, 2, [stage], x, False)
    compare(build, dtype, 2, [stage._replace(before=pointwise(16, RELU))], x, False)
