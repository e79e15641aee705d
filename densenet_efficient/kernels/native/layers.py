"""Hands the tensors of `densenet_efficient.nn` to the C++ kernels."""

from array import array

import torch
from torch import Tensor

from ..interface import LayerKernels, dense, sum_dtype
from ..layer_norm import Second
from ..lstm import Recurrence, TorchLSTM, Trace
from . import abi

_ROWS_IN_A_SUM = 1024  # longer float32 sums would lose accuracy


def _threads(work: int, grain: int) -> int:
    """Return a thread count that gives each thread at least `grain` units of work."""
    return max(1, min(torch.get_num_threads(), work // grain))


def _call(name: str, like: Tensor, threads: int, *arguments: object) -> None:
    abi.call(abi.library(), name, abi.new_job(like.dtype, threads=threads), abi.prepare(arguments))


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
    task = rows, width, parts, float(eps), *operands[:3], *vectors, dx, dg, dw
    _call("de_layer_norm_second", x, threads, task)
    return dx, dg, dw.sum(0)


def unit_rows(x: Tensor, dim: int, eps: float) -> tuple[Tensor, Tensor]:
    """The L2-normalised `x` and its norms, where `dim` is the innermost axis of a dense tensor."""
    shape = list(x.shape)
    shape[dim] = 1
    y, norms = torch.empty_like(x), x.new_empty(shape, dtype=sum_dtype(x.dtype))
    _unit_rows(eps, dense(x.movedim(dim, -1)), y, norms, None, None)
    return y, norms


def unit_rows_backward(
    y: Tensor, norms: Tensor, dy: Tensor, d_norms: Tensor, dim: int, eps: float
) -> Tensor:
    y, dy = dense(y.movedim(dim, -1)), dense(dy.movedim(dim, -1))
    dx = torch.empty_like(y)
    _unit_rows(eps, dx, y, dense(norms), dy, dense(d_norms))
    return dx.movedim(-1, dim)


def _unit_rows(eps: float, x: Tensor, *others: Tensor | None) -> None:
    task = x.numel() // x.shape[-1], x.shape[-1], float(eps), x, *others
    _call("de_unit_rows", x, _threads(x.numel(), 2**14), task)


class NativeLSTM(TorchLSTM):
    def matmul(self, a: Tensor, b: Tensor, out: Tensor, add: bool = False) -> None:
        matrices = map(_matrix, (a, b, out))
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
        _call("de_lstm_backward", d_out, threads, steps, *grads, sums)
        return *grads, sums.sum(0)


def _matrix(x: Tensor) -> tuple:
    """Describe a contiguous or transposed matrix. torch's stride is arbitrary for a size of 1."""
    return x, x.shape, (x.shape[1], 1) if x.is_contiguous() else (1, x.shape[0])


def _steps(run: Recurrence, trace: Trace, hidden: Tensor, cell: Tensor, out: Tensor) -> tuple:
    sizes = torch.frombuffer(array("q", run.sizes), dtype=torch.int64)
    tensors = run.weight, run.affine, trace, hidden, cell, out
    return sizes, len(run.sizes), out.shape, run.descending, float(run.eps), tensors


LAYER_KERNELS = LayerKernels(second_derivative, NativeLSTM(), unit_rows, unit_rows_backward)
