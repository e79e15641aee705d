"""The constructor, the errors and timm's habits."""

import copy
import inspect
import io
import math

import pytest
import torch
from torch import nn

from densenet_efficient import DenseBlock, DenseNet, Transition, densenet121
from tests.support import images, matches_plain, routes, same, small, step, twins


def test_defaults_are_bc100():
    model = DenseNet()
    assert sum(p.numel() for p in model.parameters()) == 769_162
    assert list(inspect.signature(DenseNet).parameters)[:9] == [
        *("growth_rate", "block_config", "compression", "num_init_features", "bn_size"),
        *("drop_rate", "num_classes", "small_inputs", "efficient"),
    ]


def test_names_are_torchvisions():
    ours, theirs = twins()
    assert [name for name, _ in ours.named_modules()] == [
        name for name, _ in theirs.named_modules()
    ]
    assert list(ours.state_dict()) == list(twins(efficient=False)[0].state_dict())
    theirs.load_state_dict(ours.state_dict(), strict=True)


def test_convolutions_start_from_fan_out():
    for conv in (
        m for m in DenseNet(24, (6, 6), num_init_features=48).modules() if isinstance(m, nn.Conv2d)
    ):
        fan_out = conv.out_channels * math.prod(conv.kernel_size)
        assert conv.weight.std().item() == pytest.approx(math.sqrt(2 / fan_out), rel=0.06)


@pytest.mark.parametrize(
    "bad",
    [
        {"growth_rate": 0}, {"growth_rate": 1.5}, {"block_config": ()}, {"block_config": 16},
        {"block_config": (2, 0)}, {"compression": 0}, {"compression": 1.5}, {"bn_size": -1},
        {"num_init_features": "24"}, {"drop_rate": 2}, {"drop_rate": float("nan")},
        {"num_classes": -1}, {"efficient": "False"}, {"in_channels": 0}, {"drop_after": "all"},
        {"spatial_dims": 4}, {"pool_stride": 0}, {"pool_stride": (2, 2, 2)},
        {"pool_stride": [(2, 2)]}, {"norm_layer": nn.BatchNorm2d(3)}, {"small_inputs": None},
    ],
)  # fmt: skip
def test_bad_arguments_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        DenseNet(**{"block_config": (1, 1, 1), **bad})


@pytest.mark.parametrize("efficient", [True, False])
@pytest.mark.parametrize(
    ("size", "message"),
    [
        ((2, 3, 16, 3), "too small"),
        ((3, 8, 8), "4 dimensions"),
        ((1, 3, 4, 4), "more than 1 value"),
    ],
)
def test_bad_inputs_are_named(efficient, size, message):
    with pytest.raises(ValueError, match=message):
        DenseNet(block_config=(1, 1, 1), efficient=efficient)(torch.randn(size))


def test_a_block_refuses_the_wrong_channels_or_type():
    with pytest.raises(ValueError, match="have 5 channels"):
        DenseBlock(2, 4)(torch.randn(2, 5, 4, 4))
    with pytest.raises(RuntimeError, match=r"(?i)double|dtype"):
        DenseBlock(2, 4)(images(size=(2, 4, 4, 4)))


def test_thin_volumes():
    arguments = {
        "spatial_dims": 3,
        "in_channels": 1,
        "small_inputs": False,
        "block_config": (1,) * 4,
    }
    x = images(size=(2, 1, 50, 64, 18))
    with pytest.raises(ValueError, match="pool_stride"):
        small(**arguments)(x)
    model = small(**arguments, pool_stride=[(2, 2, 2), (2, 2, 2), (2, 2, 1), (2, 2, 1)])
    assert model.features(x).shape[2:] == (1, 2, 2) and routes(model, x) == ["fused"] * 4
    matches_plain(model, x)


def test_features_slice_and_run_child_by_child():
    (ours, theirs), x = twins(), images()
    expected = theirs.features(x)
    assert isinstance(ours.features, nn.Sequential) and (expected < 0).any()
    for cut in range(1, len(ours.features)):
        same(ours.features[cut:](ours.features[:cut](x)), expected)
    same(nn.Sequential(*ours.features)(x), expected)
    assert isinstance(ours.features.transition1, Transition)


def test_heads():
    model, x = small().eval(), images()
    features = model.forward_features(x)
    assert features.shape[1] == model.num_features and features.min() == 0
    same(model.forward_head(features), model(x))
    model.reset_classifier(0)
    same(model(x), features.mean((2, 3)))
    same(model(x), model.forward_head(features, pre_logits=True))
    model.reset_classifier(0, "")
    same(model(x), features)
    model.reset_classifier(7)
    assert (
        model(x).shape == (3, 7) and model.num_classes == model.get_classifier().out_features == 7
    )
    assert small(num_classes=0)(x).shape == (3, model.num_features)


def test_intermediates_are_timms():
    timm = pytest.importorskip("timm")
    ours, x = densenet121().double(), images(size=(2, 3, 64, 64))
    theirs = timm.create_model("densenet121", features_only=True).double()
    theirs.load_state_dict(dict(zip(theirs.state_dict(), ours.features.state_dict().values())))
    last, stages = ours.forward_intermediates(x)
    same(stages, theirs(x))
    same(last, ours.forward_features(x))
    same(ours.forward_intermediates(x, 2, intermediates_only=True), stages[-2:])
    early = ours.forward_intermediates(x, [2, -4], intermediates_only=True, stop_early=True)
    same(early, [stages[2], stages[1]])
    with pytest.raises(ValueError, match="5 stages"):
        ours.forward_intermediates(x, [5])


def test_copies_and_pickles():
    model, x, file = small(small_inputs=False), images(), io.BytesIO()
    step(model, x)
    torch.save(model, file)
    file.seek(0)
    copies = [
        copy.deepcopy(model),
        torch.load(file, weights_only=False),
        copy.deepcopy(model).to("cpu"),
    ]
    expected = step(model, x)
    for other in copies:
        assert routes(other, x) == ["fused", "fused"]
        same(step(other, x), expected, 0)


def test_the_meta_device():
    with torch.device("meta"):
        empty = DenseNet(4, (2, 3), num_init_features=6, bn_size=2, num_classes=5)
        assert empty(torch.empty(2, 3, 8, 8)).shape == (2, 5)
    model, x = small(), images()
    empty.to_empty(device="cpu").double().load_state_dict(model.state_dict())
    same(step(empty, x), step(model, x))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(engine, mode, training):
    ours, theirs = (model.train(training) for model in twins(engine.device))
    x = images(engine.device)
    with mode():
        with engine():
            out = ours(x)
        same(out, theirs(x))
    same(step(ours, x, engine), step(theirs, x))


@pytest.mark.parametrize("efficient", [True, False])
@pytest.mark.parametrize("act_layer", [None, torch.nn.SiLU])
@pytest.mark.parametrize("name", ["features", "features.norm5"])
@pytest.mark.parametrize(
    "register", ["register_full_backward_hook", "register_full_backward_pre_hook"]
)
@pytest.mark.filterwarnings("ignore:Full backward hook is firing")
def test_a_backward_hook_on_the_last_feature_map(efficient, act_layer, name, register):
    model, x, seen = small(efficient=efficient, act_layer=act_layer), images(), []
    expected = step(copy.deepcopy(model), x)
    getattr(model.get_submodule(name), register)(lambda *arguments: seen.append(arguments[-1][0]))
    same(step(model, x), expected)
    assert [grad.shape for grad in seen] == [model.features(x).shape]
