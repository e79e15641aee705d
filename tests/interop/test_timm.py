"""The models that `import densenet_efficient.timm` registers."""

import importlib

import pytest
import torch

from tests.support import images, library, routes, same, scramble, step

NARROW = {"growth_rate": 4, "block_config": (1, 2, 1, 2), "num_classes": 5}


@pytest.fixture
def timm():
    module = library("timm")
    importlib.import_module("densenet_efficient.timm")
    return module


def pair(timm, **options):
    theirs = scramble(timm.create_model("densenet121", **NARROW, **options)).double()
    ours = timm.create_model("efficient_densenet121", **NARROW, **options).double()
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


@pytest.mark.parametrize("name", ["densenet121", "densenet161", "densenet169", "densenet201"])
def test_it_has_timms_own_shape_and_weights(timm, name):
    ours, theirs = (timm.create_model(n, device="meta") for n in (f"efficient_{name}", name))
    assert [p.shape for p in ours.parameters()] == [p.shape for p in theirs.parameters()]
    assert ours.pretrained_cfg == theirs.pretrained_cfg | {"architecture": f"efficient_{name}"}


def test_it_trains_as_timms_does(timm):
    (ours, theirs), x = pair(timm, in_chans=1), images(size=(2, 1, 64, 64))
    same(step(ours, x), step(theirs, x))
    assert routes(ours, x) == ["fused"] * 4


@pytest.mark.parametrize("indices", [(0,), (1, 2, 4)])
def test_features_only(timm, indices):
    (ours, theirs), x = (
        pair(timm, features_only=True, out_indices=indices),
        images(size=(2, 3, 64, 64)),
    )
    same(ours(x), theirs(x))
    assert set(routes(ours, x)) <= {"fused"}


@pytest.mark.parametrize("stride", [8, 16])
def test_output_stride(timm, stride):
    model = timm.create_model(
        "efficient_densenet121", **NARROW, features_only=True, output_stride=stride
    )
    x = images(size=(2, 3, 64, 64)).float()
    assert [64 // y.shape[2] for y in model(x)] == model.feature_info.reduction()
    assert model.feature_info.reduction()[-1] == stride and routes(model, x) == ["fused"] * 4


def test_layer_decay(timm):
    def groups(model):
        optimizer = library("timm.optim").create_optimizer_v2(model, "adamw", 0.1, layer_decay=0.8)
        return [(group["lr_scale"], len(group["params"])) for group in optimizer.param_groups]

    ours, theirs = map(groups, pair(timm))
    assert ours == theirs and len(ours) > 4


def test_pretrained_from_a_file_and_the_hubs_format(timm, tmp_path):
    theirs, x = (
        timm.create_model("densenet121", **NARROW | {"num_classes": 1000}).eval(),
        torch.randn(1, 3, 32, 32),
    )
    torch.save(theirs.state_dict(), tmp_path / "weights.pth")
    shape = {key: NARROW[key] for key in ("growth_rate", "block_config")}
    overlay = {"file": str(tmp_path / "weights.pth")}
    ours = timm.create_model("efficient_densenet121", True, pretrained_cfg_overlay=overlay, **shape)
    library("timm.models._hub").save_for_hf(ours, tmp_path / "hub", model_args=shape)
    again = timm.create_model(f"local-dir:{tmp_path / 'hub'}", pretrained=True).eval()
    same([ours.eval()(x), again(x)], [theirs(x)] * 2, 1e-4)
    assert routes(again, x) == ["fused"] * 4
