import os

import pytest
import torch


@pytest.fixture(params=[pytest.param("sim", marks=pytest.mark.simulated)])
def sim(request):
    if not os.environ.get("SIMULATED"):
        pytest.skip("needs SIMULATED=cuda or SIMULATED=other")
    capacity = torch.ops.sim.set_capacity(2**33)
    torch.accelerator.empty_cache()
    yield torch.device(request.param)
    torch.ops.sim.set_capacity(capacity)
