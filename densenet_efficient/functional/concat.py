"""Concatenation, batch norm and ReLU as one autograd Function over shared storage."""

import functools
import math
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import _torch
from ..errors import MemoryFallbackWarning
from ..guards import context
from ..guards.context import FunctionContext
from ..guards.layout import is_channels_last, per_axis
from ..guards.modules import CONVS, has_hooks_within, is_stock
from ..kernels import batch_norm
from ..kernels.interface import Norm, Pending, Statistics, sum_dtype
from ..recompute.replay import Modules, replayed
from ..recompute.versions import check_checksums, checksum, unchecked_versions
from .concat_checks import check_arguments
from .plain_backward import plain_backward, plain_norm
from .running_stats import move_towards, unbiased
from .storage import SharedStorage

_MANY_RESULTS = 3


def concat_bn_relu(
    inputs: Sequence[Tensor],
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    storage: SharedStorage | None = None,
    consumer: nn.Module | None = None,
    reuse_grad: bool = False,
) -> Tensor:
    """Compute `relu(F.batch_norm(torch.cat(inputs, 1), ...))`, saving only the inputs.

    The concatenation and the result are recomputed in the backward pass.

    Args:
        inputs: floating-point tensors of shape `(N, C_i, *)` with 2 to 5 dimensions, which differ
            only in their number of channels. Below, `C` is the sum of the `C_i`.
        running_mean: the running mean, of shape `(C,)`. It is updated in place if `training` is
            True, and only then may it be None.
        running_var: the running variance, of shape `(C,)`. It is updated like `running_mean`, and
            must be None if and only if `running_mean` is.
        weight: the batch norm's scale, of shape `(C,)`. Default: None, for no scale.
        bias: the batch norm's shift, of shape `(C,)`. Default: None, for no shift.
        training: if True, normalise with the batch statistics, and otherwise with the running
            statistics. Default: False.
        momentum: the weight of the batch statistics in the running statistics' update.
            Default: 0.1.
        eps: the value that is added to the variance for numerical stability. Default: 1e-5.
        storage: the `SharedStorage` that the result is written to. The next call with the same
            storage reuses its memory, unless the result is still in use. Default: a new storage.
        consumer: a module to apply to the result, usually a convolution. Autograd then does not
            save the result as that module's input, so many calls can share one storage.
            Default: None.
        reuse_grad: if True, overwrite the incoming gradient with the input gradients. Set it only
            if nothing else reads that gradient, as the other branch of a sum would. It is ignored
            if there is a `consumer`. Default: False.

    Returns:
        The result, of shape `(N, C, *)`, or `consumer(result)` if a `consumer` is given.

    Example:
        >>> import torch
        >>> import torch.nn.functional as F
        >>> from densenet_efficient import concat_bn_relu
        >>> inputs = [torch.randn(2, 3, 8, 8), torch.randn(2, 5, 8, 8)]
        >>> out = concat_bn_relu(inputs, None, None, training=True)
        >>> plain = F.batch_norm(torch.cat(inputs, 1), None, None, training=True).relu()
        >>> torch.allclose(out, plain, atol=1e-5)
        True
    """
    vectors = running_mean, running_var, weight, bias
    arguments = inputs, *vectors, training, momentum, eps, storage, consumer
    return run_concat_bn_relu(check_arguments(*arguments), *arguments[1:], reuse_grad)


