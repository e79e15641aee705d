"""The device "sim": an accelerator whose memory is the host's and whose kernels are the CPU's.

Once added it is the process's accelerator for good, so its tests have a run of their own. With
SIMULATED=cuda the package takes CUDA's path on it, and with SIMULATED=other that of any other
device. It needs a C++ compiler, and compiles once for each release of torch.
"""

import functools
import os
import types
from pathlib import Path
from unittest import mock

import torch

aten = torch.ops.aten
_kept = []  # a library's kernels go when it does


def add(path):
    if path not in ("cuda", "other"):
        raise ValueError(f"SIMULATED must be cuda or other, not {path!r}")
    _compile()
    module = types.ModuleType("torch.sim")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        synchronize=lambda device=None: None,
        _is_in_bad_fork=lambda: False,
        # Its random numbers are the CPU's, so one seed gives the same masks on both.
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    )
    torch.utils.rename_privateuse1_backend("sim")
    torch._register_device_module("sim", module)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    _kept.append(library := torch.library.Library("aten", "IMPL"))
    library.impl("_efficientzerotensor", torch.zeros, "PrivateUse1")  # the CPU's has no memory
    library.impl("_copy_from", torch.library.fallthrough_kernel, "Negative")
    for pool in (aten.avg_pool3d.out, aten.avg_pool3d_backward.grad_input):
        library.impl(pool.overloadpacket.default, functools.partial(_widened, pool), "PrivateUse1")
    if path == "cuda":
        _take_cudas_path(library)


def _compile():
    import ninja
    from torch.utils.cpp_extension import load

    name = "sim_" + torch.__version__.partition("+")[0].replace(".", "_")
    # torch looks for ninja on PATH, which lacks the bin of a venv that is not activated.
    with mock.patch.dict(os.environ, PATH=ninja.BIN_DIR + os.pathsep + os.environ["PATH"]):
        source = str(Path(__file__).with_suffix(".cpp"))
        load(name, [source], extra_cflags=["-O0", "-w"], is_python_module=False)


def _widened(operator, x, *arguments):
    """For what the CPU has no half-precision kernel for."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    wide = [value.to(dtype) if torch.is_tensor(value) else value for value in (x, *arguments)]
    out = {operator._schema.arguments[-1].name: wide[0].new_empty(0)}
    return operator(*wide, **out).to(x.dtype)


def _take_cudas_path(library):
    from densenet_efficient import _device
    from densenet_efficient.app.training import learner
    from densenet_efficient.kernels import accelerator

    _device.CHANNELS_LAST_DEVICES += ("sim",)
    learner.FUSED_ON += ("sim",)
    has_cudnn = accelerator.has_cudnn
    accelerator.has_cudnn = lambda x: x.device.type == "sim" or has_cudnn(x)
    library.impl("cudnn_batch_norm", _cudnn_norm, "PrivateUse1")
    library.impl("cudnn_batch_norm_backward", _cudnn_norm_backward, "PrivateUse1")


def _as_cudnn_demands(maps, vectors):
    """The checks in torch's cudnn/BatchNorm.cpp, and the alignment of cuDNN's vector loads."""
    for x in maps:
        assert x.dtype in (torch.float32, torch.float16) and x.dtype == maps[0].dtype
        assert x.shape == maps[0].shape and x.is_contiguous(memory_format=torch.channels_last)
    for vector in vectors:
        assert vector.dtype == torch.float32 and vector.shape == maps[0].shape[1:2]
        assert vector.is_contiguous()
    assert all(x.data_ptr() % 16 == 0 for x in (*maps, *vectors))


def _cudnn_norm(x, weight, bias, mean, var, training, momentum, eps):
    _as_cudnn_demands([x], [weight, bias, *([] if training and mean is None else [mean, var])])
    results = torch.native_batch_norm(x, weight, bias, mean, var, training, momentum, eps)
    return *results, x.new_empty(0, dtype=torch.uint8)


def _cudnn_norm_backward(x, grad, weight, _mean, _var, mean, inverse_std, eps, reserve):
    _as_cudnn_demands([x, grad], [weight, mean, inverse_std])
    assert reserve.dtype == torch.uint8 and reserve.device == x.device
    vectors = weight, None, None, mean, inverse_std
    return aten.native_batch_norm_backward(grad, x, *vectors, True, eps, [True] * 3)
