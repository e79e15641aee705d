"""Runs a `BlockPass`: directly, or as a pair of torch operators for torch.compile to call.

They have no derivative of their own. `block/function.py` binds them to autograd in either case.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from ..exact.context import no_autocast
from ..exact.layout import empty_in_format
from ..kernels.interface import in_memory, sum_dtype
from ..kernels.triton import default as triton_default
from ..kernels.triton.launch import LaunchError
from .accelerator import AcceleratorPass
from .passes import BlockPass
from .spec import BlockSpec, StepTensors, from_text, group_tensors, to_text
from .stem import NativeStemPass, StemPass

T = TypeVar("T")
Tensors = Sequence[Tensor | None]  # each step's `StepTensors`, end to end


def start_pass(
    spec: BlockSpec, size: Sequence[int], like: Tensor, tensors: Sequence[StepTensors]
) -> BlockPass:
    if spec.stem is not None:
        kind = NativeStemPass if spec.backend == "native" else StemPass
        return kind(spec, size, like, tensors)
    return (AcceleratorPass if spec.accelerator else BlockPass)(spec, size, like, tensors)


def run_forward(spec: BlockSpec, x: Tensor, tensors: Tensors, save: bool) -> list[Tensor]:
    if torch.compiler.is_compiling():
        return _forward_operator(to_text(spec), x, list(tensors), save)
    return _forward(spec, x, tensors, save)


def run_backward(
    spec: BlockSpec,
    size: list[int],
    grad: Tensor,
    tensors: Tensors,
    saved: Sequence[Tensor],
    needed: list[bool],
) -> Iterator[Tensor]:
    arguments = size, grad, tensors, saved, needed
    if torch.compiler.is_compiling():
        return iter(_backward_operator(to_text(spec), *arguments))
    return iter(_backward(spec, *arguments))


def _with_fallback(spec: BlockSpec, run: Callable[[BlockSpec], T]) -> T:
    """A pass is pure, so one that Triton could not finish can start again."""
    if not spec.falls_back:
        return run(spec)
    if triton_default.failure() is None:
        try:
            return run(spec)
        except LaunchError as error:
            triton_default.disable(str(error))
    return run(spec._replace(backend="torch", accelerator=True))


def _steps(tensors: Tensors) -> list[StepTensors]:
    return group_tensors([tensor if tensor is None else in_memory(tensor) for tensor in tensors])


def _forward(spec: BlockSpec, x: Tensor, tensors: Tensors, save: bool) -> list[Tensor]:
    steps = _steps(tensors)
    with no_autocast(x):
        return _with_fallback(
            spec, lambda spec: start_pass(spec, x.shape, x, steps).forward(x, save)
        )


def _backward(
    spec: BlockSpec,
    size: Sequence[int],
    grad: Tensor,
    tensors: Tensors,
    saved: Sequence[Tensor],
    needed: Sequence[bool],
) -> list[Tensor]:
    """The gradients of the input, which has this size, and of each of `tensors` that is needed."""
    wanted = group_tensors([tensor if need else None for tensor, need in zip(tensors, needed)])

    def run(spec: BlockSpec) -> tuple[Tensor, list[StepTensors]]:
        return start_pass(spec, size, grad, _steps(tensors)).backward(grad, saved, wanted)

    with no_autocast(grad):
        first, steps = _with_fallback(spec, run)
    rest = (tensor for step in steps for tensor in step)
    return [first, *(g for g, need in zip(rest, needed) if need and g is not None)]


@torch.library.custom_op("densenet_efficient::block", mutates_args=())
def _forward_operator(spec: str, x: Tensor, tensors: Tensors, save: bool) -> list[Tensor]:
    return _forward(from_text(spec), x, tensors, save)


@_forward_operator.register_fake
def _(spec: str, x: Tensor, tensors: Tensors, save: bool) -> list[Tensor]:
    return start_pass(from_text(spec), x.shape, x, group_tensors(tensors)).placeholders(save)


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
    # The compiler relies on the strides promised below, which a saved-tensor hook cannot change.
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
