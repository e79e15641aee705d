"""Other activations, dilation, biases and frozen norms, all on the fused route."""

import functools

import pytest
import torch
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

from densenet_efficient import DenseBlock, DenseNet, densenet121, explain, measure_memory, use_route
from densenet_efficient.kernels.native.backend import NativeBackend
from tests.support import images, loss_of, matches_plain, needs_native, routes, scramble, small

ACTIVATIONS = {
    "silu": nn.SiLU,
    "leaky": functools.partial(nn.LeakyReLU, 0.2, inplace=True),
    "relu6": nn.ReLU6,
    "hardtanh": nn.Hardtanh,
    "elu": functools.partial(nn.ELU, 0.7),
    "gelu": nn.GELU,
    "gelu by tanh": functools.partial(nn.GELU, "tanh"),
}


def with_biases(model):
    for conv in model.modules():
        if isinstance(conv, nn.modules.conv._ConvNd):
            conv.bias = nn.Parameter(torch.randn(conv.out_channels).to(conv.weight))
    return model


def dilated(model, dilation):
    for conv in model.modules():
        if getattr(conv, "kernel_size", None) == (3, 3):
            conv.dilation = conv.padding = dilation
    return model


def frozen_norm(channels):
    norm = FrozenBatchNorm2d(channels)
    for vector in norm.buffers():
        vector.uniform_(0.3, 1)
    return norm


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(fused, name, training):
    model = small(fused.device, small_inputs=False, act_layer=ACTIVATIONS[name]).train(training)
    assert not any(isinstance(module, nn.ReLU) for module in model.modules())
    matches_plain(model, images(fused.device) * 3, fused)


def test_the_last_activation_follows_act_layer():
    model, x = small(act_layer=nn.Tanh).eval(), images()
    assert torch.equal(model.forward_features(x), model.features(x).tanh())
    with pytest.raises(ValueError, match="act_layer"):
        small(act_layer=nn.SiLU())


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("options", [{}, {"drop_rate": 0.3}, {"bottleneck": False}], ids=str)
def test_biases(fused, options, recompute, training):
    model = with_biases(small(fused.device, recompute_bottleneck=recompute, **options))
    matches_plain(model.train(training), images(fused.device), fused)


@pytest.mark.parametrize("dilation", [(2, 2), (3, 1), (1, 4), (30, 30)])
def test_dilation(fused, dilation):
    matches_plain(dilated(small(fused.device), dilation), images(fused.device), fused)


def test_padding_by_name(fused):
    block = scramble(DenseBlock(2, 3, dilation=2)).double().to(fused.device)
    block.denselayer1.conv2.padding = "same"
    matches_plain(block, images(fused.device), fused)


def test_frozen_norms(fused):
    model = small(fused.device, small_inputs=False, norm_layer=frozen_norm)
    matches_plain(model, images(fused.device), fused)


def test_all_at_once_in_a_double_backward(fused):
    model = dilated(with_biases(small(fused.device, act_layer=nn.SiLU)), (2, 2))
    x, results = images(fused.device).requires_grad_(), []
    for context in (fused, lambda: use_route("plain")):
        with context():
            (slope,) = torch.autograd.grad(loss_of(model(x)), x, create_graph=True)
        results.append(
            torch.autograd.grad(slope.square().sum(), list(model.features.parameters())[:-1])
        )
    torch.testing.assert_close(*results, rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize("bottleneck", [True, False])
def test_a_double_backward_through_channels_last_filters_with_one_output(bottleneck):
    model = DenseNet(1, (2, 2), num_init_features=4, bottleneck=bottleneck).double()
    model.to(memory_format=torch.channels_last)
    x, results = images().contiguous(memory_format=torch.channels_last).requires_grad_(), []
    for route in ("fused", "plain"):
        with use_route(route):
            grads = torch.autograd.grad(loss_of(model(x)), [*model.parameters()], create_graph=True)
        results.append(torch.autograd.grad(sum(g.square().sum() for g in grads), x))
    torch.testing.assert_close(*results, rtol=1e-8, atol=1e-8)


@needs_native
def test_an_activation_without_a_kernel_runs_on_torch(monkeypatch):
    monkeypatch.setattr(NativeBackend, "activations", ("relu",))
    model, x = small(act_layer=nn.SiLU), images()
    assert explain(model, x)[0][1:3] == ("fused", "torch")
    matches_plain(model, x)


@needs_native
@pytest.mark.parametrize(
    "make",
    [
        lambda: DenseNet(act_layer=nn.SiLU),
        lambda: DenseNet(act_layer=nn.LeakyReLU),
        lambda: dilated(DenseNet(), (2, 2)),
        lambda: DenseNet(norm_layer=FrozenBatchNorm2d),
    ],
    ids=["silu", "leaky", "dilated", "frozen"],
)
def test_the_memory_of_bc100(make):
    model, x = make(), torch.randn(16, 3, 32, 32)
    assert measure_memory(lambda: model(x).sum().backward()) <= 105 * 2**20


@pytest.mark.parametrize(
    ("stride", "dilations"), [(32, [1] * 4), (16, [1, 1, 1, 2]), (8, [1, 1, 2, 4])]
)
def test_output_stride(stride, dilations):
    options = {"block_config": (1, 2, 1, 2), "small_inputs": False}
    model, x = small(**options, output_stride=stride), images(size=(2, 3, 64, 96))
    model.load_state_dict(small(**options).state_dict())
    assert model.forward_features(x).shape[2:] == (64 // stride, 96 // stride)
    blocks = [module for module in model.features if isinstance(module, DenseBlock)]
    assert [block.denselayer1.conv2.dilation[0] for block in blocks] == dilations
    assert routes(model, x) == ["fused"] * 4
    assert ["transition" in block.reason for block in explain(model, x)] == [True] * 3 + [False]
    matches_plain(model, x)


@pytest.mark.parametrize(
    "options", [{"output_stride": 4}, {"output_stride": 8, "small_inputs": True}]
)
def test_an_output_stride_that_cannot_be(options):
    with pytest.raises(ValueError, match="output_stride"):
        densenet121(**options)
