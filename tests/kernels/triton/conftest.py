"""Where the kernels run: on a GPU, or on the CPU in the process that test_interpreter.py starts.

Triton reads TRITON_INTERPRET once, when it is imported, so one process cannot do both.
"""

import importlib.util
import os

import pytest
import torch

from densenet_efficient.kernels.triton import launch

NEEDS_GPU = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"


@pytest.fixture(autouse=True)
def _needs_triton():
    if importlib.util.find_spec("triton") is None:
        pytest.skip("Triton is not installed")


@pytest.fixture(params=["interpreter" if INTERPRETING else pytest.param("gpu", marks=NEEDS_GPU)])
def target(request, monkeypatch):
    """The device that runs Triton kernels in this process, with TF32 off."""
    if INTERPRETING:
        from tests.kernels.triton import watchful

        watchful.install(monkeypatch)
        # So that small tensors, too, give each program several tiles.
        monkeypatch.setattr(launch, "ASSUMED_MULTIPROCESSORS", 1)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield torch.device("cpu" if INTERPRETING else "cuda")
