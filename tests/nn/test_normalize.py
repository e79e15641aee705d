import math

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

from densenet_efficient import measure_memory
from densenet_efficient.nn import L2Normalize, Normalize
from tests.nn.support import BACKENDS, assert_near, derivatives, engine, randn, widened

POWERS = [1, 1.5, 2, 3, 7.5, math.inf]


def plain(x, p, dim, eps=1e-12):
    if p == math.inf:
        return x / x.abs().amax(dim, keepdim=True).clamp_min(eps)
    return x / x.abs().pow(p).sum(dim, keepdim=True).pow(1 / p).clamp_min(eps)


@pytest.mark.parametrize("p", POWERS)
@pytest.mark.parametrize(
    ("size", "dim"), [((7,), 0), ((7,), -1), ((4, 7), 1), ((4, 7), 0), ((2, 5, 3, 4), 1)]
)
def test_three_derivatives_match_the_reference(each_backend, p, size, dim):
    x = randn(*size)
    actual = derivatives([Normalize(p, dim)(x)], [x], 3)
    assert_near(actual, derivatives([plain(x, p, dim)], [x], 3), 1e-8)


@pytest.mark.parametrize("p", POWERS)
@pytest.mark.parametrize("eps", [1e-12, 0.5])
def test_zero_rows_zero_entries_and_ties_match_torch(each_backend, p, eps):
    rows = [[0, 0, 0], [1e-14, 0, -2e-14], [0.1, -0.2, 0.1], [3, -3, 1], [0, 2, -1], [5, 5, 5]]
    x, g = torch.tensor(rows, dtype=torch.float64, requires_grad=True), randn(6, 3)
    ours, stock = Normalize(p, eps=eps)(x), F.normalize(x, p, eps=eps)
    torch.testing.assert_close(ours, stock, rtol=1e-15, atol=0)
    for create_graph in (False, True):
        options = {"create_graph": create_graph, "retain_graph": True}
        torch.testing.assert_close(
            *(torch.autograd.grad(y, x, g, **options) for y in (ours, stock))
        )


@pytest.mark.parametrize("p", POWERS)
def test_a_zero_row_has_no_curvature(p):
    x = torch.zeros(2, 3, dtype=torch.float64, requires_grad=True)
    (grad,) = torch.autograd.grad(Normalize(p)(x), x, randn(2, 3), create_graph=True)
    assert torch.equal(torch.autograd.grad(grad.sum(), x)[0], torch.zeros_like(x))


@pytest.mark.parametrize("p", POWERS)
def test_a_gradient_penalty_after_a_relu(p):
    x = torch.tensor([[2.0, 1.0, -1.0, 0.5]], dtype=torch.float64, requires_grad=True)
    expected = F.pad(plain(x[:, [0, 1, 3]], p, 1), (0, 1))[:, [0, 1, 3, 2]]
    assert_near(*(derivatives([y], [x], 2) for y in (Normalize(p)(x.relu()), expected)))


def test_a_norm_that_underflows_gives_torchs_gradient():
    x = torch.full((1, 3), 1e-3, requires_grad=True)
    grads = [torch.autograd.grad(y.sum(), x) for y in (Normalize(50)(x), F.normalize(x, 50))]
    torch.testing.assert_close(*grads)


def test_the_maximum_norm_tells_a_peak_from_its_nearest_float():
    peak = torch.rand(1000, 1) + 0.5
    x = torch.cat([peak, peak.nextafter(torch.zeros(()))], 1).requires_grad_()
    outputs = Normalize(math.inf)(x), F.normalize(x, math.inf)
    assert_near(*(derivatives([y], [x], 1) for y in outputs), 1e-6)


@pytest.mark.parametrize("p", POWERS)
@pytest.mark.parametrize("dim", [1, 2])
def test_gradcheck(each_backend, p, dim):
    module, x = Normalize(p, dim), randn(2, 4, 2)
    assert gradcheck(module, x, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(module, x, check_fwd_over_rev=True, check_batched_grad=True)


@pytest.mark.parametrize("p", POWERS)
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 1e-2), (torch.float16, 2e-3)]
)
@pytest.mark.parametrize("autocast", [False, True])
def test_lower_precision(each_backend, p, dtype, tolerance, autocast):
    x = randn(3, 16, 4, 4, dtype=dtype).contiguous(memory_format=torch.channels_last)
    with torch.autocast("cpu", enabled=autocast):
        actual = derivatives([Normalize(p)(x)], [x], 1)
        assert actual[0].dtype == F.normalize(x, p).dtype
    assert actual[0].stride() == x.stride()
    copies = widened([x])
    assert_near(actual, derivatives([plain(*copies, p, 1)], copies, 1), tolerance)


