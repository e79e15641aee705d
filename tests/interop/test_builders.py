import hashlib
import http.server
import shutil
import threading
from pathlib import Path

import pytest
import torch
import torchvision
from torchvision.models import DenseNet121_Weights

import densenet_efficient
from densenet_efficient import densenet121, densenet264
from tests.interop.test_weights import old_names
from tests.support import routes, same, scramble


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
    """A stand-in for the published file, which has the old key names."""
    model, path = (
        scramble(torchvision.models.densenet121()).eval(),
        tmp_path_factory.mktemp("hub") / "file",
    )
    torch.save(old_names(model.state_dict()), path)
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
        finally:
            server.shutdown()
    assert requests == [f"/{name}"]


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
