"""What a kernel that reads memory would miss, or would hide from others."""

from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from densenet_efficient.kernels.native import abi
from densenet_efficient.nn import L2Normalize, LayerNorm, LayerNorm2d, LayerNormLSTM
from tests.nn.support import assert_near, derivatives, randn, shaken
from tests.support import needs_native

LAYERS = {
    "LayerNorm": (lambda: LayerNorm(6), (4, 6)),
    "LayerNorm2d": (lambda: LayerNorm2d(6), (2, 6, 1, 1)),
    "L2Normalize": (L2Normalize, (4, 6)),
    "LayerNormLSTM": (lambda: LayerNormLSTM(6, 3), (4, 2, 6)),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("order", [1, 2])
def test_lazily_negated_parameters_inputs_and_gradients(each_backend, name, order):
    def results(store):
        torch.manual_seed(0)
        make, size = LAYERS[name]
        layer = shaken(make().double())
        for key, value in list(layer.named_parameters()):
            setattr(layer, key, torch.nn.Parameter(store(value.detach())))
        x = store(torch.randn(size).double()).requires_grad_()
        if isinstance(layer, LayerNormLSTM):
            out, state = layer(x, [store(torch.randn(1, 2, 3).double()) for _ in range(2)])
            outputs = [out, *state]
        else:
            outputs = [layer(x)]
        found = list(outputs)
        for left in reversed(range(order)):
            outputs = [out for out in outputs if out.requires_grad]
            grads = [store(torch.randn(out.shape).double()) for out in outputs]
            outputs = torch.autograd.grad(
                outputs,
                [x, *layer.parameters()],
                grads,
                create_graph=left > 0,
                materialize_grads=True,
            )
            found += outputs
        return found

    assert_near(results(lambda x: (-x)._neg_view()), results(torch.clone))


class Watching(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


@needs_native
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("sees_forward", [False, True])
def test_a_dispatch_mode_sees_all_the_work(name, order, sees_forward):
    make, size = LAYERS[name]
    layer, x = shaken(make().double()), randn(*size)

    def results(out):
        return derivatives([out[0]], [x, *layer.parameters()], order)

    expected, out = results(layer(x)), layer(x)
    with Watching(), mock.patch.object(abi, "call", side_effect=AssertionError):
        assert_near(results(layer(x) if sees_forward else out), expected)


@pytest.mark.parametrize("name", LAYERS)
def test_gradients_that_are_zero_only_by_a_flag(each_backend, name):
    """The backward of `sgn` gives such a tensor, which has no memory."""
    make, size = LAYERS[name]
    layer, x = shaken(make().double()), randn(*size)
    out = layer(x)
    out = out[0] if isinstance(out, tuple) else out
    (first,) = torch.autograd.grad(out.sgn().sum(), x, retain_graph=True)
    (slope,) = torch.autograd.grad(out.sin().sum(), x, create_graph=True)
    (second,) = torch.autograd.grad(slope.sgn().sum(), x)
    assert not first.any() and not second.any()
