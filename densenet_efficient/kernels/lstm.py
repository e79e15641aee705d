"""The primitives of a layer-normalised LSTM, in torch operations.

A sequence is a matrix with one step's rows after another's, as in a PackedSequence. A step of n
rows reads and updates the first n rows of the running state. Tensors are contiguous, and all
float32 or all float64.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Recurrence(NamedTuple):
    weight: Tensor  # [4 width, width]
    affine: Tensor  # [14 width], see `split_affine`
    eps: float
    sizes: Sequence[int]  # the rows of each step
    descending: bool  # whether to visit the last step first

    def steps(self) -> list[slice]:
        rows = [slice(end - size, end) for size, end in zip(self.sizes, accumulate(self.sizes))]
        return rows[::-1] if self.descending else rows


class Trace(NamedTuple):
    """What forward saves for each row. Backward recomputes the norms and gates from it."""

    from_input: Tensor  # [rows, 4 width]: the two projections, before their norms
    from_hidden: Tensor
    hidden_before: Tensor  # [rows, width]: the state that the step started from
    cell_before: Tensor


def split_affine(affine: Tensor) -> Sequence[Tensor]:
    """The input and hidden projections' gains, the gates' bias, and the cell's gain and bias."""
    width = affine.shape[0] // 14
    return affine.split([4 * width] * 3 + [width] * 2)


def advance(
    from_input: Tensor,
    from_hidden: Tensor,
    cell: Tensor,
    affine: Sequence[Tensor],
    eps: float,
    norm: Callable[..., Tensor] = F.layer_norm,
) -> tuple[Tensor, Tensor]:
    """Compute the hidden and cell states of one time step."""
    input_gain, hidden_gain, bias, cell_gain, cell_bias = affine
    gates = norm(from_input, bias.shape, input_gain, bias, eps)
    i, f, g, o = (gates + norm(from_hidden, bias.shape, hidden_gain, None, eps)).chunk(4, 1)
    cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
    return o.sigmoid() * norm(cell, cell_bias.shape, cell_gain, cell_bias, eps).tanh(), cell


class TorchLSTM:
    def matmul(self, a: Tensor, b: Tensor, out: Tensor, add: bool = False) -> None:
        """out = a @ b, or out += a @ b. Either factor may be a transposed view."""
        torch.addmm(out, a, b, beta=int(add), out=out)

    def forward(
        self, run: Recurrence, trace: Trace, hidden: Tensor, cell: Tensor, out: Tensor, keep: bool
    ) -> None:
        """Advance the state in place and fill `out`, given `trace.from_input`.

        With `keep`, also fill the rest of `trace`. Otherwise those tensors hold only one step.
        """
        affine = split_affine(run.affine)
        for rows in run.steps():
            size = rows.stop - rows.start
            h, c, kept = hidden[:size], cell[:size], rows if keep else slice(size)
            if keep:
                trace.hidden_before[rows], trace.cell_before[rows] = h, c
            from_hidden = torch.mm(h, run.weight.T, out=trace.from_hidden[kept])
            h[:], c[:] = advance(trace.from_input[rows], from_hidden, c, affine, run.eps)
            out[rows] = h

    def backward(
        self, run: Recurrence, trace: Trace, d_hidden: Tensor, d_cell: Tensor, d_out: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Backpropagate through the steps, updating `d_hidden` and `d_cell` in place.

        Returns the gradients of `from_input`, `from_hidden` and `affine`.
        """
        input_gain, hidden_gain, bias, cell_gain, cell_bias = split_affine(run.affine)
        # Everything that does not depend on a later step's gradient is computed for all rows at
        # once.
        gates, input_norm = _normalise(trace.from_input, input_gain, bias, run.eps)
        other, hidden_norm = _normalise(trace.from_hidden, hidden_gain, None, run.eps)
        i, f, g, o = gates.add_(other).chunk(4, 1)
        cell = f.sigmoid_() * trace.cell_before + i.sigmoid_() * g.tanh_()
        squashed, cell_norm = _normalise(cell, cell_gain, cell_bias, run.eps)
        d_normed = o.sigmoid_() * (1 - squashed.tanh_().square())
        slopes = g * i * (1 - i), trace.cell_before * f * (1 - f), i * (1 - g * g)
        d_gates = torch.cat([*slopes, squashed * o * (1 - o)], 1, out=other)
        by_gate = d_gates.unflatten(1, (4, -1))
        del slopes

        for rows in run.steps():
            dh, dc = d_hidden[: rows.stop - rows.start], d_cell[: rows.stop - rows.start]
            dh += d_out[rows]
            dc += cell_norm.input_grad(d_normed[rows].mul_(dh), rows)
            by_gate[rows, :3].mul_(dc.unsqueeze(1))
            by_gate[rows, 3].mul_(dh)
            dc *= f[rows]
            torch.mm(hidden_norm.input_grad(d_gates[rows], rows), run.weight, out=dh)

        d_from_input, d_input_gain, d_bias = input_norm.grads(d_gates)
        d_from_hidden, d_hidden_gain, _ = hidden_norm.grads(d_gates)
        d_affine = d_input_gain, d_hidden_gain, d_bias, *cell_norm.grads(d_normed)[1:]
        return d_from_input, d_from_hidden, torch.cat(d_affine)


class _Norm(NamedTuple):
    x: Tensor
    mean: Tensor
    scale: Tensor
    gain: Tensor

    def input_grad(self, grad: Tensor, rows: slice) -> Tensor:
        part = _Norm(self.x[rows], self.mean[rows], self.scale[rows], self.gain)
        return part.grads(grad, parameters=False)[0]

    def grads(self, grad: Tensor, parameters: bool = True) -> tuple[Tensor, Tensor, Tensor]:
        x, mean, scale, gain = self
        # The gain stands in for the bias, of which torch reads only the shape and dtype.
        return torch.ops.aten.native_layer_norm_backward(
            grad, x, gain.shape, mean, scale, gain, gain, [True, parameters, parameters]
        )


def _normalise(x: Tensor, gain: Tensor, bias: Tensor | None, eps: float) -> tuple[Tensor, _Norm]:
    out, mean, scale = torch.native_layer_norm(x, gain.shape, gain, bias, eps)
    return out, _Norm(x, mean, scale, gain)
