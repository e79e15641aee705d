import itertools
from unittest import mock

import pytest
import torch
from torch import nn
from torch.autograd import gradcheck, gradgradcheck
from torch.func import functional_call, jacfwd, jacrev

from densenet_efficient import measure_memory
from densenet_efficient.kernels.native import abi
from densenet_efficient.nn import LayerNorm, LayerNorm2d
from tests.nn.support import (
    assert_near,
    derivatives,
    engine,
    plain_norm,
    randn,
    shaken,
    widened,
)

AFFINE = [{}, {"bias": False}, {"elementwise_affine": False}]
SMALL = [(LayerNorm, (2, 3), (2, 2, 3)), (LayerNorm2d, 3, (2, 3, 2, 1))]


def reference(module, x, *parameters):
    if isinstance(module, LayerNorm2d):
        return plain_norm(x, *(p[:, None, None] for p in parameters), axes=(1,), eps=module.eps)
    axes = tuple(range(-len(module.normalized_shape), 0))
    return plain_norm(x, *parameters, axes=axes, eps=module.eps)


def compare(module, x, order=2, tolerance=1e-10):
    inputs = [x, *module.parameters()]
    copies = widened(inputs)
    expected = derivatives([reference(module, *copies)], copies, order)
    assert_near(derivatives([module(x)], inputs, order), expected, tolerance)


def as_function(module):
    names = [name for name, _ in module.named_parameters()]
    return lambda x, *values: functional_call(module, dict(zip(names, values)), x)


@pytest.mark.parametrize("options", AFFINE)
@pytest.mark.parametrize("width", [1, 3, 8, 16, 37, 2100])
def test_two_derivatives_match_the_reference(every_build, width, options):
    module = shaken(LayerNorm(width, eps=1e-2, dtype=torch.float64, **options))
    compare(module, randn(5, width))


@pytest.mark.parametrize(
    ("shape", "size"), [(6, (6,)), (6, (2, 3, 6)), ((3, 5), (4, 3, 5)), ((2, 3, 4), (2, 3, 4))]
)
def test_any_number_of_axes(each_backend, shape, size):
    compare(shaken(LayerNorm(shape, dtype=torch.float64)), randn(*size), order=3)


@pytest.mark.parametrize("options", AFFINE)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_2d_normalises_the_channels(each_backend, layout, options):
    module = shaken(LayerNorm2d(7, dtype=torch.float64, **options))
    x = randn(2, 7, 7, 7).contiguous(memory_format=layout)
    compare(module, x, order=3)
    assert module(x).is_contiguous(memory_format=torch.channels_last)
    with torch.no_grad():
        assert_near([module(x)], [reference(module, x, *module.parameters())])


def second_derivatives(function, inputs, g, cotangents):
    first = torch.autograd.grad(function(*inputs), inputs, g, create_graph=True)
    used, given = zip(*[(t, c.to(t.dtype)) for t, c in zip(first, cotangents) if c is not None])
    return torch.autograd.grad(used, [g, *inputs[:2]], given, materialize_grads=True)


@pytest.mark.parametrize(
    ("dtype", "weight_dtype", "tolerance"),
    [
        (torch.float32, torch.float32, 3e-6),
        (torch.bfloat16, torch.float32, 4e-3),
        (torch.bfloat16, torch.bfloat16, 4e-3),
    ],
)
@pytest.mark.parametrize("size", [(3, 5), (2500, 43), (9, 5000)])
def test_lower_precision_rounds_once(every_build, size, dtype, weight_dtype, tolerance):
    module = shaken(LayerNorm(size[1], dtype=weight_dtype))
    x, g, u = (randn(*size, dtype=dtype) for _ in range(3))
    inputs, cotangents = [x, *module.parameters()], [u, *randn(2, size[1], dtype=weight_dtype)]
    with engine(every_build, threads=3):
        actual = second_derivatives(as_function(module), inputs, g, cotangents)
        again = second_derivatives(as_function(module), inputs, g, cotangents)
    expected = second_derivatives(plain_norm, widened(inputs), *widened([g]), cotangents)
    assert_near(actual, expected, tolerance)
    assert all(map(torch.equal, actual, again))


def test_float16_takes_torch_operations(monkeypatch):
    monkeypatch.delenv("DENSENET_EFFICIENT_BACKEND", raising=False)
    compare(shaken(LayerNorm(32, dtype=torch.float16)), randn(4, 32, dtype=torch.float16), 2, 1e-2)


def test_a_large_mean_costs_only_the_rounding_of_the_input(every_build):
    x, g, u = randn(8, 300, dtype=torch.float32) + 1000, *randn(2, 8, 300, dtype=torch.float32)
    module = shaken(LayerNorm(300))
    inputs = [x, *module.parameters()]
    expected = second_derivatives(plain_norm, widened(inputs), *widened([g]), [u])
    assert_near(second_derivatives(as_function(module), inputs, g, [u]), expected, 5e-4)


@pytest.mark.parametrize("used", list(itertools.product([True, False], repeat=3))[:-1])
def test_a_penalty_on_any_of_the_gradients(each_backend, used):
    module = shaken(LayerNorm(9, dtype=torch.float64))
    inputs, g = [randn(4, 9), *module.parameters()], randn(4, 9)
    cotangents = [torch.randn_like(t) if use else None for t, use in zip(inputs, used)]
    assert_near(
        second_derivatives(as_function(module), inputs, g, cotangents),
        second_derivatives(plain_norm, inputs, g, cotangents),
    )


