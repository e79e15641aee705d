"""One layer and direction of a layer-normalised LSTM, with its backward."""

import functools
from collections.abc import Callable, Iterator, Sequence
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ..functional.plain_backward import plain_backward
from ..guards.context import (
    Args,
    FunctionContext,
    is_capturing,
    needs_plain,
    needs_plain_backward,
    no_autocast,
    operators_observed,
)
from ..guards.wanted import wanted_gradients
from ..kernels.interface import dense
from ..kernels.lstm import Recurrence, Trace, advance, split_affine
from ..kernels.selection import BACKENDS, layer_backend, layer_kernels
from .layer_norm import layer_norm

# Backward processes about this many rows at a time, so that the gradients of the input and hidden
# projections are never allocated in full.
_CHUNK_ROWS = 256
_copies: WeakValueDictionary[int, Tensor] = WeakValueDictionary()  # by the id of their weight


def private_copy(weight: Tensor) -> Tensor:
    """Copy a weight for backward, so that an optimizer may step between forward and backward.

    Autocast has the same effect on `nn.LSTM`. Calls share one copy while the weight is unchanged;
    otherwise a loop over time steps would keep one copy per step.
    """
    if torch.compiler.is_compiling() or needs_plain(weight):
        return weight
    if not (torch.is_grad_enabled() and weight.is_leaf and weight.requires_grad):
        return weight
    copy = _copies.get(id(weight))
    alike = copy is not None and (copy.dtype, copy.device) == (weight.dtype, weight.device)
    if copy is None or not alike or is_capturing(weight.device) or not torch.equal(copy, weight):
        copy = _copies[id(weight)] = weight.clone()
    return copy


def lstm_layer(
    tensors: Sequence[Tensor], sizes: Tensor | None, reverse: bool, eps: float
) -> Sequence[Tensor]:
    """Run one layer in one direction. Returns the output and the final hidden and cell states.

    Args:
        tensors: the input, the initial hidden and cell states, the two weights and the affine
            vector, all float32 or all float64. The caller has checked their shapes.
        sizes: a packed input's `batch_sizes`, or None for an input of [steps, batch, features].
    """
    x = tensors[0]
    if any(needs_plain(t) for t in tensors) or operators_observed():
        with no_autocast(x):
            return _plain(tensors, sizes, reverse, eps, None)
    keep = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
    if torch.compiler.is_compiling():
        return _forward_op(list(tensors), sizes, reverse, eps, keep)[:3]
    if keep:
        return _Layer.apply(sizes, reverse, eps, *tensors)
    return _forward(list(tensors), sizes, reverse, eps, keep)[:3]


def _plain(
    tensors: Sequence[Tensor], sizes: Tensor | None, reverse: bool, eps: float, backend: str | None
) -> tuple[Tensor, Tensor, Tensor]:
    x, hidden, cell, weight_ih, weight_hh, affine = tensors
    norm, parts = functools.partial(layer_norm, backend=backend), split_affine(affine)
    projected, outputs = x @ weight_ih.T, []
    steps = projected.unbind() if sizes is None else projected.split(sizes.tolist())
    for step in steps[::-1] if reverse else steps:
        if sizes is None:
            hidden, cell = h, c = advance(step, hidden @ weight_hh.T, cell, parts, eps, norm)
        else:
            size = len(step)
            h, c = advance(step, hidden[:size] @ weight_hh.T, cell[:size], parts, eps, norm)
            hidden, cell = torch.cat([h, hidden[size:]]), torch.cat([c, cell[size:]])
        outputs.append(h)
    join = torch.stack if sizes is None else torch.cat
    return join(outputs[::-1] if reverse else outputs), hidden, cell


def _step_sizes(x: Tensor, batch: int, sizes: Tensor | None) -> list[int]:
    if sizes is None:
        return [batch] * len(x)
    values = sizes.tolist()
    if sum(values) != len(x) or values != sorted(values, reverse=True) or values[-1] < 1:
        raise ValueError(
            "a PackedSequence's batch_sizes must be positive, never rise and add up to its "
            f"{len(x)} rows, but they are {values}"
        )
    return values


