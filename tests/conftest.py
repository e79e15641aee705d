import contextlib
import os
import re
from typing import NamedTuple

import pytest
import torch
from hypothesis import HealthCheck, settings

from densenet_efficient import use_backend, use_route
from densenet_efficient.kernels.accelerator import as_on_accelerator
from densenet_efficient.kernels.selection import BACKENDS
from densenet_efficient.kernels.triton import default as triton_default
from tests.simulated import device as simulated
from tests.simulated import graphs

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # tests reach no outside host

if "PYTEST_XDIST_WORKER" in os.environ:
    # OpenMP's threads spin while they wait, so workers that share cores would crawl.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

if path := os.environ.get("SIMULATED"):
    simulated.add(path)

GPU = "sim" if path else "cuda"
CUDA = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
MARKS = {"cpu": [], "cuda": CUDA, "sim": [pytest.mark.simulated]}


def pytest_terminal_summary(terminalreporter):
    """Lists for .ci/run the tests that lacked something which another release of torch may have."""
    if (path := os.environ.get("SKIPPED_TESTS")) and "PYTEST_XDIST_WORKER" not in os.environ:
        with open(path, "a", encoding="utf-8") as file:
            for report in terminalreporter.stats.get("skipped", ()):
                if re.search("not import|not installed|TorchScript", report.longrepr[2]):
                    print(report.nodeid, file=file)


class Engine(NamedTuple):
    """One way to run a block."""

    route: str
    backend: str
    device: str
    accelerator: bool | None = None  # runs on CPU tensors the code that an accelerator runs

    @contextlib.contextmanager
    def __call__(self):
        with (
            use_route(self.route),
            use_backend(self.backend),
            as_on_accelerator.set(self.accelerator),
        ):
            yield


def _on(backend, device, route=None):
    missing = BACKENDS[backend].missing()
    marks = [
        *MARKS[device],
        pytest.mark.skipif(bool(missing), reason=str(missing)),
    ]
    name = "-".join(filter(None, (route, backend, device)))
    return pytest.param(Engine(route or "fused", backend, device), marks=marks, id=name)


ACCELERATOR = pytest.param(Engine("fused", "torch", "cpu", accelerator=True), id="accelerator-cpu")
PRIMITIVES = [_on("native", "cpu"), _on("torch", "cpu")]
FUSED = [*PRIMITIVES, ACCELERATOR, _on("torch", GPU)]
LAYERWISE = [_on("torch", device, "layerwise") for device in ("cpu", GPU)]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture(params=FUSED)
def fused(request):
    return request.param


@pytest.fixture(params=PRIMITIVES)
def primitives(request):
    """The engines that call a backend's primitives."""
    return request.param


@pytest.fixture(params=FUSED + LAYERWISE)
def engine(request):
    return request.param


@pytest.fixture(params=[*FUSED, *LAYERWISE, _on("triton", "cuda")])
def narrow_engine(request):
    """For tests without float64, which Triton's kernels do not take."""
    return request.param


@pytest.fixture(params=["cpu", pytest.param(GPU, marks=MARKS[GPU])])
def device(request):
    return request.param


@pytest.fixture(params=[pytest.param(GPU, marks=MARKS[GPU])])
def gpu(request, monkeypatch):
    """A real GPU, or the simulated one with graphs of its own."""
    if request.param == "sim":
        graphs.install(monkeypatch)
    return torch.device(request.param)


@pytest.fixture
def cache(monkeypatch, tmp_path):
    """No record of `check --save`, and no failure of Triton's, before the test or after it."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(triton_default, "_failures", [])
    triton_default._read.cache_clear()
    yield
    triton_default._read.cache_clear()
