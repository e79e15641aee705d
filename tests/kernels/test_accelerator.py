"""What is particular to the torch backend's path on accelerators, run on CPU tensors."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from densenet_efficient import DenseBlock, DenseNet, _device, measure_memory, use_backend, use_route
from densenet_efficient.app.device import memory_format
from densenet_efficient.kernels import accelerator, folding
from densenet_efficient.kernels.accelerator import as_on_accelerator
from densenet_efficient.routes import fused
from tests.support import (
    images,
    matches_plain,
    plainly,
    relative_error,
    same,
    scramble,
    small,
    step,
)

aten = torch.ops.aten


@contextlib.contextmanager
def as_on_a_gpu():
    with use_route("fused"), use_backend("torch"), as_on_accelerator.set(True):
        yield


@pytest.fixture
def folds(monkeypatch):
    calls, original = [], folding.bounds
    monkeypatch.setattr(folding, "bounds", lambda *given: calls.append(1) or original(*given))
    return calls


def awkward_block():
    """Every pair of an awkward norm weight and bias, such as weight decay and pruning leave."""
    weights = torch.tensor([0.0, -0.0, 1e-30, -1e-30, 1e-6, -1e-6, 0.02, -0.02, 1.0, -1.0])
    pairs = torch.cartesian_prod(weights, torch.tensor([0.0, 1e-6, -1e-6, 0.3, -0.3, 3.0, -3.0]))
    block = scramble(DenseBlock(2, len(pairs), 2, 4))
    with torch.no_grad():
        for layer in block.values():
            layer.norm1.weight[: len(pairs)], layer.norm1.bias[: len(pairs)] = pairs.T
    return block.double(), images(size=(4, len(pairs), 9, 8))


@pytest.mark.parametrize("recompute", [False, True])
def test_norm_weights_at_and_near_zero(folds, recompute):
    block, x = awkward_block()
    block.recompute_bottleneck = recompute
    matches_plain(block, x, as_on_a_gpu)
    assert folds


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_norm_weights_at_and_near_zero_in_narrow_types(dtype):
    block, x = awkward_block()
    x = x.to(dtype)
    exact = step(copy.deepcopy(block), x.double(), plainly)
    with torch.autocast("cpu", dtype) if dtype != torch.float32 else contextlib.nullcontext():
        ours, plain = (step(copy.deepcopy(block).float(), x, way) for way in (as_on_a_gpu, plainly))
    for name, value in exact.items():
        if value.is_floating_point():
            allowed = 3 * relative_error(plain[name], value) + 10 * torch.finfo(dtype).eps
            assert relative_error(ours[name], value) <= allowed, name


def test_a_channel_that_is_never_active_gets_no_gradient_at_all():
    block, x = scramble(DenseBlock(1, 3)), torch.randn(4, 3, 5, 5)
    block.denselayer1.norm1.weight.data[0], block.denselayer1.norm1.bias.data[0] = 1e-4, -1
    assert not step(block, x, as_on_a_gpu)["denselayer1.conv1.weight.grad"][:, 0].any()


def test_only_some_filters_want_gradients(folds):
    model = small()
    model.features.denseblock2.denselayer2.conv1.requires_grad_(False)
    model.features.denseblock1.requires_grad_(False)
    matches_plain(model, images(), as_on_a_gpu)
    assert folds


def test_bottlenecks_of_unequal_width():
    model = small()
    layer = model.features.denseblock1.denselayer2
    layer.conv1, layer.norm2 = nn.Conv2d(10, 5, 1), nn.BatchNorm2d(5)
    layer.conv2 = nn.Conv2d(5, 4, 3, padding=1)
    matches_plain(model.double(), images(), as_on_a_gpu)


def test_gradient_sums_in_bfloat16_over_many_readers():
    """A sum is rounded once for each reader, as autograd rounds the plain network's."""
    model, x = DenseNet(4, (24,), num_init_features=8), torch.randn(8, 3, 16, 16)
    exact = step(copy.deepcopy(model).double(), x.double(), plainly)
    errors = []
    for way in (as_on_a_gpu, plainly):
        with torch.autocast("cpu"):
            errors.append(relative_error(step(model, x, way)["input_grad"], exact["input_grad"]))
    assert errors[0] <= 1.25 * errors[1]


@pytest.mark.parametrize("recompute", [False, True])
def test_memory_is_linear_in_depth(recompute):
    def activations(layers):
        model = DenseNet(12, (layers,), recompute_bottleneck=recompute)
        x = torch.randn(8, 3, 32, 32)
        with as_on_a_gpu():
            total = measure_memory(lambda: model(x).sum().backward())
        return total - sum(p.grad.nbytes for p in model.parameters())

    assert activations(32) <= 2.05 * activations(16)