def run_concat_bn_relu(
    inputs: Sequence[Tensor],
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    storage: SharedStorage | None,
    consumer: nn.Module | None,
    reuse_grad: bool = False,
    checksums: bool = True,
    measure: Callable[[], Statistics] | None = None,
) -> Tensor:
    """`concat_bn_relu`, once its arguments have been checked.

    Args:
        checksums: whether backward checks that the inputs are unmodified. Pass False if no other
            code can reach them.
        measure: returns the batch statistics, if the caller has a faster way to compute them.
    """

    def plain(modules: Modules, _: bool, xs: Sequence[Tensor]) -> Tensor:
        x = torch.cat(list(xs), 1)
        x = F.batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps).relu()
        return modules[0](x) if modules else x

    consumers = [] if consumer is None else [consumer]
    given = [x for x in (*inputs, weight, bias, running_mean, running_var) if x is not None]
    fallback = next(filter(None, map(context.needs_plain, given)), None)
    # A hook must fire exactly once, but the consumer is either called twice or bypassed.
    if fallback is None and consumers and has_hooks_within(consumers):
        fallback = context.Fallback("its consumer has a hook", "Remove the hook")
    if fallback is not None:
        out = plain(consumers, False, inputs)
        if fallback.cure and getattr(out, "requires_grad", False):
            _warn(f"concat_bn_relu saves no memory, because {fallback.reason}. {fallback.cure}")
        return out
    if torch.compiler.is_compiling():
        return replayed(plain, consumers, inputs)  # the compiler plans the memory itself

    storage = storage or SharedStorage()
    dtype = sum_dtype(_result_type(inputs))
    with torch.no_grad():
        if training:
            mean, var = (
                measure()
                if measure
                else batch_norm.statistics(_concatenate(inputs, storage), overwrite=True)
            )
            if running_mean is not None and running_var is not None:
                count = inputs[0].shape[0] * math.prod(inputs[0].shape[2:])
                move_towards(
                    [running_mean, running_var], [mean, unbiased(var, count)], float(momentum)
                )
        else:
            assert running_mean is not None and running_var is not None
            mean, var = running_mean.to(dtype, copy=True), running_var.to(dtype, copy=True)
    # An optimizer may modify these before backward, so backward recomputes from copies.
    affine = [x if x is None else x.to(dtype, copy=True).contiguous() for x in (weight, bias)]
    # torch's backward reads the weight itself and raises if it was modified, so save it too.
    vectors = mean, var, *affine, weight
    options = _Options(training, eps, reuse_grad and consumer is None, None, checksums)

    if consumer is None:
        out = _ConcatBnRelu.apply(options, storage, *vectors, None, None, *inputs)
        if out.requires_grad and storage._results_in_use() == _MANY_RESULTS:
            _warn(
                "concat_bn_relu saves little memory, because its earlier results are still in use, "
                "as they are if a later operator saves them. Pass that module as its consumer"
            )
        return out
    if conv := _stock_conv(consumer, inputs):
        options = options._replace(conv=conv[0])
        return _ConcatBnRelu.apply(options, storage, *vectors, *conv[1:], *inputs)

    unused = [storage]  # emptied by the first run, so that the graph does not keep the storage

    def body(modules: Modules, again: bool, xs: Sequence[Tensor]) -> Tensor:
        own, settings = SharedStorage() if again else unused.pop(), options
        if again:
            settings = options._replace(checksums=False)
        return modules[0](_ConcatBnRelu.apply(settings, own, *vectors, None, None, *xs))

    return replayed(body, consumers, inputs)


@_torch.constant_when_compiled
def _warn(message: str) -> None:
    warnings.warn(message, MemoryFallbackWarning, stacklevel=3)


class _Options(NamedTuple):
    training: bool
    eps: float
    reuse_grad: bool
    conv: context.Args | None  # torch.convolution's arguments after the bias
    checksums: bool


def _stock_conv(
    consumer: nn.Module, inputs: Sequence[Tensor]
) -> tuple[context.Args, Tensor, Tensor | None] | None:
    """Return a stock convolution's arguments, weight and bias, or None for any other consumer.

    The Function runs such a convolution itself, so that backward need not repeat its forward.
    """
    if not is_stock(consumer, CONVS):
        return None
    conv: Any = consumer
    weight, bias, dtype = conv.weight, conv.bias, _result_type(inputs)
    if (
        conv.padding_mode != "zeros"
        or isinstance(conv.padding, str)
        or context.needs_plain(weight)
        or weight.dim() != inputs[0].dim()
        or (context.autocast_dtype(weight) or weight.dtype) != dtype
    ):
        return None
    axes = weight.dim() - 2
    geometry = (per_axis(value, axes) for value in (conv.stride, conv.padding, conv.dilation))
    arguments = *geometry, False, (0,) * axes, conv.groups
    return arguments, weight.to(dtype), bias if bias is None else bias.to(dtype, copy=True)


def _result_type(inputs: Sequence[Tensor]) -> torch.dtype:
    return functools.reduce(torch.promote_types, {x.dtype for x in inputs})


