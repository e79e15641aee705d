"""The stem runs a few channels at a time and keeps only its input. The numbers are torch's."""

import contextlib
import copy
import os
from collections import OrderedDict
from unittest import mock

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

from densenet_efficient import convert, measure_memory, use_backend, use_route
from densenet_efficient.functional.stem import StemPass
from densenet_efficient.kernels import accelerator
from densenet_efficient.kernels.native import abi
from densenet_efficient.models.blocks import DenseBlock, Features
from tests.support import (
    images,
    library,
    loss_of,
    matches_plain,
    plainly,
    pretending,
    relative_error,
    same,
    scramble,
    small,
    state,
    step,
    twins,
)

WAYS = ["torch", "accelerator", *abi.usable_builds()]


@contextlib.contextmanager
def running(way):
    native = way not in ("torch", "accelerator")
    with (
        use_backend("native" if native else "torch"),
        accelerator.as_on_accelerator.set(way == "accelerator"),
        mock.patch.dict(os.environ, {abi.BUILD_VARIABLE: way if native else ""}),
    ):
        yield


def stem(axes=2, inputs=3, outputs=20, conv=(7, 2, 3), pool=(3, 2, 1), act=nn.ReLU, **options):
    """With a lean block behind it, which is what makes an accelerator recompute it."""
    children = OrderedDict(
        conv0=getattr(nn, f"Conv{axes}d")(inputs, outputs, *conv, **options),
        norm0=getattr(nn, f"BatchNorm{axes}d")(outputs),
        relu0=act(),
        pool0=getattr(nn, f"MaxPool{axes}d")(*pool),
        block=DenseBlock(1, outputs, 1, 2, recompute_bottleneck=True, spatial_dims=axes),
    )
    return scramble(Features(children)).double()


def keeps_the_convolution(model, x):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.shape), lambda _: 0):
        model(x)
    whole = getattr(model, "features", model)[0](x)
    return any(size.numel() >= whole.numel() for size in sizes)


