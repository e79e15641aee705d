"""When the backend is chosen, and what it asks of the host. None of these runs a kernel."""

import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from densenet_efficient import DenseNet, use_backend, use_route
from densenet_efficient.kernels.accelerator import as_on_accelerator
from densenet_efficient.kernels.selection import VARIABLE, choose_backend
from densenet_efficient.kernels.triton import launch
from densenet_efficient.kernels.triton.backend import TritonBackend
from densenet_efficient.nn import L2Normalize, LayerNorm, LayerNormLSTM
from tests.kernels.triton.ahead_of_time import launches


def test_importing_the_package_does_not_import_triton(pytestconfig):
    code = "import sys, densenet_efficient; sys.exit('triton' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=pytestconfig.rootpath).returncode == 0


def test_cuda_defaults_to_the_torch_backend(monkeypatch, cache):
    monkeypatch.delenv(VARIABLE, raising=False)
    assert choose_backend(torch.device("cuda"), torch.bfloat16)[0] == "torch"


@pytest.mark.parametrize(
    ("dtype", "reason"), [(torch.float64, "no kernels for"), (torch.float32, "TRITON_INTERPRET=1")]
)
def test_forcing_it_where_it_cannot_run_raises(monkeypatch, dtype, reason):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with use_backend("triton"), pytest.raises(RuntimeError, match=reason):
        DenseNet(block_config=(1,)).to(dtype)(torch.zeros(2, 3, 4, 4, dtype=dtype))


def test_forcing_it_leaves_the_normalisation_layers_to_torch(monkeypatch):
    layers = torch.nn.Sequential(LayerNorm(3), L2Normalize(), LayerNormLSTM(3, 2)).double()
    x = torch.randn(4, 3, dtype=torch.float64, requires_grad=True)
    results = []
    for name in ("triton", "torch"):
        monkeypatch.setenv(VARIABLE, name)
        out = layers(x)[0]
        results.append((out, *torch.autograd.grad(out.sum(), x)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_buffer_to_write_must_have_adjacent_channels():
    buffer = TritonBackend(2, (3, 5), torch.float32, torch.device("cpu")).empty(7, torch.float32)
    assert launch.matrix(buffer[:, 2:5])[1] == 7
    for foreign in (buffer.contiguous(), buffer[:, :, :, :3], buffer[:, ::2]):
        with pytest.raises(ValueError, match="unsupported strides"):
            launch.matrix(foreign)


@pytest.mark.parametrize("allowed", [False, True])
def test_tf32_follows_the_switch_for_convolutions(allowed):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=allowed):
        calls = launches(torch.float32, 8, 8)
    precisions = {call.constants["PRECISION"] for call in calls if "pointwise" in call.kernel}
    assert precisions == {"tf32" if allowed else "ieee"}


class Waits(TorchDispatchMode):
    """Lists the operators that, on a GPU, would bring values to the host or send them from it."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        if tags & set(func.tags) or func is torch.ops.aten.lift_fresh.default:
            self.found.append(func)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_a_step_never_needs_a_value_on_the_host(backend):
    model = DenseNet(4, (2, 2), small_inputs=False, drop_rate=0.1, recompute_bottleneck=True)
    model.features.denseblock1.denselayer1.norm1.momentum = None
    model.features.denseblock1.denselayer2.norm1.eval()
    x = torch.randn(2, 3, 16, 16)
    with (
        launch.dry_run.set(lambda _: None),
        use_backend(backend),
        use_route("fused"),
        as_on_accelerator.set(True),
        Waits() as waits,
    ):
        loss = model(x).sum()
        loss.backward()
        assert waits.found == []
        loss.item()
    assert waits.found == [torch.ops.aten._local_scalar_dense.default]
