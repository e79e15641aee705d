"""Translates a dense block in eval mode into kernel stages that are valid for any input size."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..guards.context import ORDINARY_TENSORS, Args, Kwargs
from ..guards.modules import CONVS, has_hooks_within, patched_function
from ..kernels.interface import same_padding
from ..kernels.native.frozen import Stage, pack
from ..recompute.snapshot import Snapshot
from ..routes.choose import RoutedBlock
from ..routes.plan import Routed
from ..routes.read import Reader
from ..routes.records import Layers
from ..routes.sketch import sketch
from .fingerprint import Fingerprint
from .stages import Reading, Signature, input_of, pointwise

_SIZES = {Tensor.shape.__get__, Tensor.size, Tensor.numel, Tensor.__len__}  # type: ignore[attr-defined]


def read_block(modules: Sequence[nn.Module]) -> Reading | str:
    """Pack one block, or return the reason why that fails. Pickled models name this function."""
    (block,) = modules
    assert isinstance(block, Routed)
    if not block._only_routes() or patched_function([block]):
        return "it has a hook, or code that it runs has been replaced"
    if isinstance(block, RoutedBlock):
        reading = _read(block, lambda takes: _read_known(block, takes.reader()))
    else:
        reading = _read_copy(block, block._forward_plain)
    return reading if isinstance(reading, str) else reading._replace(blocks=(block,))


def _read_known(block: RoutedBlock, reader: Reader) -> Layers | str:
    layers = reader.layers(block)
    return layers if isinstance(layers, str) else reader.with_computed_weights(layers)


def read_layers(name: str, layers: Sequence[nn.Module]) -> Reading | str:
    """Pack dense layers that sit directly in a Sequential. Pickled models name this function."""
    row, named = nn.Sequential(*layers), Routed()
    if isinstance(reading := _read_copy(row, row.forward), str):
        return reading
    named._dense_label = name, named._dense_label[1]
    return reading._replace(modules=len(layers), blocks=(named,))


def _read_copy(block: nn.Module, forward: Callable[[Tensor], object]) -> Reading | str:
    """Pack a block of an unknown class. It is traced once, so every call must do the same."""
    if has_hooks_within(block.children()):
        return "a module in it has a hook"
    if any(isinstance(m, Routed) for child in block.children() for m in child.modules()):
        return "it is not made of standard layers"

    def read(takes: Signature) -> Layers | str:
        no_sizes, before = _WithoutSizes(), Snapshot([block])

        def without_sizes(x: Tensor) -> object:
            with no_sizes:
                return forward(x)

        fingerprint = Fingerprint(block.modules())
        with before:
            layers = sketch(without_sizes, takes.reader().x)
            if Snapshot([block]).random_state() != before.random_state():
                return "it draws random numbers in eval mode"
            if fingerprint.has_changed() and not isinstance(layers, str):
                return "it changes its own attributes when it runs"
        return _WithoutSizes.REASON if no_sizes.was_asked else layers

    return _read(block, read)


class _WithoutSizes(TorchFunctionMode):
    """Raises if a forward reads any size of the placeholder input other than its channels."""

    REASON = "what it does may depend on the size of its input"
    was_asked = False

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Args = (),
        kwargs: Kwargs | None = None,
    ) -> object:
        if func in _SIZES and type(args[0]) not in ORDINARY_TENSORS and args[1:] != (1,):
            self.was_asked = True
            raise RuntimeError(self.REASON)
        return func(*args, **(kwargs or {}))


def _read(block: nn.Module, read: Callable[[Signature], Layers | str]) -> Reading | str:
    # The first convolution to run need not be the first that was registered.
    inputs = (input_of(conv) for conv in block.modules() if isinstance(conv, CONVS))
    reasons = []
    for takes in filter(None, dict.fromkeys(inputs)):
        if not isinstance(layers := read(takes), str):
            return _stages(layers, takes)
        reasons.append(layers)
    return reasons[0] if reasons else "it has no convolution in float32 or float64 on the CPU"


def _stages(layers: Layers, takes: Signature) -> Reading | str:
    if any(step.dropout is not None for step in layers.steps):
        return "it has dropout in eval mode"
    heads = [pointwise(step.norm, step.activation) for step in layers.steps]
    stages = []
    for index, (step, head) in enumerate(zip(layers.steps, heads)):
        if head is None:
            return "a norm uses batch statistics, or an activation has no kernel"
        assert step.conv is not None
        weight, bias, stride, _, dilation, _ = step.conv
        if step.order is not None:  # the kernels keep channels in the order of their layers
            places = step.order.arrange(torch.arange(len(head.scale))[None])[0].argsort()
            weight = weight[:, places]
            head = head._replace(scale=head.scale[places], shift=head.shift[places])
        size = tuple(weight.shape[2:])
        stage = Stage(size, stride, same_padding(size, dilation), dilation, weight, bias)
        if not layers.bottleneck:
            stages.append(stage._replace(before=head, appends=True))
        elif index % 2 == 0:
            stages.append(stage._replace(before=head, after=heads[index + 1], aside=True))
        else:
            stages.append(stage._replace(appends=True))
    packed = pack(stages, takes.channels, takes.dtype)
    return Reading(packed, 1, takes, takes._replace(channels=layers.channels), layers.order)
