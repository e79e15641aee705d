"""Hands the tensors of `densenet_efficient.nn` to the C++ kernels."""

from ctypes import c_int64

import torch
from torch import Tensor

from ..interface import LayerKernels, dense, sum_dtype
from ..layer_norm import Second
from ..lstm import Recurrence, TorchLSTM, Trace
from . import abi

_ROWS_IN_A_SUM = 1024  # more would cost a float32 sum its accuracy


def _threads(work: int, grain: int) -> int:
    """As many as get a grain of work each: less is not worth waking a thread for."""
    return max(1, min(torch.get_num_threads(), work // grain))


def _call(name: str, like: Tensor, threads: int, *arguments: object) -> None:
    job = abi.Job(dtype=abi.DTYPES[like.dtype], threads=abi.threads(threads))
    abi.call(abi.library(), name, job, *arguments)


def second_derivative(
    operands: Second, eps: float, want_dx: bool, want_dg: bool
) -> tuple[Tensor | None, Tensor | None, Tensor]:
    x, real = operands.x, sum_dtype(operands.x.dtype)
    rows, width = x.shape
    threads = min(rows, _threads(x.numel(), 2**14))
    parts = threads * (rows // (threads * _ROWS_IN_A_SUM) + 1)
    vectors = [
        x.new_full((width,), default, dtype=real) if vector is None else vector
        for vector, default in zip(operands[3:], (1, 0, 0))
    ]
    dx, dg = (torch.empty_like(x) if wanted else None for wanted in (want_dx, want_dg))
    dw = x.new_zeros(parts, width, dtype=real)
    addresses = (None if t is None else t.data_ptr() for t in (*operands[:3], *vectors, dx, dg, dw))
    task = abi.LayerNormSecond(rows, width, parts, eps, *addresses)
    _call("de_layer_norm_second", x, threads, task)
    return dx, dg, dw.sum(0)


def unit_rows(x: Tensor, dim: int, eps: float) -> tuple[Tensor, Tensor]:
    """The L2-normalised `x` and its norms, where `dim` is the innermost axis of a dense tensor."""
    shape = list(x.shape)
    shape[dim] = 1
    y, norms = torch.empty_like(x), x.new_empty(shape, dtype=sum_dtype(x.dtype))
    _unit_rows(eps, dense(x.movedim(dim, -1)), y, norms)
    return y, norms


def unit_rows_backward(
    y: Tensor, norms: Tensor, dy: Tensor, d_norms: Tensor, dim: int, eps: float
) -> Tensor:
    y, dy = dense(y.movedim(dim, -1)), dense(dy.movedim(dim, -1))
    dx = torch.empty_like(y)
    _unit_rows(eps, dx, y, dense(norms), dy, dense(d_norms))
    return dx.movedim(-1, dim)


def _unit_rows(eps: float, x: Tensor, *others: Tensor) -> None:
    addresses = (t.data_ptr() for t in (x, *others))
    task = abi.UnitRows(x.numel() // x.shape[-1], x.shape[-1], eps, *addresses)
    _call("de_unit_rows", x, _threads(x.numel(), 2**14), task)


class NativeLSTM(TorchLSTM):
    def matmul(self, a: Tensor, b: Tensor, out: Tensor, add: bool = False) -> None:
        matrices = (abi.Matrix(m.data_ptr(), *m.shape, *_strides(m)) for m in (a, b, out))
        _call("de_matmul", a, _threads(a.shape[0] * b.numel(), 2**17), *matrices, add)

    def forward(
        self, run: Recurrence, trace: Trace, hidden: Tensor, cell: Tensor, out: Tensor, keep: bool
    ) -> None:
        threads = _threads(len(hidden) * run.weight.numel(), 2**16)
        _call("de_lstm", out, threads, _steps(run, trace, hidden, cell, out), keep)

    def backward(
        self, run: Recurrence, trace: Trace, d_hidden: Tensor, d_cell: Tensor, d_out: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        threads = _threads(len(d_hidden) * run.weight.numel(), 2**16)
        grads = torch.empty_like(trace.from_input), torch.empty_like(trace.from_hidden)
        sums = d_out.new_zeros(threads, len(run.affine))
        steps = _steps(run, trace, d_hidden, d_cell, d_out)
        _call("de_lstm_backward", d_out, threads, steps, *(t.data_ptr() for t in (*grads, sums)))
        return *grads, sums.sum(0)


def _strides(matrix: Tensor) -> tuple[int, int]:
    """Those of a contiguous or transposed matrix. torch's are arbitrary on an axis of size 1."""
    return (matrix.shape[1], 1) if matrix.is_contiguous() else (1, matrix.shape[0])


def _steps(run: Recurrence, trace: Trace, hidden: Tensor, cell: Tensor, out: Tensor) -> abi.Steps:
    count, (rows, width) = len(run.sizes), out.shape
    addresses = (t.data_ptr() for t in (run.weight, run.affine, *trace, hidden, cell, out))
    sizes = (c_int64 * count)(*run.sizes)
    return abi.Steps(sizes, count, rows, width, run.descending, run.eps, *addresses)


LAYER_KERNELS = LayerKernels(second_derivative, NativeLSTM(), unit_rows, unit_rows_backward)
