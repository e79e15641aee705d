"""Each kernel against the torch backend, on drawn shapes with ragged edges."""

import pytest
import torch

from densenet_efficient.kernels.interface import Filter, Norm, Pending, Statistics, Window
from densenet_efficient.kernels.triton import launch
from densenet_efficient.kernels.triton.backend import DTYPES, TritonBackend
from tests.kernels.triton.cases import SCENARIOS, Draws, compare, convolution
from tests.support import EVERY_ACTIVATION

# A seed's remainders choose the alignment and the number of axes, so each six cover every pair.
drawn = pytest.mark.parametrize(
    ("seed", "dtype"),
    [(seed, DTYPES[seed // 2 % 3 - seed // 6]) for seed in range(12)],
    ids=lambda value: str(value).removeprefix("torch."),
)
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def plain(weight):
    return Filter(weight, (1,) * (weight.dim() - 2))


@pytest.mark.parametrize("activation", EVERY_ACTIVATION, ids=str)
def test_activations_over_their_range(target, activation):
    special = torch.tensor([0, 6, -1, 1, 90, -90, 1e5, -1e5])
    x = torch.cat([torch.linspace(-12, 12, 55), special]).view(1, 1, -1).to(target)
    backend = TritonBackend(1, x.shape[2:], torch.float32, target)
    zero, one, out, sums = x.new_zeros(1), x.new_ones(1), torch.ones_like(x), torch.ones_like(x)
    norm, window = (
        Norm(zero, one, None, None, 0.0, False, activation),
        Window(False, (1,), (1,), (0,)),
    )
    backend.pool_backward(norm, window, out, Pending(sums, x, zero, zero.clone(), zero.clone()))
    backend.pool(x, norm, window, out)
    expected = activation(x), activation.backward(torch.ones_like(x), x)
    torch.testing.assert_close((out, sums), expected, rtol=2e-6, atol=2e-6)


@drawn
@pytest.mark.parametrize("name", SCENARIOS)
def test_matches_torch_backend(target, name, seed, dtype):
    compare(SCENARIOS[name], seed, dtype, target)


@each_dtype
@pytest.mark.parametrize(("seed", "outputs"), [(1, 48), (2, 47), (1, 128), (2, 127), (3, 132)])
def test_each_tiling_of_pointwise_convolutions(target, seed, outputs, dtype):
    compare(convolution(1, outputs, inputs=36), seed, dtype, target, batch=1, shape=[7, 10])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("seed", "width"), [(1, 48), (2, 37), (1, 128), (3, 132)])
def test_a_bottlenecks_narrow_gradient_loses_nothing(target, seed, width, dtype):
    """Back through conv2 and conv1, it gives what float32 sums give."""
    results = []
    for narrow in (False, True):
        draws = Draws(seed, dtype, target, batch=1, shape=[7, 10])
        backend = TritonBackend(1, draws.shape, dtype, target)
        into, inner, grad = (draws.pending(n) for n in (8, width, 4))
        conv1, conv2 = draws.weight(width, 8, [1, 1]), draws.weight(4, width, [3, 3])
        norm1, norm2 = draws.norm(8), draws.norm(width)
        if narrow:
            sums = backend.empty(width, backend.sole_reader_type(conv2)).fill_(torch.nan)
            assert sums.dtype == dtype
            inner = inner._replace(sums=sums, scale=torch.full_like(inner.p, torch.nan))
        grads = backend.conv_backward(norm2, plain(conv2), grad, inner, False, True)
        scaled = inner.sums * inner.scale[:, None, None] if narrow else inner.sums.clone()
        grads += backend.conv_backward(norm1, plain(conv1), inner, into, True, True)
        results.append((scaled, [*grads, into.sums, into.p, into.q]))
    (expected, later), (actual, later_too) = results
    assert torch.equal(actual, expected)
    # A GPU may fuse the scaling with the subtraction, which can turn a rounding the other way.
    for a, b in zip(later_too, later, strict=True):
        assert (a - b).norm() <= torch.finfo(dtype).eps / 8 * b.norm()


@pytest.mark.parametrize("size", [1, 3])
def test_one_channel_at_one_position(target, size):
    compare(convolution(size, 1, 1), 4, torch.float32, target, batch=1, shape=[1, 1])


def test_more_programs_than_the_last_one_reads_at_a_time(target, monkeypatch):
    monkeypatch.setattr(launch, "ASSUMED_MULTIPROCESSORS", 5)
    compare(convolution(3, 4, 4), 1, torch.float32, target, batch=3, shape=[21, 22])


def test_statistics_keep_their_digits_beside_a_large_mean(target):
    x = Draws(0, torch.float32, target).normal(2, 700, 5).movedim(-1, 1) + 1000
    out = Statistics(*x.new_empty(2, 5))
    TritonBackend(2, [700], torch.float32, target).statistics(x, out)
    var, mean = torch.var_mean(x.double(), (0, 2), correction=0)
    torch.testing.assert_close(out.mean.double(), mean, rtol=2e-7, atol=0)
    torch.testing.assert_close(out.var.double(), var, rtol=2e-5, atol=0)


@each_dtype
def test_nan_is_not_lost_in_the_relu(target, dtype):
    """A loss scaler finds overflow by it."""

    def scenario(backend, draws):
        x, norm = draws.buffer(4), draws.norm(4)
        x[0, 1, 2, 2] = torch.nan
        backend.conv(x, norm, plain(draws.weight(4, 4, [1, 1])), out := draws.buffer(4), None)
        window = Window(True, (2, 2), (2, 2), (0, 0))
        backend.pool(x, norm, window, pooled := draws.buffer(4, shape=[2, 2]))
        assert (out.isnan().sum().item(), pooled.isnan().sum().item()) == (4, 1)
        return []

    compare(scenario, 1, dtype, target, batch=1, shape=[4, 4])


@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_rows_past_the_end_cannot_overflow_float16(target):
    """They load as zero, which a constant channel's norm sends far out of range."""

    def scenario(backend, draws):
        into, grad = draws.pending(4), draws.pending(4)
        into.values.fill_(-1000)
        mean, ones = into.mean.fill_(-1000), torch.ones_like(into.mean)
        norm = Norm(mean, ones * 0, ones, ones, 1e-5, True)
        grads = backend.conv_backward(norm, plain(draws.weight(4, 4, [1])), grad, into, False, True)
        grad.sums.zero_()
        assert grads[2].isfinite().all()
        return grads

    compare(scenario, 1, torch.float16, target, batch=1, shape=[5])


def test_offsets_past_two_to_the_31(target):
    """Rows lie so far apart that 32-bit offsets would wrap. Only the pages used are touched."""
    rows, width, stride = 6, 4, 2**29
    if target.type == "cuda" and torch.cuda.mem_get_info()[0] < 16 << 30:
        pytest.skip("needs 16 GiB of free GPU memory")
    draws = Draws(1, torch.float16, target, batch=1, shape=[rows])
    backend = TritonBackend(1, [rows], torch.float16, target)
    norm, window = draws.norm(width), Window(True, (2,), (1,), (0,))
    features, sums = draws.buffer(3 * width), draws.buffer(2 * width, torch.float32)
    weights = [draws.weight(width, width, [size]) for size in (1, 3)]

    def run(features, sums):
        x, y, pooled = features.split(width, 1)
        into, grad = (
            Pending(total, values, norm.mean, *torch.zeros(2, width, device=target))
            for total, values in zip(sums.split(width, 1), (x, y))
        )
        backend.pool(x, norm, window, pooled[..., 1:])
        results = [*backend.pool_backward(norm, window, pooled[..., 1:], into)]
        for weight in weights:
            measured = Statistics(*torch.empty(2, width, device=target))
            backend.conv(x, norm, plain(weight), y, measured)
            results += [
                *measured,
                *backend.conv_backward(norm, plain(weight), grad, into, True, True),
            ]
        backend.finish(into)
        return *results, features, sums

    def spread(x):
        return x.new_empty_strided(x.shape, (1, 1, stride)).copy_(x)

    torch.testing.assert_close(run(spread(features), spread(sums)), run(features, sums))
