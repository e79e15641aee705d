import pytest
import torch

from tests.nn.support import BACKENDS, ENGINES, engine


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)


@pytest.fixture(params=ENGINES)
def every_build(request):
    with engine(request.param):
        yield request.param


@pytest.fixture(params=BACKENDS)
def each_backend(request):
    with engine(request.param):
        yield request.param
