"""Networks with the names and the arithmetic of the widely copied CIFAR DenseNets."""

import copy
from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from densenet_efficient import load_weights
from densenet_efficient.errors import InputError
from tests.support import images, same, scramble, small


@dataclass(frozen=True)
class Style:
    block: str
    transition: tuple[str, str]
    norm: str
    head: str
    new_channels: str


FAMILIES = {
    "andreasveit": Style("block", ("bn1", "conv1"), "bn1", "fc", "last"),
    "bamos": Style("dense", ("bn1", "conv1"), "bn1", "fc", "last"),
    "bearpaw": Style("dense", ("bn1", "conv1"), "bn", "fc", "last"),
    "kuangliu": Style("dense", ("bn", "conv"), "bn", "linear", "first"),
}
MIXED = Style("dense", ("bn1", "conv1"), "bn", "linear", "first")
DEPTHS = (3, 1, 2)
either_order = pytest.mark.parametrize("order", ["first", "last"])


def conv(inputs, outputs, size):
    return nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False)


class Layer(nn.Module):
    def __init__(self, width, bottleneck, new_channels):
        super().__init__()
        self.bottleneck, self.new_channels = bottleneck, new_channels
        self.bn1 = nn.BatchNorm2d(width)
        self.conv1 = conv(width, 8, 1) if bottleneck else conv(width, 4, 3)
        if bottleneck:
            self.bn2, self.conv2 = nn.BatchNorm2d(8), conv(8, 4, 3)

    def forward(self, x):
        new = self.conv1(self.bn1(x).relu())
        new = self.conv2(self.bn2(new).relu()) if self.bottleneck else new
        return torch.cat([new, x] if self.new_channels == "first" else [x, new], 1)


class Copy(nn.Module):
    def __init__(self, style, bottleneck=True):
        super().__init__()
        self.style, self.conv1, width = style, conv(3, 6, 3), 6
        for number, depth in enumerate(DEPTHS, 1):
            block = nn.Sequential(
                *(Layer(width + 4 * i, bottleneck, style.new_channels) for i in range(depth))
            )
            block = nn.ModuleDict({"layer": block}) if style.block == "block" else block
            self.add_module(f"{style.block}{number}", block)
            width += 4 * depth
            if number < len(DEPTHS):
                parts = nn.BatchNorm2d(width), conv(width, width // 2, 1)
                self.add_module(f"trans{number}", nn.ModuleDict(zip(style.transition, parts)))
                width //= 2
        self.add_module(style.norm, nn.BatchNorm2d(width))
        self.add_module(style.head, nn.Linear(width, 5))
        scramble(self).double().eval()

    def forward(self, x):
        x = self.conv1(x)
        for number in range(1, len(DEPTHS) + 1):
            block = getattr(self, f"{self.style.block}{number}")
            x = getattr(block, "layer", block)(x)
            if number < len(DEPTHS):
                norm, mix = getattr(self, f"trans{number}").values()
                x = F.avg_pool2d(mix(norm(x).relu()), 2)
        x = getattr(self, self.style.norm)(x).relu().mean((2, 3))
        return getattr(self, self.style.head)(x)


def trained(model):
    """With the statistics that training leaves."""
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.reset_running_stats()
    for _ in range(2):
        model.train()(images())
    return model.eval()


def gives_the_logits(theirs, source=None, bottleneck=True, **arguments):
    model, x = small(block_config=DEPTHS, bottleneck=bottleneck).eval(), images()
    same(load_weights(model, source or theirs.state_dict(), **arguments)(x), theirs(x))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("bottleneck", [True, False])
def test_a_family_is_known_by_its_names(family, bottleneck, tmp_path):
    theirs = Copy(FAMILIES[family], bottleneck)
    state = {f"module.{key}": value for key, value in theirs.state_dict().items()}
    torch.save({"net": state, "acc": 95.0}, tmp_path / "ckpt.pth")
    gives_the_logits(theirs, tmp_path / "ckpt.pth", bottleneck)


@either_order
@pytest.mark.parametrize("style", [*FAMILIES.values(), MIXED])
def test_statistics_tell_the_order_whatever_the_names_suggest(style, order):
    theirs = trained(Copy(replace(style, new_channels=order)))
    gives_the_logits(theirs)
    with pytest.raises(InputError, match=f"puts new channels {order}"):
        gives_the_logits(theirs, new_channels="last" if order == "first" else "first")


def test_statistics_rounded_to_half_precision_tell_too():
    gives_the_logits(trained(Copy(MIXED)).bfloat16().double())


@either_order
@pytest.mark.parametrize("is_fresh", [False, True])
def test_where_nothing_tells_the_order_it_is_asked_for(order, is_fresh):
    theirs, model = Copy(replace(MIXED, new_channels=order)), small(block_config=DEPTHS)
    for norm in theirs.modules():
        if is_fresh and isinstance(norm, nn.BatchNorm2d):
            norm.reset_running_stats()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(InputError, match=r"new_channels='first'.*--weights"):
        load_weights(model, theirs.state_dict())
    same(model.state_dict(), before, 0)
    gives_the_logits(theirs, new_channels=order)


def test_a_misspelt_order():
    with pytest.raises(InputError, match='"first" or "last"'):
        load_weights(small(), small().state_dict(), new_channels="First")


def test_new_channels_first_without_the_head():
    theirs, x = Copy(FAMILIES["kuangliu"]), images()
    whole, trunk = (small(block_config=DEPTHS, num_classes=n).eval() for n in (5, 0))
    load_weights(whole, theirs.state_dict())
    same(whole.classifier(load_weights(trunk, theirs.state_dict(), head=False)(x)), theirs(x))


def test_an_unknown_reader_of_permuted_channels_is_refused():
    model = nn.ModuleDict({"net": small(), "neck": nn.Linear(19, 2)})
    with pytest.raises(InputError, match=r"how neck\.weight reads them"):
        load_weights(model, model.state_dict(), new_channels="first")


@pytest.mark.parametrize("prefix", ["", "module."])
def test_a_copy_takes_its_own_weights_as_they_are(prefix):
    theirs, model = trained(Copy(FAMILIES["kuangliu"])), Copy(FAMILIES["kuangliu"])
    load_weights(model, {prefix + key: value for key, value in theirs.state_dict().items()})
    same(model.state_dict(), theirs.state_dict(), 0)