class AsOnMps(TorchDispatchMode):
    """Refuses what MPS gets wrong or lacks in the oldest torch allowed."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func.overloadpacket not in (
            aten.native_batch_norm_backward,
            aten.batch_norm_update_stats,
        )
        if func.overloadpacket is aten.convolution_backward:
            assert args[0].is_contiguous() and args[1].is_contiguous()
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("options", [{}, {"act_layer": nn.SiLU}, {"bottleneck": False}], ids=str)
def test_a_device_whose_norm_backward_is_not_trusted(monkeypatch, options, training):
    monkeypatch.setattr(_device, "CHANNELS_LAST_DEVICES", ())
    model = small(small_inputs=False, **options).train(training)
    matches_plain(model, images(), as_on_a_gpu)
    block, x = model.features.denseblock1, images(size=(2, 6, 5, 4))
    with as_on_a_gpu(), AsOnMps():
        step(block, x.contiguous(memory_format=torch.channels_last))


def test_the_layerwise_route_on_such_a_device(monkeypatch):
    monkeypatch.setattr(_device, "CHANNELS_LAST_DEVICES", ())
    x = images().contiguous(memory_format=torch.channels_last)
    matches_plain(small(), x, lambda: use_route("layerwise"))


class OnlyContiguousNorms(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket is aten.native_batch_norm_backward:
            assert args[1].is_contiguous()
        return func(*args, **(kwargs or {}))


@pytest.fixture
def old_mps(monkeypatch):
    monkeypatch.setattr(_device, "CHANNELS_LAST_DEVICES", ())
    monkeypatch.setattr(_device, "BROKEN_NORM_DEVICES", ("cpu",))


@pytest.mark.parametrize("hooked", [None, "norm0", "transition1"])
def test_no_norm_gets_channels_last_on_old_mps(old_mps, hooked):
    model = small(small_inputs=False).to(memory_format=torch.channels_last)
    x = images(size=(2, 3, 32, 32)).contiguous(memory_format=torch.channels_last)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_device, "BROKEN_NORM_DEVICES", ())
        expected = step(copy.deepcopy(model), x, plainly)
    if hooked:
        model.features.get_submodule(hooked).register_forward_hook(lambda *_: None)
    with as_on_a_gpu(), OnlyContiguousNorms():
        same(step(model, x), expected)


@pytest.mark.parametrize("route", ["plain", "layerwise", "recipes"])
def test_other_routes_refuse_channels_last_on_old_mps(old_mps, route):
    model, x = small(), images()
    with use_route(route):
        model(x)
        model.to(memory_format=torch.channels_last)
        with torch.no_grad():
            model(x)
        with pytest.raises(RuntimeError, match="gradients are wrong for channels-last"):
            model(x)


@pytest.mark.parametrize(("variable", "last"), [("1", True), ("0", False), (None, False)])
def test_rocm_convolves_channels_last_only_if_asked(monkeypatch, variable, last):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.delenv("PYTORCH_MIOPEN_SUGGEST_NHWC", raising=False)
    if variable:
        monkeypatch.setenv("PYTORCH_MIOPEN_SUGGEST_NHWC", variable)
    assert (memory_format(torch.device("cuda")) == torch.channels_last) == last


class ChannelsFirstConvolutions(TorchDispatchMode):
    """As on ROCm. It lists the sizes of the filters."""

    def __init__(self):
        super().__init__()
        self.sizes = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket is not aten.convolution:
            return func(*args, **(kwargs or {}))
        self.sizes.add(args[1].shape[-1])
        return func(*args).contiguous()


def test_where_convolutions_are_channels_first(monkeypatch):
    """Dropout masks are the plain network's, and no wide map is transposed for conv1."""
    for module in (accelerator, fused):
        monkeypatch.setattr(module, "convolves_channels_last", lambda _: False)
    block = scramble(DenseBlock(3, 4, 2, 4, drop_rate=0.3)).double()
    x = images(size=(2, 4, 5, 6)).contiguous(memory_format=torch.channels_last)
    with ChannelsFirstConvolutions():
        expected = step(copy.deepcopy(block), x, plainly)
    with as_on_a_gpu(), ChannelsFirstConvolutions() as convolutions:
        same(step(block, x), expected)
    assert convolutions.sizes == {3}


def test_mps_is_such_a_device_before_torch_2_14():
    layout = torch.channels_last if torch.__version__ >= "2.14" else torch.contiguous_format
    assert memory_format(torch.device("mps")) == layout


class AsBeforeMacOs15(TorchDispatchMode):
    """What batch norm, or an `out=`, writes to a slice goes to a temporary copy."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        def lost(x):
            sliced = torch.is_tensor(x) and (x.storage_offset() or not x.is_contiguous())
            return x.clone() if sliced and x.dim() <= 2 else x

        if func.overloadpacket is aten.native_batch_norm:
            args = [*args[:3], *map(lost, args[3:])]
        return func(*args, **{name: lost(x) for name, x in (kwargs or {}).items()})


@pytest.mark.parametrize("trusted", [(), ("cpu",)])
def test_nothing_is_written_to_a_slice_that_mps_would_lose(monkeypatch, trusted):
    monkeypatch.setattr(_device, "CHANNELS_LAST_DEVICES", trusted)
    model, x = small(small_inputs=False), images()
    expected = step(copy.deepcopy(model), x, plainly)
    with as_on_a_gpu(), AsBeforeMacOs15():
        same(step(model, x), expected)


@pytest.mark.parametrize("scale", [0.0, 1e-4, 1e4])
def test_running_variances_far_from_eps(scale):
    block, x = DenseBlock(2, 3, 2, 4), torch.randn(4, 3, 5, 5)
    for layer in block.values():
        layer.conv1.weight.data *= scale
        layer.norm2.momentum = 1.0
    ours, plain = (step(copy.deepcopy(block), x, way) for way in (as_on_a_gpu, plainly))
    name = "denselayer2.norm2.running_var"
    torch.testing.assert_close(ours[name], plain[name], rtol=1e-4, atol=1e-11)


def test_compiled_by_inductor():
    """Which checks the sizes and strides that the operator promises."""
    block, x = scramble(DenseBlock(2, 3, 2, 4)).double(), images(size=(2, 3, 5, 4))
    x = x.contiguous(memory_format=torch.channels_last)
    expected = step(copy.deepcopy(block), x, plainly)
    block.compile(fullgraph=True)
    torch.testing.assert_close(step(block, x, as_on_a_gpu), expected, rtol=1e-9, atol=1e-9)
