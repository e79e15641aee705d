"""The autograd Function for a whole dense block, and its custom operators for torch.compile."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _torch
from ..guards.context import FunctionContext, needs_plain_backward, no_autocast
from ..guards.layout import empty_in_format
from ..guards.wanted import wanted_gradients
from ..kernels.interface import Filter, in_memory, sum_dtype
from ..kernels.torch_backend import apply_window
from ..kernels.triton import default as triton_default
from ..kernels.triton.launch import LaunchError
from . import saving
from .accelerator import AcceleratorPass
from .passes import BlockPass
from .plain_backward import plain_backward, plain_norm
from .spec import BlockSpec, StepTensors, Tensors, from_text, group_tensors, to_text
from .stem import StemPass


def fused_block(spec: BlockSpec, x: Tensor, steps: Sequence[StepTensors]) -> Sequence[Tensor]:
    """Return the block's output and its channels' means and variances, in `lay_out`'s order."""
    tensors = [tensor for step in steps for tensor in step]
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, *tensors)):
        spec = spec._replace(
            copies_weights=spec.stem is not None or not _can_checksum_weights(spec, x)
        )
        return _Block.apply(spec, x.detach(), _Anchor.apply(x), *tensors)
    if torch.compiler.is_compiling():
        return _forward_operator(to_text(spec), x, tensors, False)
    return _forward(spec, x, tensors, save=False)


def _can_checksum_weights(spec: BlockSpec, x: Tensor) -> bool:
    """Whether weights can be checksummed instead of copied. Copies are quadratic in depth."""
    on_cpu = x.is_cpu and not spec.accelerator and spec.backend != "triton"
    return on_cpu and not torch.compiler.is_compiling() and _torch.saved_tensor_hooks() is None