def test_a_zero_row_stays_zero_in_float16():
    assert not L2Normalize()(torch.zeros(2, 3, dtype=torch.float16)).any()


@pytest.mark.parametrize("how", ["compile", "vmap"])
def test_a_zero_row_stays_zero_in_float16_on_stock_operators(how):
    module = L2Normalize(-1)
    run = torch.vmap(module) if how == "vmap" else torch.compile(module, backend="eager")
    x = torch.tensor([[0, 0], [3, 4]], dtype=torch.float16)
    torch.testing.assert_close(run(x), x.new_tensor([[0, 0], [0.6, 0.8]]), rtol=0, atol=0)


@pytest.mark.parametrize(("first", "again"), [BACKENDS, BACKENDS[::-1]] if BACKENDS[1:] else [])
def test_a_checkpoint_repeated_on_the_other_backend(first, again):
    x, g = randn(3, 8, dtype=torch.bfloat16), randn(3, 8, dtype=torch.bfloat16)
    with engine(first):
        y = checkpoint(L2Normalize(), x, use_reentrant=False)
    with engine(again):
        actual = torch.autograd.grad(y, x, g)
    copies = widened([x])
    assert_near(actual, torch.autograd.grad(plain(*copies, 2, 1), copies, g.double()), 1e-2)


def test_l2_is_the_euclidean_case():
    x = randn(3, 4)
    assert_near([L2Normalize()(x)], [F.normalize(x)], 1e-15)
    assert_near([L2Normalize(0, 2.0)(x)], [F.normalize(x, dim=0, eps=2.0)], 1e-15)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float64, 1e-13), (torch.float32, 2e-6), (torch.bfloat16, 2e-2)]
)
@pytest.mark.parametrize("size", [(3, 1), (5, 16), (2, 37, 3, 2), (1, 5, 1, 3), (23, 2100)])
def test_l2_along_the_innermost_axis(every_build, size, dtype, tolerance):
    x = randn(size[0], *size[2:], size[1], dtype=dtype).movedim(-1, 1)
    g, (copy,) = 10 * randn(*size, dtype=dtype).detach(), widened([x])
    with engine(every_build, threads=3):
        y = L2Normalize()(x)
        actual = [y * size[1] ** 0.5, *torch.autograd.grad(y, x, g)]
    y = plain(copy, 2, 1)
    assert_near(actual, [y * size[1] ** 0.5, *torch.autograd.grad(y, copy, g.double())], tolerance)


def test_a_nan_fills_its_own_row(every_build):
    x = torch.tensor([[1.0, math.nan], [3.0, 4.0]], requires_grad=True)
    results = (derivatives([y], [x], 1) for y in (L2Normalize()(x), F.normalize(x)))
    torch.testing.assert_close(*results, equal_nan=True)


def test_a_gradient_with_no_memory_behind_it(each_backend):
    x = randn(2, 3)
    assert not torch.autograd.grad(L2Normalize()(x).sgn().sum(), x)[0].any()


@pytest.mark.parametrize("p", POWERS)
def test_keeps_only_the_output_and_the_norms(p):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        out = Normalize(p)(randn(5, 8))
    assert [t.shape for t in saved] == [(5, 8), (5, 1)]
    assert saved[0].data_ptr() == out.data_ptr()


def test_backward_allocates_one_tensor_and_spares_the_gradient(each_backend):
    x, g = randn(256, 256), torch.ones(256, 256, dtype=torch.float64)
    assert measure_memory(lambda: L2Normalize()(x).backward(g)) < 2.1 * x.nbytes
    assert g.eq(1).all()


def test_changing_the_output_before_backward_raises():
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        L2Normalize()(randn(2, 3)).mul_(2).sum().backward()


@pytest.mark.parametrize(
    "options", [{"p": 0.5}, {"p": math.nan}, {"p": "fro"}, {"dim": (1, 2)}, {"eps": -1.0}]
)
def test_wrong_arguments(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        Normalize(**options)


def test_a_missing_axis():
    with pytest.raises(ValueError, match=r"dim=1.*size \(3,\).*dim=-1 for a single vector"):
        L2Normalize()(torch.ones(3))
    with pytest.raises(ValueError, match=r"dim=-3.*size \(2, 3\)"):
        Normalize(dim=-3)(torch.ones(2, 3))
