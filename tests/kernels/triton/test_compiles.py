"""Every variant of every kernel, compiled for GPUs that need not be present."""

import os
import re

import pytest
import torch

from densenet_efficient.kernels.activations import KINDS, Activation
from densenet_efficient.kernels.triton import tuning
from densenet_efficient.kernels.triton.backend import DTYPES
from tests.kernels.triton.ahead_of_time import compile_for, launches, variants

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(INTERPRETING, reason="the interpreter replaces the compiler"),
]

# What a program may have on sm_86 and sm_89. sm_80 allows 163 KiB and sm_90 227 KiB.
SHARED_BYTES = 99 << 10
KERNELS = [
    *("measure", "norm_relu", "norm_relu_backward", "finish"),
    *("pointwise", "pointwise_backward", "pool", "pool_backward"),
]


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("capability", [80, 90], ids="sm_{}".format)
def test_compiles_and_fits(capability, dtype, kernel):
    assert {call.kernel for call in variants(dtype)} == set(KERNELS)
    calls = [call for call in variants(dtype) if call.kernel == kernel]
    assert {call.constants["ALIGN"] for call in calls} == {1, tuning.VECTOR}
    for call in calls:
        compiled = compile_for(capability, call)
        code = compiled.asm["ptx"]
        assert compiled.asm["cubin"]
        assert f".target sm_{capability}" in code
        assert compiled.metadata.shared <= SHARED_BYTES

        atomics = set(re.findall(r"\b(?:atom|red)\.\S+", code))
        assert atomics <= {"atom.global.gpu.acq_rel.add.u32"}
        products = re.findall(r"mma(?:_async)?\.sync\S+", code)
        assert all(re.search(r"k\d+(\.row\.col)?\.f32\.", product) for product in products)
        tf32 = call.constants.get("PRECISION") == "tf32"
        assert any("tf32" in product for product in products) == tf32
        if call.constants["ALIGN"] > 1:
            assert re.search(r"st\.global\.v[24]", code)


def test_sizes_and_modes_compile_nothing_new():
    """So the variants above are all that a GPU ever runs for ReLU."""
    checked = {compile_for(80, call).hash for call in variants(torch.bfloat16)}
    for inputs, outputs in [(1, 1), (16, 16), (48, 3), (20, 96), (64, 300)]:
        calls = launches(torch.bfloat16, inputs, outputs)
        assert {compile_for(80, call).hash for call in calls} <= checked


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "relu"])
def test_each_other_activation_compiles(kind):
    """It is a constant of the kernels that read a norm. Those above are ReLU's."""
    calls = launches(torch.bfloat16, 32, 48, Activation(kind, KINDS[kind].defaults))
    for name in ("pointwise", "pointwise_backward"):
        call = next(call for call in calls if call.kernel == name)
        assert compile_for(90, call).metadata.shared <= SHARED_BYTES
