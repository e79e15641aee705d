"""Hooks on every ReLU, as attribution methods add, against torchvision with the same hooks."""

import gc
from unittest import mock

import pytest
import torch
from torch import nn

from densenet_efficient import DenseBlock, convert, measure_memory, use_route
from densenet_efficient.routes import plan
from tests.models.test_updates import before_and_after, is_a_bias, through_data
from tests.support import images, library, loss_of, same, scramble, state, step, twins

pytestmark = pytest.mark.filterwarnings("ignore:Setting .*hooks")


def guide(_, inputs):
    inputs[0].register_hook(torch.relu)
    return inputs[0].clone()


def ablate(_, __, out):
    out.data[:, 0] = 0


def ablate_first(_, inputs):
    inputs[0].detach().numpy()[:, 1] = 1


# Each with whether the recorder is needed.
HOOKS = {
    "watches": (lambda relu: relu.register_forward_hook(lambda *_: None), False),
    "guides": (lambda relu: relu.register_forward_pre_hook(guide), False),
    "copies": (lambda relu: relu.register_forward_hook(lambda _, __, out: out * 1), False),
    "scales": (lambda relu: relu.register_forward_hook(lambda _, __, out: out * 2), True),
    "squashes": (
        lambda relu: relu.register_forward_pre_hook(lambda _, x: x[0].tanh() * 2),
        True,
    ),
    "writes through .data": (lambda relu: relu.register_forward_hook(ablate), True),
    "writes through NumPy": (lambda relu: relu.register_forward_pre_hook(ablate_first), True),
}


def hooked(model, name):
    for module in model.modules():
        if isinstance(module, nn.ReLU):
            HOOKS[name][0](module)
    return model


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("hook", HOOKS)
def test_it_gives_the_plain_networks_bits(hook, training, channels_last):
    ours, theirs = (hooked(model, hook).train(training) for model in twins(drop_rate=0.2))
    x = images().contiguous(memory_format=torch.channels_last) if channels_last else images()
    with mock.patch.object(plan, "with_recipes", wraps=plan.with_recipes) as recorder:
        same(step(ours, x), step(theirs, x), 0)
    assert recorder.called == HOOKS[hook][1]


@pytest.mark.parametrize("hook", ["watches", "guides", "scales", "squashes"])
def test_it_keeps_no_more_than_the_layerwise_route_does_without_hooks(hook):
    block, x = DenseBlock(24, 8, 2, 8), torch.randn(4, 8, 16, 16)
    with use_route("layerwise"):
        expected = measure_memory(lambda: block(x).sum().backward())
    hooked(block, hook)
    assert measure_memory(lambda: block(x).sum().backward()) < 1.25 * expected


@pytest.mark.parametrize("backward", [False, True])
def test_nothing_outlives_the_graph(backward):
    block, x, kept = hooked(DenseBlock(6, 8, 2, 8), "watches"), torch.randn(8, 8, 16, 16), []

    def step_and_then_allocate():
        loss = block(x).sum()
        if backward:
            loss.backward()
            kept.append(loss)
        del loss
        block.zero_grad()
        torch.empty(2**26, dtype=torch.uint8)

    gc.disable()
    try:
        assert measure_memory(step_and_then_allocate) - 2**26 < x.nbytes / 3
    finally:
        gc.enable()


@pytest.mark.parametrize("method", ["GuidedBackprop", "Deconvolution", "DeepLift"])
def test_captum(method):
    attribution, x = getattr(library("captum.attr"), method), images().requires_grad_()
    same(*(attribution(model.eval()).attribute(x, target=1) for model in twins()))


@pytest.mark.filterwarnings("ignore::densenet_efficient.MemoryFallbackWarning")
def test_a_double_backward_after_the_input_and_the_biases_have_changed():
    def run(model):
        leaf = x.clone().requires_grad_()
        out = model(given := leaf * 1)
        given.mul_(2)
        torch.manual_seed(1)
        grads = before_and_after(model, out, through_data, is_a_bias, create_graph=True)[1]
        sum(grad.square().sum() for grad in grads).backward()
        return state(model, input_grad=leaf.grad)

    x = images(size=(2, 6, 5, 5))
    same(*(run(hooked(model.features.denseblock1, "watches")) for model in twins()))


def test_an_activation_that_is_changed_in_place_raises_as_in_torch():
    for model in twins():
        seen = []
        for layer in model.features.denseblock1.values():
            layer.relu1.register_forward_hook(lambda _, __, out, seen=seen: seen.append(out))
        loss = loss_of(model(images()))
        seen[0].detach().mul_(2)
        with pytest.raises(RuntimeError, match="inplace"):
            loss.backward()


def test_under_autocast():
    x, models = images().float(), (hooked(model.float(), "guides") for model in twins())
    same(*(step(model, x, lambda: torch.autocast("cpu")) for model in models), 0)


def test_monais_layers():
    monai, x, results = library("monai.networks.nets"), images().float(), []
    for change in (convert, lambda model: model):
        torch.manual_seed(1)
        model = change(scramble(monai.DenseNet(2, 3, 5, 8, 4, (2, 2), dropout_prob=0.2)))
        results.append(step(hooked(model, "guides"), x))
    same(*results, 0)
