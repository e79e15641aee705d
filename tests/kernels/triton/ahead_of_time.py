"""Finds every variant of every kernel that the backend can ask for, and compiles it."""

import functools
import itertools
from types import SimpleNamespace
from unittest import mock

import torch

from densenet_efficient.kernels.activations import RELU
from densenet_efficient.kernels.interface import Filter, Norm, Pending, Statistics, Window
from densenet_efficient.kernels.triton import launch, tuning
from densenet_efficient.kernels.triton.backend import TritonBackend


def launches(dtype, inputs, outputs, activation=RELU):
    """What each primitive launches, in every mode, for these widths."""
    backend = TritonBackend(2, (4, 4), dtype, torch.device("cpu"))
    pooled = TritonBackend(2, (2, 2), dtype, torch.device("cpu")).empty(inputs, dtype)

    def pending(width, sums=torch.float32):
        buffers = backend.empty(width, sums), backend.empty(width, dtype).zero_()
        return Pending(*buffers, *torch.zeros(3 if sums == torch.float32 else 4, width))

    into, grad = pending(inputs), pending(outputs)
    log = []
    with launch.dry_run.set(log.append):
        backend.statistics(into.values, Statistics(into.p, into.q))
        backend.finish(into)
        for flag in (False, True):
            norm = Norm(into.p, into.q, *[into.p if flag else None] * 2, 1e-5, flag, activation)
            window = Window(flag, (2, 2), (2, 2), (0, 0))
            backend.pool(into.values, norm, window, pooled)
            backend.pool_backward(norm, window, pooled, into)
            for size in (1, 3):
                weight = torch.zeros(outputs, inputs, size, size, dtype=dtype)
                conv = Filter(weight, (1, 1))
                statistics = Statistics(grad.p, grad.q) if flag else None
                backend.conv(into.values, norm, conv, grad.values, statistics)
                backend.conv_backward(norm, conv, grad, into, flag, flag)
                # As a bottleneck: `into` has this reader alone, or `grad` had just one.
                alone = pending(inputs, backend.sole_reader_type(weight))
                backend.conv_backward(norm, conv, grad, alone, False, flag)
                backend.conv_backward(norm, conv, pending(outputs, dtype), into, flag, flag)
    return log


def variant(call):
    """All that Triton compiles a launch for."""
    types = [x.dtype if isinstance(x, torch.Tensor) else type(x) for x in call.arguments]
    return call.kernel, *types, *sorted(call.constants.items())


@functools.cache
def variants(dtype):
    """One launch of each variant, over widths on both sides of every threshold in `tuning`."""
    found = {}
    widths = [1, 16, 17, 48, 64, 65, 68, tuning.MOST_OUTPUTS, tuning.MOST_OUTPUTS + 4, 512]
    for tf32, inputs, outputs in itertools.product((False, True), (1, 12, 32), widths):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=tf32):
            for call in launches(dtype, inputs, outputs):
                found.setdefault(variant(call), call)
    return list(found.values())


def compile_for(capability, call):
    """Compile through Triton's own launch path, with a stand-in for the GPU's driver."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    stand_in = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda _: 0,
    )
    with mock.patch.object(driver, "_active", stand_in):
        kernel = launch.find_kernel(call.kernel)
        return kernel.warmup(*call.arguments, grid=call.grid, **call.constants)
