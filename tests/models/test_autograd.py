"""Autograd beyond one backward."""

import contextlib
import copy

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from densenet_efficient import DenseBlock, use_route
from tests.support import images, loss_of, same, scramble, state, twins


def some_inputs(model, x):
    chosen = [model.features.denseblock1.denselayer2.conv1.weight, x]
    grads = torch.autograd.grad(loss_of(model(x)), chosen)
    loss_of(model(x)).backward(inputs=chosen[:1])
    return grads


def gradient_penalty(model, x):
    (grad,) = torch.autograd.grad(loss_of(model(x)), x, create_graph=True)
    (grad.flatten(1).norm(dim=1) - 1).square().mean().backward()
    return x.grad


def third_derivative(model, x):
    value = loss_of(model.eval()(x)).square()  # torch's has no third derivative in training
    for _ in range(3):
        value = torch.autograd.grad(value, x, create_graph=True)[0].square().sum()
    return value.detach().log()


def batched_gradients(model, x):
    out = model(x)
    return torch.autograd.grad(out, x, torch.randn(4, *out.shape).to(out), is_grads_batched=True)


def vmapped_backward(model, x):
    out = model(x)
    pull = torch.vmap(lambda v: torch.autograd.grad(out, x, v, retain_graph=True))
    return pull(torch.randn(4, *out.shape).to(out))


def forward_mode(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.detach().cos()))).tangent


def functional(model, x):
    parameters = {name: (p.detach() * 1.1).requires_grad_() for name, p in model.named_parameters()}
    loss_of(func.functional_call(model, parameters, x)).backward()
    return [p.grad for p in parameters.values()]


def per_sample_gradients(model, x):
    def loss(parameters, image):
        return loss_of(func.functional_call(model.eval(), parameters, image[None]))

    return func.vmap(func.grad(loss), (None, 0))(dict(model.named_parameters()), x)


def jacobian_product(model, x):
    return func.jvp(model.eval(), (x,), (x.cos(),))


def checkpointed(model, x):
    for reentrant in (False, True):
        loss_of(checkpoint(model, x, use_reentrant=reentrant)).backward()
    return x.grad


USES = [some_inputs, gradient_penalty, third_derivative, batched_gradients, vmapped_backward]
USES += [forward_mode, functional, per_sample_gradients, jacobian_product, checkpointed]


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("use", USES)
def test_matches_torchvision(engine, use, recompute):
    x = images(engine.device, (2, 3, 17, 18))

    def run(model, context):
        torch.manual_seed(2)
        with context():
            result = use(model, x.clone().requires_grad_())
        return result, state(model)

    ours, theirs = twins(engine.device, drop_rate=0.2, recompute_bottleneck=recompute)
    same(run(ours, engine), run(theirs, contextlib.nullcontext), 1e-8)


@pytest.mark.parametrize("route", ["fused", "layerwise"])
@pytest.mark.parametrize("training", [True, False])
def test_gradcheck(route, training):
    block = scramble(DenseBlock(2, 2, 1, 2)).double().train(training)
    names, values = zip(*copy.deepcopy(block).named_parameters())

    def function(x, *values):
        with use_route(route):
            return func.functional_call(block, dict(zip(names, values)), x)

    arguments = (images(size=(2, 2, 3, 2)).requires_grad_(), *values)
    assert torch.autograd.gradcheck(function, arguments)
    assert torch.autograd.gradgradcheck(function, arguments, fast_mode=True)