def _concatenate(inputs: Sequence[Tensor], storage: SharedStorage) -> Tensor:
    first = inputs[0]
    size = (first.shape[0], sum(x.shape[1] for x in inputs), *first.shape[2:])
    channels_last = all(is_channels_last(x) for x in inputs)
    out = storage._take(size, channels_last, _result_type(inputs), first.device)
    return torch.cat(list(inputs), 1, out=out)


class _ConcatBnRelu(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: FunctionContext, options: _Options, storage: SharedStorage, *tensors: Any
    ) -> Tensor:
        mean, var, weight, bias, _, conv_weight, conv_bias, *inputs = tensors
        ctx.options, ctx.versions = options, unchecked_versions(inputs)
        ctx.save_for_backward(*tensors)
        joined, ctx.checksum = _concatenate(inputs, storage), None
        if options.checksums and any(ctx.needs_input_grad):
            ctx.checksum = checksum(joined)
            ctx.storages = [weakref.ref(x.untyped_storage()) for x in inputs]
        norm = Norm(mean, var, weight, bias, options.eps, options.training)
        out = batch_norm.activate(joined, norm, in_place=True)
        if options.conv is None:
            return out
        with context.no_autocast(out):
            return torch.convolution(out, conv_weight, conv_bias, *options.conv)

    @staticmethod
    def backward(ctx: FunctionContext, grad: Tensor) -> tuple[Tensor | None, ...]:
        options, tensors, needed = ctx.options, ctx.saved_tensors, list(ctx.needs_input_grad[2:])
        needed[4] = False  # the weight gets its gradient through its copy
        for version in ctx.versions:
            version.check()
        mean, var, weight, bias, present_weight, conv_weight, conv_bias, *inputs = tensors
        # Recompute into new memory, because the storage may hold a result that is still in use.
        with torch.no_grad():
            x = _concatenate(inputs, SharedStorage())
            # Under saved-tensor hooks the inputs may be copies, and may have been compressed.
            if ctx.checksum is not None and all(
                one.untyped_storage() is first() for one, first in zip(inputs, ctx.storages)
            ):
                check_checksums(ctx.checksum, checksum(x), x.shape)
        if context.needs_plain_backward(grad):
            plain = functools.partial(_plain, options)
            return None, None, *plain_backward(plain, tensors, needed, grad)

        norm = Norm(mean, var, weight, bias, options.eps, options.training)
        activation = batch_norm.activate(x, norm)
        conv_grads = [None, None]
        if options.conv is not None:
            bias_size = None if conv_bias is None else conv_bias.shape
            grad, *conv_grads = torch.ops.aten.convolution_backward(
                grad, activation, conv_weight, bias_size, *options.conv, [True, *needed[5:7]]
            )

        # An expanded gradient, such as that of a sum, or a symbolic zero cannot be overwritten.
        reuse = options.reuse_grad and not (_overlaps_itself(grad) or _torch.is_symbolic_zero(grad))
        if present_weight is not None:
            norm = norm._replace(weight=present_weight.to(mean.dtype).contiguous())
        backward = batch_norm.NormBackward(norm)
        buffer = backward.mask(grad, x, activation, out=grad if reuse else activation)
        sums = buffer.to(mean.dtype).mul_(batch_norm.per_channel(backward.scale, x))
        pending = Pending(sums, x, mean, torch.zeros_like(mean), torch.zeros_like(mean))
        norm_grads = backward.close(pending)
        buffer.copy_(batch_norm.finish(pending) if options.training else sums)

        pieces = buffer.split([piece.shape[1] for piece in inputs], 1)
        grads = (None, None, *norm_grads, None, *conv_grads, *pieces)
        return None, None, *(g if need else None for g, need in zip(grads, needed))


def _overlaps_itself(x: Tensor) -> bool:
    reach = 1
    for stride, size in sorted((s, n) for s, n in zip(x.stride(), x.shape) if n > 1):
        if stride < reach:
            return True
        reach = stride * size
    return False


def _plain(options: _Options, *tensors: Any) -> Tensor:
    mean, var, weight, bias, _, conv_weight, conv_bias, *inputs = tensors
    if options.training:
        mean = var = None
    out = plain_norm(torch.cat(inputs, 1), weight, bias, mean, var, options.eps).relu()
    if options.conv is None:
        return out
    return torch.convolution(out, conv_weight, conv_bias, *options.conv)