class _Anchor(torch.autograd.Function):
    """An expanded zero that takes no memory and stands in for a tensor in the autograd graph.

    A double backward needs the block's input. Its values are already among the saved features,
    so saving its anchor is enough.
    """

    @staticmethod
    def forward(ctx: FunctionContext, x: Tensor) -> Tensor:
        return x.new_zeros(()).expand(x.shape)

    @staticmethod
    def backward(ctx: FunctionContext, grad: Tensor) -> Tensor:
        return grad


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: FunctionContext, spec: BlockSpec, x: Tensor, anchor: Tensor, *tensors: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if torch.compiler.is_compiling():  # the compiler removes copies made outside the operator
            out, *saved = _forward_operator(to_text(spec), x, list(tensors), True)
        else:
            out, *saved = _forward(spec, x, tensors, save=True)
        vectors, weights = saving.to_copy(spec, x.dtype, tensors)
        places, split = vectors + weights, len(saved) - len(vectors) - len(weights)
        saved, kept = saved[:split], saving.replaced(tensors, dict(zip(places, saved[split:])))
        ctx.spec, ctx.count = spec, len(tensors)
        ctx.save_for_backward(anchor, *kept, *saved, *([] if spec.stem is None else [x]))
        if not torch.compiler.is_compiling():
            ctx.originals = {place: _in_the_graph(tensors[place]) for place in places}
        if not spec.copies_weights:
            ctx.compared = [place for place in saving.recomputing(spec) if place not in weights]
            ctx.checksums = saving.checksums([tensors[place] for place in ctx.compared])
        ctx.mark_non_differentiable(saved[0])
        return out, saved[0]

    @staticmethod
    def backward(ctx: FunctionContext, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        anchor, *kept = ctx.saved_tensors
        tensors, saved, needed = kept[: ctx.count], kept[ctx.count :], wanted_gradients(ctx)[2:]
        peers = ctx.spec.peers
        if not ctx.spec.copies_weights:
            saving.check_unchanged([tensors[place] for place in ctx.compared], ctx.checksums)
        if peers is not None and (torch.is_grad_enabled() or not _torch.has_storage(grad)):
            raise RuntimeError("SyncBatchNorm's backward pass cannot be differentiated or batched")
        if peers is None and needs_plain_backward(grad):
            with torch.no_grad():
                x = _make_pass(ctx.spec, anchor.shape, anchor, tensors).read_input(saved)
            joined = {i: _in_place_of(old, tensors[i]) for i, old in ctx.originals.items()}
            tensors = saving.replaced(tensors, joined)
            plain = functools.partial(_plain_block, ctx.spec, x)
            return None, None, *plain_backward(plain, [anchor, *tensors], needed, grad)
        spec, size, wanted = ctx.spec, list(anchor.shape), needed[1:]
        if spec.stem is not None:
            spec = spec._replace(stem=spec.stem._replace(input_grad=needed[0]))
        if torch.compiler.is_compiling():
            grads = iter(_backward_operator(to_text(spec), size, grad, tensors, saved, wanted))
        else:
            grads = iter(_backward(spec, size, grad, tensors, saved, wanted))
        if peers is not None and peers.idle:
            grads = map(torch.zeros_like, grads)
        incoming = next(grads)
        rest = [next(grads) if need else None for need in wanted]
        return None, None, incoming if needed[0] else None, *rest


def _in_the_graph(x: Tensor | None) -> Tensor:
    """Return `x`, or an anchor if `x` is a computed weight, which must not outlive backward."""
    assert x is not None
    if x.is_leaf or x.dim() == 1:
        return x
    with torch.enable_grad():
        return _Anchor.apply(x)


def _in_place_of(original: Tensor, copy: Tensor) -> Tensor:
    """Return a tensor with the values of `copy`, whose gradient flows to `original`."""
    with torch.enable_grad():
        joined = original.clone()
    joined.detach().copy_(copy)
    return joined


def _forward(spec: BlockSpec, x: Tensor, tensors: Tensors, save: bool) -> list[Tensor]:
    """Return the results of `BlockPass.forward` and, if `save`, the copies of the parameters."""
    tensors = _in_memory(tensors)
    copies = saving.copies(spec, x.dtype, tensors) if save else {}
    tensors = saving.replaced(tensors, copies)
    while True:
        try:
            with no_autocast(x):
                return [*_make_pass(spec, x.shape, x, tensors).forward(x, save), *copies.values()]
        except LaunchError as error:
            _give_up_triton(spec, error)


def _backward(
    spec: BlockSpec,
    size: list[int],
    grad: Tensor,
    tensors: Tensors,
    saved: list[Tensor],
    needed: list[bool],
) -> list[Tensor]:
    """Return the gradients of the input, whose shape is `size`, and of the needed `tensors`."""
    wanted = group_tensors([x if need else None for x, need in zip(tensors, needed)])
    while True:
        block = _make_pass(spec, size, grad, tensors)
        block.wanted = wanted
        try:
            with no_autocast(grad):
                incoming = block.backward(grad, saved)
        except LaunchError as error:
            _give_up_triton(spec, error)
        else:
            rest = [x for grads in block.grads for x in grads]
            return [incoming, *[x for x, need in zip(rest, needed) if need and x is not None]]


def _in_memory(tensors: Tensors) -> Tensors:
    return [x if x is None else in_memory(x) for x in tensors]


def _make_pass(spec: BlockSpec, size: Sequence[int], like: Tensor, tensors: Tensors) -> BlockPass:
    if spec.falls_back and triton_default.failure() is not None:
        spec = spec._replace(backend="torch", accelerator=True)
    kind = StemPass if spec.stem is not None else AcceleratorPass if spec.accelerator else BlockPass
    return kind(spec, size, like, group_tensors(tensors))


def _give_up_triton(spec: BlockSpec, error: LaunchError) -> None:
    """Disable Triton. A pass has no side effects, so it can restart with torch's kernels."""
    if not spec.falls_back:
        raise error
    triton_default.disable(str(error))


@torch.library.custom_op("densenet_efficient::block", mutates_args=())
def _forward_operator(spec: str, x: Tensor, tensors: Tensors, save: bool) -> list[Tensor]:
    return _forward(from_text(spec), x, tensors, save)


@_forward_operator.register_fake
def _(spec: str, x: Tensor, tensors: Tensors, save: bool) -> list[Tensor]:
    copies = saving.copies(from_text(spec), x.dtype, tensors) if save else {}
    return [*_make_pass(from_text(spec), x.shape, x, tensors).placeholders(save), *copies.values()]


@torch.library.custom_op("densenet_efficient::block_backward", mutates_args=())
def _backward_operator(
    spec: str,
    size: list[int],
    grad: Tensor,
    tensors: Tensors,
    saved: list[Tensor],
    needed: list[bool],
) -> list[Tensor]:
    first, *rest = _backward(from_text(spec), size, grad, tensors, saved, needed)
    # The compiler relies on the strides that the fake implementation below returns, even if a
    # saved-tensor hook has changed those of the weights.
    return [first, *(g.contiguous() for g in rest)]


@_backward_operator.register_fake
def _(
    spec: str, size: list[int], grad: Tensor, tensors: Tensors, _: object, needed: list[bool]
) -> list[Tensor]:
    block = from_text(spec)
    if block.stem is not None and not block.stem.input_grad:
        size = [0, *size[1:]]
    first = empty_in_format(size, block.channels_last, grad.dtype, grad.device)
    wanted = (t for t, need in zip(tensors, needed) if need and t is not None)
    return [first, *(t.new_empty(t.shape, dtype=sum_dtype(grad.dtype)) for t in wanted)]


def _plain_block(
    spec: BlockSpec, values: Tensor, anchor: Tensor, *tensors: Tensor | None
) -> Tensor:
    """The same block in operations that autograd can differentiate again."""
    features = [values + anchor]
    x = features[0]
    for index, (step, own) in enumerate(zip(spec.steps, group_tensors(tensors))):
        if spec.stem is not None:
            x = _convolve(x, own, spec.stem.arguments)
        x = plain_norm(x, own.norm_weight, own.norm_bias, own.mean, own.var, step.eps)
        x = step.activation(x)
        if not step.weight_size:
            assert spec.window is not None
            return apply_window(x, spec.window)
        assert own.conv_weight is not None
        x = _convolve(x, own, Filter(own.conv_weight, step.dilation).arguments)
        if own.keep is not None:
            x = x * own.keep * step.keep_scale
        if not spec.bottleneck or index % 2 == 1:
            features.append(x)
            x = torch.cat(features, 1)
    return x


def _convolve(x: Tensor, own: StepTensors, arguments: tuple) -> Tensor:
    assert own.conv_weight is not None
    bias = None if own.conv_bias is None else own.conv_bias.to(x.dtype)
    return torch.convolution(x, own.conv_weight.to(x.dtype), bias, *arguments)
