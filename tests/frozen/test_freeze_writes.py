"""Changes to a frozen model that reach its weights or its code by unusual ways."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.optim.swa_utils import update_bn

from densenet_efficient import DenseNet, _torch, explain, freeze
from densenet_efficient.frozen import modules
from tests.support import needs_native, same

pytestmark = needs_native


@pytest.fixture
def x():
    return torch.randn(4, 3, 8, 8).double()


@pytest.fixture
def pair():
    """A frozen model and the plain one."""
    ours, plain = (DenseNet(4, (2, 2), efficient=on).double().eval() for on in (True, False))
    plain.load_state_dict(ours.state_dict())
    return freeze(ours), plain.requires_grad_(False)


def conv(model):
    return model.features.denseblock1.denselayer2.conv1


def test_ordinary_weights_are_watched_without_a_copy_also_after_loading(pair, x):
    frozen, plain = pair
    for _ in range(2):
        frozen(x)
        assert all(map(_torch.is_sealed, frozen.features.parameters()))
        frozen.load_state_dict(plain.state_dict())


def test_a_write_while_the_weights_are_being_packed_is_not_missed(pair, x, monkeypatch):
    frozen, plain = pair
    program = modules.Program

    def interrupted(*args):
        packed = program(*args)
        monkeypatch.undo()
        conv(frozen).weight.data.mul_(3)
        return packed

    conv(frozen).weight.mul_(2), conv(plain).weight.mul_(6)
    monkeypatch.setattr(modules, "Program", interrupted)
    frozen(x)
    same(frozen(x), plain(x))


def test_an_alias_through_dlpack_stays_the_weight(pair, x):
    frozen, plain = pair
    alias = torch.from_dlpack(conv(frozen).weight)
    for weight in (alias, conv(frozen).weight, alias):
        frozen(x)
        weight.mul_(2), conv(plain).weight.mul_(2)
        same(frozen(x), plain(x))


def test_a_tensor_that_is_no_parameter_gets_its_gradient(pair, x):
    for model in pair:
        prune.identity(conv(model), "weight").weight_mask.requires_grad_()
        model(x).square().sum().backward()
    same(*(conv(model).weight_mask.grad for model in pair))


@pytest.mark.parametrize("in_parent", [False, True])
def test_update_bn_refills_the_statistics(pair, x, in_parent):
    frozen, plain = pair
    update_bn([x, 2 * x], nn.Sequential(frozen).train() if in_parent else frozen)
    update_bn([x, 2 * x], plain)
    same(frozen(x), plain(x))
    assert {block.route for block in explain(frozen, x)} == {"frozen"}


@pytest.mark.parametrize(("owner", "name"), [(nn.ReLU, "forward"), (F, "conv2d")])
def test_code_that_is_replaced_after_freezing_runs(pair, x, monkeypatch, owner, name):
    frozen, plain = pair
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: 2 * original(*args, **kwargs))
    same(frozen(x), plain(x))


def test_a_shallow_copy_of_a_block_runs_its_own_layers(pair):
    blocks = [copy.copy(model.features.denseblock1) for model in pair]
    for block in blocks:
        block._modules = {"denselayer1": block.denselayer1}
    features = torch.randn(2, 24, 4, 4).double()
    same(*(block(features) for block in blocks))


def test_nothing_in_a_frozen_model_asks_for_gradients(x):
    class Scaled(DenseNet):
        def train(self, mode=True):
            super().train(mode)
            self.classifier.requires_grad_()

        def forward(self, x):
            return super().forward(x) * self.scale

    model = Scaled(4, (2,)).double()
    model.scale = torch.ones((), requires_grad=True)
    assert not freeze(model).eval()(x).requires_grad
