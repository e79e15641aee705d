"""Skipping ReLU's zeros and flushing denormals, as a user of a block or of `freeze` sees them."""

import copy
import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from densenet_efficient import DenseBlock, freeze
from densenet_efficient.kernels.native import abi
from tests.support import needs_native, pretending, skipping_zeros, torch_threads

pytestmark = needs_native
SKIPPING_BUILDS = [build for build in abi.usable_builds() if build.startswith("avx")]


@pytest.fixture(params=SKIPPING_BUILDS)
def build(request):
    with mock.patch.dict(os.environ, {abi.BUILD_VARIABLE: request.param}):
        yield


def block_with(bias, efficient=True):
    """A bias of -1 leaves a sixth of the activations nonzero, and one of 3 nearly all."""
    torch.manual_seed(0)
    block = DenseBlock(2, 96, 4, 32, 0.0, efficient=efficient)
    for name, parameter in block.named_parameters():
        if name.endswith(("norm1.bias", "norm2.bias")):
            parameter.data.fill_(bias)
    return block


def inputs():
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(4, channels, 14, 14, generator=generator) for channels in (96, 160)]


def results(block, x, grad):
    """The output and all gradients of a training step, and the output of the frozen block."""
    frozen, block, x = freeze(block)(x), copy.deepcopy(block), x.clone().requires_grad_()
    out = block(x)
    return [frozen, out.detach(), *torch.autograd.grad(out, [x, *block.parameters()], grad)]


def stock_results(bias, x, grad, change=lambda block: None):
    block, x = block_with(bias, efficient=False).to(x.dtype), x.clone().requires_grad_()
    change(block)
    frozen, out = block.eval()(x).detach(), block.train()(x)
    return [frozen, out.detach(), *torch.autograd.grad(out, [x, *block.parameters()], grad)]


@pytest.mark.parametrize("bias, chosen, other", [(-1, "always", "never"), (3, "never", "always")])
def test_zeros_are_skipped_only_where_they_are_many(build, bias, chosen, other):
    block, (x, grad), found = block_with(bias), inputs(), {}
    for when in ("where it pays", chosen, other):
        with skipping_zeros(when), torch_threads(2):
            found[when] = results(block, x, grad)
    assert all(map(torch.equal, found["where it pays"], found[chosen]))
    # The two ways add in different orders, which shows that each of them ran.
    assert not any(map(torch.equal, found["where it pays"][:3], found[other][:3]))


def test_the_error_is_within_twice_that_of_stock_float32(build):
    x, grad = inputs()
    exact = stock_results(-0.5, x.double(), grad.double())
    with skipping_zeros("always"):
        ours = results(block_with(-0.5), x, grad)
    for own, stock, value in zip(ours, stock_results(-0.5, x, grad), exact, strict=True):
        assert (own - value).norm() <= 2 * (stock - value).norm()


@pytest.mark.parametrize("threads", [2, 5])
def test_results_repeat_bit_for_bit(build, threads):
    block, (x, grad) = block_with(-1), inputs()
    with skipping_zeros("always"):
        alone = freeze(block)(x[:1])
        with torch_threads(threads):
            first, second = (results(block, x, grad) for _ in range(2))
    assert all(map(torch.equal, first, second))
    with pretending(threads):
        assert torch.equal(first[0][:1], alone)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("where", ["input", "conv1", "conv2", "gradient"])
def test_what_is_not_finite_shows_even_if_it_meets_only_zeros(build, where, value):
    x, grad = inputs()

    def change(block):
        layer = block.denselayer2
        layer.norm1.bias.data[5] = layer.norm2.bias.data[5] = -100  # always zero
        if where.startswith("conv"):
            getattr(layer, where).weight.data[3, 5] = value

    if where in ("input", "gradient"):
        (x if where == "input" else grad)[1, -1, 4, 4] = value
    change(block := block_with(-1))
    expected = stock_results(-1, x, grad, change)
    assert not all(stock.isfinite().all() for stock in expected)
    with skipping_zeros("always"):
        ours = results(block, x, grad)
    for own, stock in zip(ours, expected, strict=True):
        assert not (own.isfinite() & ~stock.isfinite()).any()
    assert torch.equal(ours[1].isfinite(), expected[1].isfinite())


@pytest.mark.parametrize("dtype, flushed", [(torch.float32, True), (torch.float64, False)])
def test_denormal_weights_count_as_zero_in_float32_on_every_thread(dtype, flushed):
    block, (x, grad) = block_with(0).to(dtype), inputs()
    denormal = torch.finfo(dtype).tiny / 4
    block.denselayer2.conv2.weight.data.fill_(denormal)
    with torch_threads(2):
        frozen, out, *_ = results(block, x.to(dtype), grad.to(dtype))
        assert frozen[:, -32:].any() != flushed and out[:, -32:].any() != flushed
        # Large enough to be shared among the threads, which must have their own mode back.
        assert (torch.full((1 << 18,), denormal, dtype=dtype) * 2).all()


@pytest.mark.parametrize("users_mode", [False, True])
def test_threads_that_a_kernel_starts_get_the_users_mode(users_mode):
    frozen, (x, _) = freeze(block_with(0)), inputs()
    denormals = torch.full((1 << 18,), torch.finfo().tiny / 4)

    def follows_the_user():
        flushes = torch.set_flush_denormal(users_mode) and users_mode
        frozen(x)  # each Python thread has its own pool, which its first parallel loop starts
        return (((denormals * 2).view(torch.int32) == 0) == flushes).all()

    with torch_threads(2), ThreadPoolExecutor(1) as pool:
        frozen(x)
        assert pool.submit(follows_the_user).result()
