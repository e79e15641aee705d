"""Hooks and replaced children, against torchvision with the same changes."""

import copy
import functools

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torchvision.ops import FrozenBatchNorm2d

from densenet_efficient import DenseBlock, measure_memory, use_route
from tests.support import images, routes, same, step, twins

LAYER = "features.denseblock1.denselayer2"
PATHS = [
    "features",
    *(f"features.{name}" for name in ("conv0", "norm0", "relu0", "pool0", "denseblock1", "norm5")),
    LAYER,
    *(f"{LAYER}.{name}" for name in ("norm1", "relu1", "conv1", "norm2", "relu2", "conv2")),
    *(f"features.transition1{name}" for name in ("", ".norm", ".relu", ".conv", ".pool")),
]


def detached(value):
    if isinstance(value, (list, tuple)):
        return [detached(item) for item in value]
    return None if value is None else value.detach()


@pytest.mark.filterwarnings("ignore:.*[Bb]ackward hook")
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward"])
@pytest.mark.parametrize("path", PATHS)
def test_hooks_fire_once_and_see_the_same(path, kind, recompute):
    def run(model):
        seen = []  # not copied, so that overwriting what a hook keeps would show
        register = getattr(model.get_submodule(path), f"register_{kind}_hook")
        register(lambda _, *values: seen.append(detached(values)))
        return step(model, x), seen

    (ours, theirs), x = twins(recompute_bottleneck=recompute), images()
    if kind == "full_backward" and ("norm" in path or "relu" in path):
        for model in (ours, theirs):  # torch refuses these hooks beside an in-place ReLU
            for module in model.modules():
                module.inplace = False
    if kind == "full_backward" and path in ("features", "features.norm5"):
        for model in (ours, theirs):
            model.forward = functools.partial(lambda features, x: features(x), model.features)
    result = run(ours)
    same(result, run(theirs))
    assert len(result[1]) == 1
    assert routes(ours, x) == ["layerwise" if LAYER in path else "fused", "fused"]


HOOKED = {
    "hooked": lambda layer: layer.norm1.register_forward_hook(lambda *_: None),
    "pruned norm": lambda layer: prune.l1_unstructured(layer.norm1, "weight", 0.5),
}


@pytest.mark.filterwarnings("error::densenet_efficient.MemoryFallbackWarning")
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(("count", "route"), [(1, "layerwise"), (24, "recipes")])
@pytest.mark.parametrize("change", HOOKED)
def test_hooked_layers_keep_the_saving(change, count, route, recompute):
    block, x = DenseBlock(24, 8, 2, 8, recompute_bottleneck=recompute), torch.randn(4, 8, 16, 16)
    for layer in list(block.values())[:count]:
        HOOKED[change](layer)
    assert routes(block, x) == [route]
    ours = measure_memory(lambda: block(x).sum().backward())
    with use_route("plain"):
        assert ours < 0.35 * measure_memory(lambda: block(x).sum().backward())


@pytest.mark.parametrize("recompute", [False, True])
def test_forced_recipes_give_the_plain_networks_bits(recompute):
    (ours, theirs), x = twins(drop_rate=0.2, recompute_bottleneck=recompute), images()
    same(step(ours, x, lambda: use_route("recipes")), step(theirs, x), 0)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::densenet_efficient.MemoryFallbackWarning")
def test_hooked_layers_keep_the_saving_when_compiled():
    ours, theirs = (replace(model, *OTHERS["pruned norm"]) for model in twins())
    torch.compiler.reset()
    ours.compile(backend="aot_eager")
    x = images()
    same(step(ours, x), step(theirs, x))


@pytest.mark.parametrize("path", ["features.norm5", "features.denseblock1", f"{LAYER}.conv2"])
def test_grad_cam(path):
    grad_cam, x, maps = pytest.importorskip("pytorch_grad_cam"), images(size=(2, 3, 48, 48)), []
    for model in twins():
        with grad_cam.GradCAM(model.float(), [model.get_submodule(path)]) as cam:
            maps.append(cam(x.float(), None))
    assert maps[1].std() > 0
    np.testing.assert_allclose(*maps, atol=1e-4)


def frozen(norm):
    replacement = FrozenBatchNorm2d(norm.num_features)
    replacement.load_state_dict(norm.state_dict())
    return replacement


def like(conv, **options):
    return nn.Conv2d(conv.in_channels, conv.out_channels, **{"bias": False, **options})