@st.composite
def stems(draw):
    axes = draw(st.integers(1, 3))

    def each(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * axes))

    kernel, dilation, window = each(1, 5), each(1, 2), each(1, 3)
    stride = each(1, 3)
    least = [d * (k - 1) + 1 + s * w for k, d, s, w in zip(kernel, dilation, stride, window)]
    shape = [n + extra for n, extra in zip(least, each(0, (300, 20, 5)[axes - 1]))]
    padding = tuple(draw(st.integers(0, w // 2)) for w in window)
    arguments = {
        "axes": axes,
        "inputs": draw(st.integers(1, 4)),
        "outputs": draw(st.sampled_from([5, 16, 17, 40])),
        "conv": (kernel, stride, each(0, 3), dilation),
        "pool": (window, each(1, 4), padding),
        "act": draw(st.sampled_from([nn.ReLU, nn.ReLU, nn.SiLU, nn.GELU, nn.LeakyReLU])),
        "bias": draw(st.booleans()),
    }
    return arguments, (draw(st.integers(2, 3)), arguments["inputs"], *shape)


@pytest.mark.parametrize("way", WAYS)
@settings(max_examples=25)
@given(stems(), st.booleans(), st.booleans(), st.sampled_from([1, 2, 5]))
@example(({"axes": 3, "inputs": 1}, (2, 1, 9, 12, 15)), True, True, 3)
def test_any_stem_matches_torch(way, case, training, channels_last, threads):
    model, x = stem(**case[0]).train(training), images(size=case[1])
    if channels_last:
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    expected = step(copy.deepcopy(model), x, plainly)
    spy = mock.patch.object(StemPass, "backward", autospec=True, side_effect=StemPass.backward)
    with running(way), pretending(threads), spy as backward:
        same(step(model, x), expected, 1e-8)
    assert backward.call_count == 1


@pytest.mark.parametrize("way", WAYS)
def test_ties_and_nans_go_where_torch_sends_them(way):
    model, x = stem(conv=(1, 1, 0)).eval(), images().round().clamp(0, 1)
    with running(way):
        matches_plain(model, x)
        x[0, 0, 5, 5] = torch.nan
        actual = model[:4](x)
    with plainly():
        torch.testing.assert_close(actual, model[:4](x), equal_nan=True)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_errs_no_more_than_torch(way, dtype):
    model, x = stem(bias=False), images(size=(4, 3, 40, 44)) + 3
    exact = step(copy.deepcopy(model), x, plainly)
    model, x = model.float(), x.float()

    @contextlib.contextmanager
    def within(context):
        with context, torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
            yield

    plain = step(copy.deepcopy(model), x, lambda: within(plainly()))
    ours = step(model, x, lambda: within(running(way)))
    for name in ("out", "input_grad", "conv0.weight.grad", "norm0.running_var"):
        assert ours[name].dtype == plain[name].dtype
        bound = 2 * relative_error(plain[name], exact[name]) + 1e-7
        assert relative_error(ours[name], exact[name]) <= bound, name


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("frozen", [(), ("conv0",), ("norm0",)])
def test_images_and_frozen_modules_get_no_gradient(way, frozen):
    model, x = stem(), images()
    for name in frozen:
        model.get_submodule(name).requires_grad_(False)
    twin = copy.deepcopy(model)
    with running(way):
        loss_of(model(x)).backward()
    with plainly():
        loss_of(twin(x)).backward()
    same(state(model), state(twin))


@pytest.mark.parametrize("last", ["neither", "input", "weights"])
def test_the_memory_format_is_torchs(last):
    model, x = stem()[:4].float(), images().float()
    if last == "input":
        x = x.contiguous(memory_format=torch.channels_last)
    if last == "weights":
        model.to(memory_format=torch.channels_last)
    with plainly():
        expected = model(x).stride()
    assert model(x).stride() == expected


@pytest.mark.parametrize("changed", ["weight", "bias", "input", "inference"])
def test_backward_reads_nothing_that_the_plain_network_would_not(changed):
    def gradient(context):
        torch.manual_seed(0)
        model = stem()
        model.conv0.requires_grad_(changed in ("weight", "bias"))
        with torch.inference_mode(changed == "inference"):
            x = torch.randn(2, 3, 16, 16, dtype=torch.float64)
        with context:
            loss = model(x).square().sum()
        if changed != "inference":
            getattr(model.conv0, changed, x).data.clamp_(-0.01, 0.01)
        loss.backward()
        return model.norm0.weight.grad

    assert relative_error(gradient(use_route("fused")), gradient(use_route("plain"))) < 1e-9


def test_changing_the_input_before_backward_is_an_error():
    model, x = stem(), images()
    out = model(x)
    x += 1
    with pytest.raises(RuntimeError, match="inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("name", ["conv0", "norm0", "relu0", "pool0"])
def test_a_hook_sees_the_whole_output(name):
    ours, theirs = twins(num_init_features=20)
    seen = []
    for model in (ours, theirs):
        module = model.features.get_submodule(name)
        module.register_forward_hook(lambda _, __, out: seen.append(out.detach().clone()))
    x = images()
    same(step(ours, x), step(theirs, x))
    same(*seen)


@pytest.mark.parametrize(
    "options",
    [{"padding_mode": "reflect"}, {"groups": 3, "outputs": 21}, {"conv": (3, 1, "same")}],
)
def test_other_convolutions_run_as_themselves(options):
    matches_plain(stem(**options), images())


def network(name):
    sizes = {"growth_rate": 2, "block_config": (2, 2)}
    if name == "ours":
        return small(small_inputs=False, num_init_features=64, **sizes).float()
    if name == "torchvision":
        return convert(library("torchvision.models").DenseNet(**sizes))
    if name == "timm":
        return convert(library("timm.models").DenseNet(32, (1, 1), bn_size=1))
    return convert(library("monai.networks.nets").DenseNet(2, 3, 5, **sizes))


@pytest.mark.parametrize("name", ["ours", "torchvision", "timm", "monai"])
def test_the_convolutions_output_is_not_kept(name):
    model, x = network(name), torch.randn(2, 3, 64, 64)
    assert not keeps_the_convolution(model, x)
    with plainly():
        assert keeps_the_convolution(model, x)


def test_an_accelerator_recomputes_it_only_for_a_lean_block():
    model, x = stem(outputs=64), images(size=(2, 3, 64, 64))
    with running("accelerator"):
        assert not keeps_the_convolution(model, x)
        model.block.recompute_bottleneck = False
        assert keeps_the_convolution(model, x)


@pytest.mark.skipif(bool(abi.missing()), reason="it counts the native kernels' bytes")
def test_the_convolutions_output_is_never_whole():
    model, x = stem(3, 1, 64)[:4].float(), torch.randn(2, 1, 40, 40, 40)
    whole = model[0](x).nbytes
    assert measure_memory(lambda: model(x).sum().backward()) < 0.8 * whole