def _allocate(tensors: Sequence[Tensor], keep: bool) -> list[Tensor]:
    """Allocate the three results, a scalar for the backend's index, and the `Trace` tensors."""
    x, hidden = tensors[:2]
    (batch, width), rows = hidden.shape, x.numel() // x.shape[-1]
    kept = rows if keep else batch
    results = [x.new_empty(shape) for shape in ((*x.shape[:-1], width), *[hidden.shape] * 2)]
    shapes = (rows, 4 * width), (kept, 4 * width), (kept, width), (kept, width)
    backend = torch.empty((), dtype=torch.int8, device="cpu")
    return [*results, backend, *(x.new_empty(shape) for shape in shapes)]


def _forward(
    tensors: list[Tensor], sizes: Tensor | None, reverse: bool, eps: float, keep: bool
) -> list[Tensor]:
    x, first_hidden, first_cell, weight_ih, weight_hh, affine = map(dense, tensors)
    run = Recurrence(weight_hh, affine, eps, _step_sizes(x, len(first_hidden), sizes), reverse)
    out, hidden, cell, backend, *saved = results = _allocate(tensors, keep)
    # The backend is chosen here and passed on as a tensor, so that compiled graphs also follow
    # `use_backend`.
    backend.fill_(list(BACKENDS).index(name := layer_backend(x)))
    kernels, trace = layer_kernels(name).lstm, Trace(*saved)
    hidden.copy_(first_hidden)
    cell.copy_(first_cell)
    with no_autocast(x):
        kernels.matmul(x.flatten(0, -2), weight_ih.T, trace.from_input)
        kernels.forward(run, trace, hidden, cell, out.flatten(0, -2), keep)
    return results


def _chunks(sizes: Sequence[int]) -> Iterator[tuple[Sequence[int], slice]]:
    first = start = stop = 0
    for end, size in enumerate(sizes, 1):
        stop += size
        if stop - start >= _CHUNK_ROWS or end == len(sizes):
            yield sizes[first:end], slice(start, stop)
            first, start = end, stop


def _allocate_grads(tensors: Sequence[Tensor], needed: Sequence[bool]) -> list[Tensor]:
    """Allocate the gradients. The input's and the weights' are empty unless they are needed."""
    wanted = needed[0], True, True, needed[3], needed[4], True
    return [t.new_empty(t.shape if want else (0,)) for t, want in zip(tensors, wanted)]


def _check_unchanged(tensor: Tensor, shape: tuple[int, ...], like: Tensor) -> None:
    """Raise if `Module.to` replaced a parameter's data, which autograd does not detect."""
    if (tensor.shape, tensor.dtype, tensor.device) != (shape, like.dtype, like.device):
        raise RuntimeError(
            "an LSTM's input or weight has changed its size, dtype or device since forward"
        )


def _backward(
    grads: list[Tensor],
    saved: list[Tensor],
    sizes: Tensor | None,
    reverse: bool,
    eps: float,
    needed: list[bool],
) -> list[Tensor]:
    # Saved-tensor hooks may return tensors with different strides.
    x, hidden, _, weight_ih, weight_hh, affine, backend, *trace = map(dense, saved)
    _check_unchanged(weight_ih, (trace[0].shape[1], x.shape[-1]), trace[0])
    _check_unchanged(weight_hh, (trace[0].shape[1], hidden.shape[1]), trace[0])
    _check_unchanged(x, (*grads[0].shape[:-1], x.shape[-1]), trace[0])
    kernels = layer_kernels(list(BACKENDS)[backend]).lstm
    results = _allocate_grads(saved[:6], needed)
    dx, d_hidden, d_cell, d_weight_ih, d_weight_hh, d_affine = results
    d_out = dense(grads[0]).flatten(0, -2)
    d_hidden.copy_(grads[1])
    d_cell.copy_(grads[2])
    d_affine.zero_()

    chunks = list(_chunks(_step_sizes(x, len(hidden), sizes)))
    with no_autocast(x):
        for done, (steps, rows) in enumerate(chunks if reverse else chunks[::-1]):
            run = Recurrence(weight_hh, affine, eps, steps, not reverse)
            part = Trace(*(t[rows] for t in trace))
            from_input, from_hidden, sums = kernels.backward(
                run, part, d_hidden, d_cell, d_out[rows]
            )
            d_affine += sums
            if needed[0]:
                kernels.matmul(from_input, weight_ih, dx.flatten(0, -2)[rows])
            if needed[3]:
                kernels.matmul(from_input.T, x.flatten(0, -2)[rows], d_weight_ih, add=done > 0)
            if needed[4]:
                kernels.matmul(from_hidden.T, part.hidden_before, d_weight_hh, add=done > 0)
            del from_input, from_hidden
    return results