@pytest.mark.parametrize("trained", list(itertools.product([True, False], repeat=3))[:-1])
def test_any_of_the_inputs_frozen(each_backend, trained):
    inputs = [t.requires_grad_(on) for t, on in zip([randn(4, 9), randn(9), randn(9)], trained)]
    function, wanted = as_function(LayerNorm(9)), [t for t in inputs if t.requires_grad]
    expected = derivatives([plain_norm(*inputs)], wanted, 3)
    assert_near(derivatives([function(*inputs)], wanted, 3), expected)


def test_strided_tensors_and_untouched_gradients(each_backend):
    inputs, g = [randn(6, 4).T, randn(12)[::2], randn(6)], randn(1, 6).expand(4, 6)
    cotangents = [randn(4, 12)[:, ::2], randn(1).expand(6), torch._neg_view(randn(6))]
    before = [t.clone() for t in (g, *cotangents)]
    assert_near(
        second_derivatives(as_function(LayerNorm(6)), inputs, g, cotangents),
        second_derivatives(plain_norm, inputs, g, cotangents),
    )
    assert all(map(torch.equal, before, (g, *cotangents)))


@pytest.mark.parametrize(("kind", "shape", "size"), SMALL)
def test_gradcheck(each_backend, kind, shape, size):
    module = shaken(kind(shape, dtype=torch.float64))
    function, inputs = as_function(module), (randn(*size), *module.parameters())
    assert gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, check_batched_grad=True)


@pytest.mark.parametrize(("kind", "shape", "size"), SMALL)
def test_used_twice_with_an_in_place_relu(each_backend, kind, shape, size):
    module = shaken(kind(shape, dtype=torch.float64))
    inputs = [randn(*size), *module.parameters()]
    expected = reference(module, reference(module, *inputs).relu(), *inputs[1:])
    actual = module(module(inputs[0]).relu_())
    assert not actual._is_view()
    assert_near(derivatives([actual], inputs, 3), derivatives([expected], inputs, 3), 1e-8)


@pytest.mark.parametrize(("outer", "inner"), list(itertools.product([jacrev, jacfwd], repeat=2)))
def test_hessians_by_torch_func(outer, inner):
    module, x = LayerNorm(5, dtype=torch.float64), randn(2, 5)
    expected = jacrev(jacrev(lambda x: plain_norm(x).sin().sum()))(x)
    assert_near([outer(inner(lambda x: module(x).sin().sum()))(x)], [expected])


@pytest.mark.parametrize("options", AFFINE)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
def test_first_order_is_torchs_bit_for_bit(options, dtype, autocast):
    stock, ours = shaken(nn.LayerNorm((3, 8), **options)), LayerNorm((3, 8), **options)
    ours.load_state_dict(stock.state_dict())
    x = randn(5, 3, 8, dtype=dtype)
    with torch.autocast("cpu", enabled=autocast):
        results = [derivatives([m(x)], [x, *m.parameters()], 1) for m in (ours, stock)]
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(("kind", "shape", "size"), SMALL)
def test_double_backward_inside_autocast(each_backend, kind, shape, size):
    module, x = shaken(kind(shape, eps=0.1)), randn(*size, dtype=torch.float32)
    with torch.autocast("cpu"):
        compare(module, x, 2, 1e-5)


def test_a_gradient_with_no_memory_behind_it(each_backend):
    """`sgn` hands back such a tensor of zeros."""
    x = randn(3, 4)
    out = LayerNorm(4, dtype=torch.float64)(x)
    (grad,) = torch.autograd.grad(out.sin().sum(), x, create_graph=True)
    assert not torch.autograd.grad(grad.sgn().sum(), x)[0].any()


def test_an_empty_batch():
    module, x = LayerNorm(4), torch.zeros(0, 4, requires_grad=True)
    module(x).sum().backward()
    assert x.grad.shape == (0, 4)
    assert not module.weight.grad.any()


def test_changing_the_input_before_backward_raises():
    x = randn(2, 4).clone()
    out = LayerNorm(4, dtype=torch.float64)(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize(
    ("module", "size", "message"),
    [
        (LayerNorm(4), (4, 3), r"ends in its normalized_shape \(4,\).*size \(4, 3\)"),
        (LayerNorm((2, 4)), (4,), r"normalized_shape \(2, 4\)"),
        (LayerNorm2d(4), (1, 3, 4, 4), r"\(4,\) as the channels.*size \(1, 3, 4, 4\)"),
        (LayerNorm2d(4), (4, 4, 4), "batch, channels, height, width"),
    ],
)
def test_wrong_shapes(module, size, message):
    with pytest.raises(RuntimeError, match=message):
        module(torch.zeros(size))


@pytest.mark.skipif(not abi.usable_builds(), reason="the native backend is not built")
@pytest.mark.parametrize(("forward", "calls"), [("portable", 1), ("torch", 0)])
def test_backward_uses_forwards_backend(forward, calls):
    x = randn(2, 4)
    with engine(forward):
        out = LayerNorm(4, dtype=torch.float64)(x)
    spy = mock.patch.object(abi, "library", wraps=abi.library)
    with engine("torch" if calls else "portable"), spy as library:
        derivatives([out], [x], 2)
    assert library.call_count == calls


def test_double_backward_memory(each_backend):
    ours, stock = LayerNorm(256), nn.LayerNorm(256)
    x, g = (randn(1024, 256, dtype=torch.float32) for _ in range(2))

    def peak(module):
        def step():
            (grad,) = torch.autograd.grad(module(x), x, g, create_graph=True)
            torch.autograd.grad(grad, [x, g, module.weight], grad.detach())

        return measure_memory(step)

    assert peak(ours) <= 0.6 * peak(stock)
    assert peak(ours) <= (4.1 if each_backend == "torch" else 3.1) * x.nbytes
