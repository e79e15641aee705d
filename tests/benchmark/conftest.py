import pytest

from densenet_efficient.app.benchmark import compare, system


@pytest.fixture
def in_this_process(monkeypatch):
    """Saves starting a process for each measurement."""
    monkeypatch.setattr(compare, "in_worker", lambda _, measure, *args, **__: measure(*args))
    monkeypatch.setattr(compare, "SHORTEST_ROUND", 0.001)
    for name in ("limit_memory", "reset_peak", "fma_peak"):
        monkeypatch.setattr(system, name, lambda *_: None)
