import pytest
from PIL import Image

from densenet_efficient.app.data import sources
from densenet_efficient.app.data.config import DataConfig
from densenet_efficient.app.data.table import read_table


@pytest.fixture(autouse=True)
def _no_downloads(monkeypatch):
    monkeypatch.setattr(sources, "download", lambda *_: pytest.fail("tried to download"))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("study")
    for folder in ("scans", "a", "b"):
        (root / folder).mkdir()
    for index in range(40):
        Image.new("L", (4, 4), index).save(root / f"scans/{index}.png")
    for folder in "ab":
        Image.new("L", (4, 4)).save(root / folder / "twin.png")
    return root


@pytest.fixture
def read(root):
    def read(content, **flags):
        path = root / "labels.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        source = read_table(path, DataConfig(**flags))
        source.check()
        return source

    return read
