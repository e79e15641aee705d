"""What `freeze` must not pack. Each case changes the result, so a guard that slept would show."""

import pkgutil
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from densenet_efficient import DenseBlock, _torch, convert, freeze
from densenet_efficient.conversion.library import ADAPTERS
from densenet_efficient.guards.modules import qualified_name
from densenet_efficient.routes.registry import ACTIVATIONS, CHAINS, LAYERS, NORMS
from tests.frozen.test_freeze import converted, packing_nothing, plain, routes
from tests.interop import networks
from tests.support import images, library, needs_native, same, scramble, small

pytestmark = needs_native


class Doubling(torch.Tensor):
    """A weight that makes any convolution or norm give twice as much."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        out = super().__torch_function__(func, types, args, kwargs)
        return 2 * out.as_subclass(torch.Tensor) if func in (F.conv2d, F.batch_norm) else out

    def __deepcopy__(self, memo):
        return nn.Parameter(self.detach().clone())


class Shifted(nn.Conv2d):
    def forward(self, x):
        return super().forward(x) + 1


def put(name, make):
    def edit(features):
        owner, _, key = name.rpartition(".")
        parent = features.get_submodule(owner)
        setattr(parent, key, make(getattr(parent, key)))

    return edit


def doubling(name):
    return put(name, lambda old: nn.Parameter(torch.rand(len(old)).double().as_subclass(Doubling)))


def stem(kind=nn.Conv2d, **options):
    return put("conv0", lambda old: kind(3, old.out_channels, 3, **options).double())


def transition(size=1, **options):
    def make(old):
        return nn.Conv2d(old.in_channels, old.out_channels, size, **options).double()

    return put("transition1.conv", make)


def hooked(name):
    return lambda net: net.get_submodule(name).register_forward_hook(lambda _, x, out: out + 1)


def biased_by_a_subclass(features):
    stem()(features)
    doubling("conv0.bias")(features)


NEIGHBOURS = {
    "padding by name": stem(padding="same"),
    "reflected padding": stem(padding=1, padding_mode="reflect"),
    "groups": stem(groups=3),
    "one stride for all axes": put("conv0.stride", lambda old: (1,)),
    "a subclass of Conv2d": stem(Shifted),
    "a weight's subclass": put(
        "conv0.weight", lambda old: nn.Parameter(old.detach().as_subclass(Doubling))
    ),
    "a bias's subclass": biased_by_a_subclass,
    "a norm weight's subclass": doubling("norm5.weight"),
    "a parametrization": lambda net: nn.utils.parametrize.register_parametrization(
        net.conv0, "weight", nn.Tanh()
    ),
    "a wide transition": transition(3),
    "a padded transition": transition(padding=1),
    "a grouped transition": transition(groups=2),
    "a transition that takes the largest": put("transition1.pool", lambda old: nn.MaxPool2d(2)),
    "a pool that rounds up": put("transition1.pool", lambda old: nn.AvgPool2d(2, ceil_mode=True)),
    "a pool's own divisor": put("transition1.pool.divisor_override", lambda old: 3),
    "a padded average": put("transition1.pool", lambda old: nn.AvgPool2d(3, 2, 1)),
    "a dilated pool": put("pool0.dilation", lambda old: 2),
    "an activation with no kernel": put("relu0", lambda old: nn.Softplus()),
    **{
        f"batch statistics in {name}": put(
            name, lambda old: nn.BatchNorm2d(old.num_features, track_running_stats=False).double()
        )
        for name in ("norm0", "transition1.norm", "norm5")
    },
    **{
        f"a hook on {name}": hooked(name)
        for name in ("conv0", "norm0", "relu0", "pool0", "transition1", "transition1.conv", "norm5")
    },
}


def network():
    return small(small_inputs=False, num_init_features=12, growth_rate=4).eval()


@pytest.mark.parametrize("case", NEIGHBOURS)
def test_an_unusual_neighbour_runs_as_it_is(case):
    model, x = network(), images(size=(2, 3, 27, 34))
    usual = plain(model, x)
    NEIGHBOURS[case](model.features)
    frozen, expected = freeze(model), plain(model, x)
    assert not torch.allclose(expected, usual)
    same(frozen(x), expected)
    assert routes(frozen, x) == ["frozen"] * 2


@pytest.mark.filterwarnings("ignore:freeze packed nothing")
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        *((F, name) for name in ("conv2d", "batch_norm", "relu", "max_pool2d", "avg_pool2d")),
        *((kind, "forward") for kind in (nn.Conv2d, nn.BatchNorm2d, nn.ReLU, nn.AvgPool2d)),
        (nn.Conv2d, "_conv_forward"),
        (torch, "cat"),
    ],
)
def test_code_that_is_patched_when_it_freezes(owner, name):
    model, x, real = network(), images(size=(2, 3, 20, 20)), getattr(owner, name)
    usual = freeze(model)(x)
    with mock.patch.object(owner, name, lambda *args, **kwargs: real(*args, **kwargs) + 0.1):
        same(actual := freeze(model)(x), plain(model, x))
    assert not torch.allclose(actual, usual)


@pytest.mark.filterwarnings("ignore")
def test_a_patched_base_class_that_only_super_reaches():
    model = library("timm.models.densenet").DenseNet(4, (2, 2))
    model = convert(scramble(library("timm.layers").convert_sync_batchnorm(model)).double().eval())
    real, x = nn.SyncBatchNorm.forward, images(size=(1, 3, 20, 20))
    usual = freeze(model)(x)
    with mock.patch.object(nn.SyncBatchNorm, "forward", lambda *args: real(*args) + 1):
        same(actual := freeze(model)(x), plain(model, x))
        same(model(x), actual)
    assert not torch.allclose(actual, usual)


def test_a_copy_with_a_hook_or_another_block_inside():
    model, x = converted(networks.nested()), images()
    hook = hooked("1.0.a")(model)
    with packing_nothing("a module in it has a hook"):
        same(freeze(model)(x), plain(model, x))
    hook.remove()
    model[1].insert(0, DenseBlock(1, 3, growth_rate=1).double())
    model[0] = nn.Identity()
    same(freeze(model)(x), plain(model, x))


def test_a_dispatch_mode_sees_every_operator():
    def operations(model):
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            model(images())
        return counter.get_total_flops()

    model = converted(networks.nested()).eval()
    assert operations(freeze(model)) == operations(model) > 0
    assert operations(freeze(small())) == operations(small().eval()) > 0


def test_what_it_cannot_read_at_all():
    with pytest.raises(ValueError, match="lazy modules"):
        freeze(nn.Sequential(small(), nn.LazyLinear(2)))
    with (
        mock.patch.object(_torch, "missing_name", lambda: "torch.name"),
        packing_nothing("torch.name"),
    ):
        freeze(small())


def test_a_block_that_is_used_twice_is_packed_once():
    block = small().features.denseblock1
    width = block.denselayer1.conv1.in_channels
    back = nn.Conv2d(block(images(size=(2, width, 4, 4))).shape[1], width, 1)
    model = scramble(nn.ModuleList([block, back, nn.Sequential(block)])).double()
    frozen = freeze(model)
    assert frozen[0] is frozen[2][0]
    x = images(size=(2, width, 5, 6))
    same(freeze(nn.Sequential(*model))(x), plain(nn.Sequential(*model), x))


@pytest.mark.parametrize("name", [*ADAPTERS, *LAYERS, *NORMS, *ACTIVATIONS, *CHAINS])
def test_a_class_that_is_known_by_name_has_that_name(name):
    home, _, attribute = name.rpartition(".")
    assert qualified_name(getattr(library(home), attribute)) == name


@pytest.mark.parametrize(
    "name",
    [
        "torchvision.models.densenet._DenseLayer.bn_function",
        "timm.models.densenet.DenseLayer.bottleneck_fn",
    ],
)
@pytest.mark.filterwarnings("ignore:freeze packed nothing")
def test_a_patched_method_of_a_librarys_layer(name):
    home = name.rsplit(".", 2)[0]
    model = scramble(library(home).DenseNet(4, (2, 2))).double()
    real, x = pkgutil.resolve_name(name), images(size=(1, 3, 20, 20))
    usual = freeze(model)(x)
    with mock.patch(name, lambda *args: real(*args) + 1):
        same(actual := freeze(model)(x), plain(model, x))
    assert not torch.allclose(actual, usual)