LINEAR = {
    "activation": ("relu1", lambda _: nn.PReLU()),
    "second activation": ("relu2", lambda _: nn.SiLU(inplace=True)),
    "random activation": ("relu1", lambda _: nn.RReLU()),
    "group norm": ("norm1", lambda norm: nn.GroupNorm(1, norm.num_features)),
    "frozen norm": ("norm1", frozen),
    "sync norm": ("norm1", nn.SyncBatchNorm.convert_sync_batchnorm),
    "wrapped norm": ("norm1", lambda norm: nn.Sequential(norm, nn.Dropout(0.2))),
    "dilated": ("conv2", lambda conv: like(conv, kernel_size=3, padding=2, dilation=2)),
    "biased": ("conv1", lambda conv: like(conv, kernel_size=1, bias=True)),
    "circular": (
        "conv2",
        lambda conv: like(conv, kernel_size=3, padding=1, padding_mode="circular"),
    ),
    "five wide": ("conv2", lambda conv: like(conv, kernel_size=5, padding=2)),
    "parametrized": ("conv1", parametrizations.weight_norm),
    "parametrized by the user": (
        "conv1",
        lambda conv: parametrize.register_parametrization(conv, "weight", nn.Tanh()),
    ),
}
OTHERS = {
    "pruned": ("conv1", lambda conv: prune.l1_unstructured(conv, "weight", 0.5)),
    "pruned norm": ("norm1", lambda norm: prune.l1_unstructured(norm, "weight", 0.5)),
    "flat filter": ("conv2", lambda conv: like(conv, kernel_size=(3, 1), padding=(1, 0))),
}
FUSED = {"flat filter", "second activation", "frozen norm", "dilated", "biased", "sync norm"}
ROUTES = {**dict.fromkeys([*FUSED, "pruned", "parametrized"], "fused"), "pruned norm": "recipes"}


def replace(model, name, make):
    torch.manual_seed(5)
    for layer in [module for module in model.modules() if hasattr(module, "conv2")]:
        setattr(layer, name, make(getattr(layer, name)).to(layer.conv2.weight.dtype))
    return model


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("kind", [*LINEAR, *OTHERS])
def test_replaced_children(kind, recompute):
    models = twins(recompute_bottleneck=recompute)
    ours, theirs = (replace(model, *(LINEAR | OTHERS)[kind]) for model in models)
    x = images()
    same(step(ours, x), step(theirs, x))
    same(step(ours, x, lambda: use_route("layerwise")), step(theirs, x))
    assert routes(ours, x) == [ROUTES.get(kind, "layerwise")] * 2


@pytest.mark.parametrize("kind", LINEAR)
def test_replaced_children_keep_memory_linear(kind):
    def peak(layers):
        block, x = replace(DenseBlock(layers, 24), *LINEAR[kind]), torch.randn(2, 24, 16, 16)
        total = measure_memory(lambda: block(x).sum().backward())
        return total - sum(p.grad.nbytes for p in block.parameters())

    assert peak(16) <= 2.05 * peak(8)


class Wrapped(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, features):
        return self.layer(features).sin()


@pytest.mark.parametrize(
    ("path", "make"),
    [
        (LAYER, Wrapped),
        ("features.transition1.pool", lambda _: nn.MaxPool2d(2)),
        ("features.transition1.pool", lambda _: nn.AvgPool2d(2, ceil_mode=True)),
        ("features.transition1.pool", lambda _: nn.AvgPool2d(3, 2, 1)),
        ("features.transition1.pool", lambda _: nn.AvgPool2d((3, 2), 1)),
        ("features.transition1.pool", lambda _: nn.AvgPool2d(2, divisor_override=3)),
        ("features.transition1.pool", lambda _: nn.Identity()),
        ("features.transition1.conv", lambda conv: like(conv, kernel_size=1, bias=True)),
        ("features.transition1.conv", lambda conv: like(conv, kernel_size=3, padding=1)),
        ("features.transition1.relu", lambda _: nn.Tanh()),
        ("features.pool0", lambda _: nn.MaxPool2d(3, 2, ceil_mode=True)),
        ("features.pool0", lambda _: nn.MaxPool2d(2, 1, 1, dilation=2)),
        ("features.pool0", lambda _: nn.MaxPool2d((2, 5), (3, 1), (1, 2))),
        ("features.pool0", lambda _: nn.AvgPool2d(2)),
    ],
)
def test_replaced_modules(path, make):
    (ours, theirs), x = twins(), images()
    for model in (ours, theirs):
        torch.manual_seed(5)
        model.set_submodule(path, make(model.get_submodule(path)).double())
    same(step(ours, x), step(theirs, x))


def test_a_parametrization_cache():
    ours, theirs = (replace(model, *LINEAR["parametrized"]) for model in twins())
    x = images()
    same(step(ours, x, parametrize.cached), step(theirs, x, parametrize.cached))


def test_a_tensor_subclass_sees_ordinary_operations():
    calls = []

    class Spy(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            calls.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    (ours, theirs), x = twins(), images()
    same(copy.deepcopy(ours)(x.as_subclass(Spy)).as_subclass(torch.Tensor), theirs(x))
    assert calls.count(torch.conv2d) == 12


def test_settings_in_other_spellings():
    (ours, theirs), x = twins(), images()
    for model in (ours, theirs):
        first, second = model.features.denseblock1.values()
        first.conv1.stride, first.conv2.dilation, first.conv2.padding = 1, 2, 2
        first.norm1.momentum = model.features.norm0.momentum = np.float32(0.25)
        del second.relu1
        second.relu1 = nn.functional.silu
        model.features.transition1.pool = nn.AvgPool2d(np.int64(2))
    same(step(ours, x), step(theirs, x))
