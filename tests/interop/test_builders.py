import hashlib
import http.server
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
import torchvision
from torchvision.models import DenseNet121_Weights

import densenet_efficient
from densenet_efficient import DenseNet, densenet121, densenet264, load_weights
from densenet_efficient.errors import InputError
from tests.interop.test_weights import monai_nets, old_names, prefixed
from tests.support import library, routes, same, scramble


@pytest.mark.parametrize("name", ["densenet121", "densenet161", "densenet169", "densenet201"])
def test_architectures_are_torchvisions(name):
    with torch.device("meta"):
        ours, theirs = (
            getattr(source, name)() for source in (densenet_efficient, torchvision.models)
        )
    assert {k: v.shape for k, v in ours.state_dict().items()} == {
        k: v.shape for k, v in theirs.state_dict().items()
    }


def test_densenet264():
    with torch.device("meta"):
        model = densenet264(weights=False)
    assert sum(isinstance(m, (torch.nn.Conv2d, torch.nn.Linear)) for m in model.modules()) == 265
    assert model.num_features == 2688
    with pytest.raises(ValueError, match="no weights for densenet264"):
        densenet264(weights="DEFAULT")


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A stand-in for the published file, which has the old key names and the old format."""
    model, path = (
        scramble(torchvision.models.densenet121()).eval(),
        tmp_path_factory.mktemp("hub") / "file",
    )
    torch.save(old_names(model.state_dict()), path, _use_new_zipfile_serialization=False)
    return model, path


@pytest.fixture
def theirs(published, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.hub, "_hub_dir", str(tmp_path))
    (tmp_path / "checkpoints").mkdir()
    shutil.copy(published[1], tmp_path / "checkpoints" / Path(DenseNet121_Weights.DEFAULT.url).name)
    return published[0]


@pytest.mark.parametrize(
    "arguments",
    [
        {"weights": "DEFAULT", "memory_efficient": False},
        {"weights": "IMAGENET1K_V1", "progress": False},
        {"weights": DenseNet121_Weights.IMAGENET1K_V1, "memory_efficient": True},
        {"pretrained": True},
        {"weights": True},
    ],
)
def test_weights_from_the_cache(theirs, arguments):
    model = densenet121(**arguments).eval()
    same(model.state_dict(), theirs.state_dict(), 0)
    assert routes(model, torch.randn(1, 3, 32, 32)) == ["fused"] * 4


def test_weights_are_downloaded_and_cached(published, tmp_path, monkeypatch):
    content, requests = published[1].read_bytes(), []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(content)

    monkeypatch.setattr(torch.hub, "_hub_dir", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        name = f"densenet121-{hashlib.sha256(content).hexdigest()[:8]}.pth"
        monkeypatch.setattr(
            DenseNet121_Weights.DEFAULT.value,
            "url",
            f"http://127.0.0.1:{server.server_port}/{name}",
        )
        try:
            for _ in range(2):
                same(densenet121(weights="DEFAULT").state_dict(), published[0].state_dict(), 0)
            assert requests == [f"/{name}"]
            (tmp_path / "checkpoints" / name).unlink()
            content = content[:-1] + bytes([content[-1] ^ 1])
            with pytest.raises(RuntimeError, match="invalid hash"):
                densenet121(weights="DEFAULT")
            assert not list((tmp_path / "checkpoints").iterdir())
        finally:
            server.shutdown()


@pytest.mark.parametrize("channels", [1, 2, 4, 6])
def test_a_new_head_and_an_adapted_stem(theirs, channels):
    model = densenet121(weights="DEFAULT", num_classes=3, in_channels=channels).eval()
    grey = torch.randn(1, 1, 32, 32)
    same(
        model.features.conv0(grey.repeat(1, channels, 1, 1)),
        theirs.features.conv0(grey.repeat(1, 3, 1, 1)),
        1e-4,
    )
    same(model.features[1:].state_dict(), theirs.features[1:].state_dict(), 0)
    assert model(grey.repeat(1, channels, 1, 1)).shape == (1, 3)


@pytest.mark.parametrize("weights", ["IMAGENET21K", torchvision.models.DenseNet169_Weights.DEFAULT])
def test_wrong_weights(weights):
    with pytest.raises(ValueError, match="IMAGENET1K_V1"):
        densenet121(weights=weights)


def test_hubconf():
    root = str(Path(__file__).parents[2])
    model = torch.hub.load(root, "densenet121", source="local", num_classes=2)
    assert isinstance(model, densenet_efficient.DenseNet) and model.num_classes == 2


THIN = {"growth_rate": 4, "block_config": (2, 2), "num_init_features": 8}


@pytest.mark.parametrize("depth", [121, 161, 169, 201, 264])
def test_one_seed_gives_torchvisions_first_weights(depth):
    torch.manual_seed(3)
    ours = getattr(densenet_efficient, f"densenet{depth}")(**THIN)
    torch.manual_seed(3)
    same(ours.state_dict(), torchvision.models.DenseNet(**THIN).state_dict(), 0)


def test_a_fresh_model_has_small_logits_in_eval():
    with torch.no_grad():
        assert densenet121().eval()(torch.randn(2, 3, 32, 32)).abs().max() < 10


@pytest.mark.parametrize("dims", [1, 2, 3])
def test_builders_scale_by_fan_in_and_densenet_by_fan_out(dims):
    shape = {"block_config": (1,), "num_init_features": 64, "growth_rate": 32, "spatial_dims": dims}
    for build, fan in ((densenet121, 128), (densenet_efficient.DenseNet, 32)):
        weight = build(**shape, num_classes=0).features.denseblock1.denselayer1.conv2.weight
        assert weight.std().item() == pytest.approx((2 / (fan * 3**dims)) ** 0.5, rel=0.05)


@pytest.fixture
def file(tmp_path):
    """A model with 14 classes, and the path of its weights."""
    model = scramble(densenet121(**THIN, num_classes=14)).eval()
    torch.save({"state_dict": model.state_dict()}, tmp_path / "model.pt")
    return model, tmp_path / "model.pt"


@pytest.mark.parametrize("spell", [str, Path, lambda path: str(path.parent)])
@pytest.mark.parametrize("build", [densenet121, densenet264])
def test_weights_from_a_path_keep_their_head(file, build, spell):
    model = build(weights=spell(file[1]), **THIN)
    assert model.num_classes == 14
    same(model.state_dict(), file[0].state_dict(), 0)


@pytest.mark.parametrize("classes", [0, 3, 14])
@pytest.mark.filterwarnings("error")
def test_other_classes_give_a_new_head(file, classes):
    model = densenet121(weights=file[1], num_classes=classes, **THIN)
    assert model.num_classes == classes
    part = "" if classes == 14 else "features"
    same(model.get_submodule(part).state_dict(), file[0].get_submodule(part).state_dict(), 0)


def test_a_head_that_cannot_be_kept_is_dropped_only_on_request(file):
    theirs, path = file
    theirs.classifier = torch.nn.Sequential(theirs.classifier, torch.nn.Linear(14, 2))
    torch.save(theirs.state_dict(), path)
    with pytest.raises(InputError, match="pass num_classes"):
        densenet121(weights=path, **THIN)
    with pytest.warns(UserWarning, match=r"untrained.*classifier\.1\.weight \(2, 14\)"):
        model = densenet121(weights=path, num_classes=2, **THIN)
    same(model.features.state_dict(), theirs.features.state_dict(), 0)


@pytest.mark.parametrize(
    ("arrange", "named"),
    [
        (lambda trunk, head: trunk | prefixed("fc.")(head), "fc.weight"),
        (lambda trunk, head: trunk | {"classifier.weight": head["weight"]}, "classifier.weight"),
        (lambda trunk, head: {"trunk": trunk, "head": head}, "head.weight"),
    ],
)
@pytest.mark.filterwarnings("ignore:.* also holds")
def test_a_head_that_is_left_is_named(file, arrange, named):
    theirs, path = file
    torch.save(
        arrange(theirs.features.state_dict(prefix="base."), theirs.classifier.state_dict()), path
    )
    with pytest.warns(UserWarning, match=f"classifier is untrained.*{named}"):
        densenet121(weights=path, num_classes=14, **THIN)


@pytest.mark.parametrize("classes", [{}, {"num_classes": 14}])
@pytest.mark.filterwarnings("error")
def test_a_head_beside_the_trunk_is_kept(file, classes):
    theirs, path = file
    torch.save(
        torch.nn.ModuleDict({"base": theirs.features, "classifier": theirs.classifier}), path
    )
    same(densenet121(weights=path, **classes, **THIN).state_dict(), theirs.state_dict(), 0)


@pytest.mark.parametrize(("before", "after"), [(3, 1), (1, 3), (2, 5), (4, 3)])
@pytest.mark.parametrize("dims", [2, 3])
def test_the_stem_of_a_file_adapts(tmp_path, before, after, dims):
    theirs = scramble(densenet121(**THIN, in_channels=before, spatial_dims=dims)).eval()
    torch.save(theirs.state_dict(), tmp_path / "w.pt")
    model = densenet121(weights=tmp_path / "w.pt", **THIN, in_channels=after, spatial_dims=dims)
    grey = torch.randn(1, 1, *[16] * dims)
    same(model.eval()(torch.cat([grey] * after, 1)), theirs(torch.cat([grey] * before, 1)), 1e-4)


@pytest.mark.parametrize("channels", [1, 3])
def test_inflated_weights_answer_equal_slices_as_they_did_one(file, channels):
    theirs, path = file
    model = densenet121(weights=path, **THIN, in_channels=channels, spatial_dims=3).eval()
    grey = torch.randn(1, 1, 16, 16)
    features = model.features(grey[:, :, None].repeat(1, channels, 96, 1, 1))
    # The middle slice is too far from the ends to see their padding.
    same(features[:, :, 6], theirs.features(grey.repeat(1, 3, 1, 1)), 1e-4)


def test_the_download_inflates(theirs):
    weight = densenet121(weights="DEFAULT", spatial_dims=3).features.conv0.weight
    same(weight, torch.stack([theirs.features.conv0.weight / 7] * 7, 2), 0)


def test_a_monai_file(tmp_path):
    theirs = scramble(monai_nets().DenseNet(3, 1, 2, 8, 4, (2, 2))).eval()
    torch.save(theirs.state_dict(), tmp_path / "w.pt")
    model = densenet121(weights=tmp_path / "w.pt", **THIN, spatial_dims=3, in_channels=1).eval()
    same(model(x := torch.randn(2, 1, 12, 12, 12)), theirs(x), 1e-4)


@pytest.mark.parametrize(
    "change", [{"growth_rate": 2}, {"small_inputs": True}, {"spatial_dims": 1}]
)
def test_a_file_of_another_network(file, change):
    with pytest.raises(InputError, match=r"(?s)model\.pt.*does not match.*wrong size"):
        densenet121(weights=file[1], **THIN | change)


def test_a_state_dict_and_a_snapshot_are_weights(published, tmp_path):
    state = published[0].state_dict()
    torch.save(state, tmp_path / "pytorch_model.bin")
    for source in (state, tmp_path, str(tmp_path)):
        same(densenet121(weights=source).state_dict(), state, 0)
    with pytest.raises(ValueError, match=r"^the weights must be .* not DenseNet$"):
        densenet121(weights=published[0])


def test_load_weights_takes_torchvisions_names(theirs, published):
    for name in ("DEFAULT", DenseNet121_Weights.IMAGENET1K_V1):
        same(load_weights(densenet121(), name).state_dict(), published[0].state_dict(), 0)
    with pytest.raises(ValueError, match="no weights for densenet7"):
        load_weights(DenseNet(2, [1, 1]), "DEFAULT")


@pytest.mark.slow
def test_a_local_file_does_not_import_torchvision(published):
    code = (
        "import sys, densenet_efficient as d; d.densenet121(weights=sys.argv[1]); "
        "assert 'torchvision' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, published[1]], check=True)


@pytest.mark.slow
def test_weights_by_their_name_on_the_hub():
    timm, x = library("timm"), torch.randn(1, 3, 64, 64)
    ours = densenet121(weights="hf-hub:timm/densenet121.ra_in1k").eval()
    expected = timm.create_model("densenet121.ra_in1k", pretrained=True).eval()(x)
    torch.testing.assert_close(ours(x), expected, rtol=1e-3, atol=1e-3)
