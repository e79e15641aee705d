"""How the native kernels use threads: whose they are, their scratch, and how work divides."""

import ctypes
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from densenet_efficient import DenseNet, densenet121
from densenet_efficient.kernels.interface import Filter, Norm, Pending, Statistics, Window
from densenet_efficient.kernels.native import abi
from densenet_efficient.kernels.native.backend import NativeBackend
from tests.support import (
    images,
    loss_of,
    needs_native,
    pretending,
    same,
    skipping_zeros,
    small,
    torch_threads,
)

pytestmark = needs_native
MIB = 2**20


def gradients(model, x):
    return torch.autograd.grad(loss_of(model(x)), list(model.parameters()))


@pytest.mark.parametrize("build", abi.usable_builds())
def test_the_library_brings_no_threads(build):
    (path,) = abi.FOLDER.glob(f"lib_{build}.*")
    assert not any(name in path.read_bytes() for name in (b"GOMP_", b"__kmpc", b"pthread_create"))


def test_every_turn_comes_from_torchs_loop():
    body = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
    model, x, calls = small().eval(), images(), []

    @ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * 3, body, ctypes.c_void_p)
    def backwards_in_turn(begin, end, grain, turn, context):
        calls.append(end - begin)
        for i in reversed(range(begin, end)):
            turn(i, i + 1, context)
        return 0

    address = ctypes.cast(backwards_in_turn, ctypes.c_void_p).value
    with torch_threads(3):
        expected = gradients(model, x)
        with mock.patch.object(abi, "_parallel_for", lambda: address):
            same(gradients(model, x), expected, 0)
    assert set(calls) == {3}


def test_from_several_python_threads():
    model, x = small().eval(), images()
    with torch_threads(2), ThreadPoolExecutor(3) as pool:
        expected = gradients(model, x)
        same(list(pool.map(lambda _: gradients(model, x), range(6))), [expected] * 6)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
@pytest.mark.filterwarnings("ignore:.*fork")
@torch.no_grad()
def test_after_a_fork():
    model, x = small().eval(), images()
    with torch_threads(2):
        expected = model(x)
        if (child := os.fork()) == 0:
            try:
                signal.alarm(60)
                torch.set_num_threads(1)  # as torch itself needs, and DataLoader's workers do
                os._exit(int(not torch.allclose(model(x), expected)))
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        same(model(x), expected, 0)


class Asking(NativeBackend):
    """Notes the scratch that each kernel asks for. No kernel runs, so buffers repeat one tile."""

    def empty(self, channels, dtype):
        return torch.zeros(1, channels, abi.TILE, dtype=dtype).expand(2, -1, -1)

    def _call(self, name, *arguments):
        library, job = self._session
        self.wanted.append(abi.invoke(library, name, job, abi.prepare(arguments)))


@pytest.mark.parametrize("build", abi.usable_builds())
@settings(max_examples=60)
@given(
    st.lists(st.integers(1, 12) | st.integers(1, 3000), min_size=1, max_size=3),
    st.integers(1, 40) | st.integers(1, 2000),
    st.integers(1, 40) | st.integers(1, 600),
    st.sampled_from([1, 3, 3]),
    st.sampled_from([1, 1, 2, 700]),
    st.sampled_from(list(abi.DTYPES)),
    st.sampled_from([1, 2, 7, 64]),
    st.sampled_from(["always", "never"]),
)
@example([8, 80, 80], 128, 32, 3, 1, torch.float32, 64, "never")
@example([3000, 3000, 3000], 300, 600, 3, 700, torch.float64, 2, "never")
@example([3000, 3000], 128, 16, 3, 1, torch.float32, 64, "always")
@example([3000, 1], 128, 160, 3, 1, torch.float32, 64, "always")
@example([3000, 3000], 2000, 512, 1, 1, torch.float32, 64, "always")
def test_scratch_is_a_mebibyte_a_thread(
    build, shape, inputs, outputs, size, dilation, dtype, count, when
):
    backend = Asking(2, shape, dtype, torch.device("cpu"))
    backend.wanted, real, ones = [], backend.sum_dtype, (1,) * len(shape)
    vector = torch.empty(max(inputs, outputs), dtype=real)
    norm = Norm(vector, vector, None, None, 0.1, True)
    weight = torch.empty(outputs, inputs, *[size] * len(shape), dtype=real)
    conv = Filter(weight, (dilation,) * len(shape))
    x, out = backend.empty(inputs, dtype), backend.empty(outputs, dtype)
    grad, into = (Pending(values, values, vector, vector, vector) for values in (out, x))
    largest = next(
        window
        for n in range(1000, 0, -1)
        if (window := Window(False, (*ones[1:], n), ones, (0,) * len(shape))).fits([n] * len(shape))
    )
    chosen = mock.patch.dict(os.environ, {abi.BUILD_VARIABLE: build})
    with skipping_zeros(when), pretending(count), chosen:
        backend.statistics(x, Statistics(vector, vector))
        backend.conv(x, norm, conv, out, Statistics(vector, vector))
        backend.conv_backward(norm, conv, grad, into, True, True)
        backend.pool_backward(norm, largest, x, into)
    # Beside the threads' own there are a packed copy of the weights, padded, and their sums.
    shared = 2 * (inputs + 64) * (outputs * weight[0, 0].numel() + 64) * weight.element_size()
    assert min(backend.wanted) > 0 and max(backend.wanted) <= count * MIB + shared


def test_skipping_zeros_takes_no_more_scratch_in_a_bottlenecks_backward():
    def wanted(inputs, when):
        backend, vector = (
            Asking(16, (14, 14), torch.float32, torch.device("cpu")),
            torch.ones(inputs),
        )
        backend.wanted, conv = [], Filter(torch.empty(128, inputs, 1, 1), (1, 1))
        maps = (backend.empty(channels, torch.float32) for channels in (128, inputs))
        grad, into = (Pending(values, values, vector, vector, vector) for values in maps)
        with skipping_zeros(when), pretending(2):
            backend.conv_backward(
                Norm(vector, vector, None, None, 0.1, True), conv, grad, into, True, True
            )
        return backend.wanted[0]

    for inputs in range(64, 1024, 32):
        assert 0 < wanted(inputs, "always") <= wanted(inputs, "never")


@pytest.mark.parametrize(
    ("build", "size", "count"),
    [
        (DenseNet, (64, 3, 32, 32), 32),
        (DenseNet, (1, 3, 32, 32), 8),
        (densenet121, (16, 3, 224, 224), 32),
        (densenet121, (1, 3, 224, 224), 8),
    ],
)
def test_every_kernel_has_a_task_for_every_thread(build, size, count):
    real, tasks = abi.call, {}

    def counting(library, name, job, *arguments):
        job.fewest_tasks = sys.maxsize
        real(library, name, job, *arguments)
        tasks[name] = min(tasks.get(name, sys.maxsize), job.fewest_tasks)

    with pretending(count), mock.patch.object(abi, "call", counting):
        build()(torch.randn(size)).sum().backward()
    tasks.pop("de_prefer_huge_pages", None)
    assert len(tasks) == (8 if build is DenseNet else 12)
    assert all(count <= n < sys.maxsize for n in tasks.values()), tasks
