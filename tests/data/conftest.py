import pytest

from densenet_efficient.data import sources


@pytest.fixture(autouse=True)
def _no_downloads(monkeypatch):
    monkeypatch.setattr(sources, "download", lambda *_: pytest.fail("tried to download"))