def _gradients(
    ctx: FunctionContext,
    grads: Sequence[Tensor | None],
    needed: Sequence[bool],
    kernel: Callable[..., list[Tensor]] | None,
) -> list[Tensor | None]:
    """Compute the gradients with `kernel` or, if it is None, with autograd on the plain loop."""
    (reverse, eps), (sizes, *saved) = ctx.settings, ctx.saved_tensors
    x, hidden, backend = saved[0], saved[1], saved[6]
    shapes = (*x.shape[:-1], hidden.shape[1]), hidden.shape, hidden.shape
    given = [x.new_zeros(shape) if g is None else g for g, shape in zip(grads, shapes)]
    if kernel is not None:
        results = kernel(given, saved, sizes, reverse, eps, list(needed))
        return [result if need else None for result, need in zip(results, needed)]

    def joined(tensors: Sequence[Tensor]) -> Tensor:
        return torch.cat([t.reshape(-1) for t in tensors])

    def plain(*tensors: Tensor) -> Tensor:
        return joined(_plain(tensors, sizes, reverse, eps, list(BACKENDS)[backend]))

    return plain_backward(plain, saved[:6], needed, joined(given))


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: FunctionContext, sizes: Tensor | None, reverse: bool, eps: float, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        results = _forward(list(tensors), sizes, reverse, eps, True)
        ctx.settings = reverse, eps
        ctx.save_for_backward(sizes, *tensors, *results[3:])
        return tuple(results[:3])

    @staticmethod
    def backward(ctx: FunctionContext, *grads: Tensor) -> tuple[Tensor | None, ...]:
        plain = any(map(needs_plain_backward, grads)) or operators_observed()
        kernel = None if plain else _backward
        return None, None, None, *_gradients(ctx, grads, wanted_gradients(ctx)[3:], kernel)


# torch.compile sees one operator for forward and one for backward, so the graph does not grow with
# the sequence length.
_forward_op = torch.library.custom_op("densenet_efficient::lstm", _forward, mutates_args=())
_backward_op = torch.library.custom_op(
    "densenet_efficient::lstm_backward", _backward, mutates_args=()
)
_forward_op.register_fake(lambda tensors, sizes, reverse, eps, keep: _allocate(tensors, keep))
_backward_op.register_fake(
    lambda grads, saved, sizes, reverse, eps, needed: _allocate_grads(saved[:6], needed)
)


def _setup_op(ctx: FunctionContext, inputs: Args, output: Sequence[Tensor]) -> None:
    tensors, sizes, reverse, eps, _ = inputs
    ctx.settings = reverse, eps
    ctx.save_for_backward(sizes, *tensors, *output[3:])
    ctx.mark_non_differentiable(*output[3:])
    ctx.set_materialize_grads(False)


def _differentiate_op(ctx: FunctionContext, grads: Sequence[Tensor | None]) -> tuple[object, ...]:
    kernel = None if torch.is_grad_enabled() else _backward_op
    return _gradients(ctx, grads[:3], ctx.needs_input_grad[0], kernel), None, None, None, None


_forward_op.register_autograd(_differentiate_op, setup_context=_setup_op)
