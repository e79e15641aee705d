"""Reads a module of unknown class by tracing it with a "blank": a dummy tensor that records calls.

The trace is repeated on every call, so the Python values that the module reads, such as a dropout
rate, are always current. Operations on other tensors, such as a parametrization's, really run.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import _torch
from .._trees import tensors_in
from ..guards.context import ORDINARY_TENSORS, Args, Kwargs, OwnMode, autocast_dtype, written_by
from ..guards.layout import is_channels_last, per_axis
from ..kernels.activations import KINDS, Activation, activation
from ..recompute.draws import is_random
from .read import Reader
from .records import BatchNorm, Conv, Layers, Order, Step

_CATS = (torch.cat, torch.concat, torch.concatenate)
_METADATA = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_cuda")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__len__),
}


class _NotStock(Exception):
    pass


class _Value(NamedTuple):
    """The operations applied to a concatenation of features. The block's input is piece 0."""

    pieces: tuple[int, ...]
    steps: tuple[Step, ...] = ()
    norm: BatchNorm | None = None  # the norm of a step that has not reached its convolution yet
    act: Activation | None = None


class _Blank(Tensor):
    sketch: "_Sketch"
    value: _Value
    plain: Tensor  # answers `_METADATA` queries, which on a blank would recurse under torch.compile

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: object,
        args: Args = (),
        kwargs: Kwargs | None = None,
    ) -> object:
        with _torch.without_subclasses():
            if func in _METADATA:
                return func(args[0].plain, *args[1:], **(kwargs or {}))
            blank = next(x for x in tensors_in((args, kwargs)) if isinstance(x, _Blank))
            return blank.sketch.call(func, args, kwargs or {})


def sketch(
    forward: Callable[[Tensor], object],
    x: Tensor,
    traced: bool = False,
    on_draw: Callable[[], object] = lambda: None,
    checkpoints: Literal["none", "non-reentrant", "any"] = "non-reentrant",
) -> Layers | str:
    """Return the stock layers equivalent to `forward(x)`, or why there are none.

    This really calls `forward`, so it may have side effects.

    Args:
        traced: True if torch.compile traces this call, so that it guards on everything `forward`
            reads. `_Guard` is then not used, so the caller must also read the block eagerly.
        on_draw: called before each random operator that `forward` really runs.
        checkpoints: which kinds of `torch.utils.checkpoint` call to look inside. "any" is slower.
    """
    reader = Reader(x)
    if reader.refusal:
        return reader.refusal
    if traced:
        drawn = _Sketch(x, None)
        order = drawn.draw(forward)
    else:
        drawn = _Sketch(x, guard := _Guard(on_draw))
        with guard, _ThroughCheckpoints() if checkpoints == "any" else nullcontext():
            order = drawn.draw(forward)
        drawn.failure = guard.finish(drawn.failure, drawn.element)
        if guard.checkpoint and checkpoints == "none":
            return "torch.compile cannot read through its checkpoint; switch that off to fuse it"
        if guard.checkpoint == "reentrant" and checkpoints != "any":
            return REENTRANT
        if guard.checkpoint and drawn.failure:
            return f"{drawn.failure}, with its checkpoint on; switching that off may fuse it"
        if guard.drew and drawn.dropouts:
            return drawn.failure or "it draws random numbers between those of its dropout"
    if drawn.failure:
        return drawn.failure
    steps = [step for layer in drawn.layers.values() for step in layer]
    if drawn.norms != len(steps):
        return _TWICE
    if drawn.dropouts != len([step for step in steps if step.dropout is not None]):
        return "it draws a dropout mask that no layer's output goes through"
    layers = reader.checked(drawn.layers)
    return layers if isinstance(layers, str) else layers._replace(order=order)


class _CatsOfLists(TorchFunctionMode):
    """Passes `torch.cat` a list, since torch.compile misses a tensor subclass inside a tuple."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Args = (),
        kwargs: Kwargs | None = None,
    ) -> object:
        if func in _CATS and args:
            args = (list(args[0]), *args[1:])
        return func(*args, **(kwargs or {}))


class _ThroughCheckpoints(TorchFunctionMode):
    """Keeps grad mode on inside a reentrant checkpoint, since its layers do receive gradients.

    The fused operator then replaces the checkpoint too, because it saves less.
    """

    def __init__(self) -> None:
        super().__init__()
        self.grad_enabled = torch.is_grad_enabled()

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Args = (),
        kwargs: Kwargs | None = None,
    ) -> object:
        frame = (
            _torch.reentrant_checkpoint(directly=True) if func is _torch.set_grad_enabled else None
        )
        if frame is not None:
            inputs = tensors_in(frame.f_locals["args"])
            return func(self.grad_enabled and any(x.requires_grad for x in inputs))
        return func(*args, **(kwargs or {}))


class _Guard(OwnMode):
    """Aborts the trace if forward modifies a traced layer's tensors or reads its running
    statistics.

    The layers really run only after the trace, so such an access would happen in the wrong order.
    """

    def __init__(self, on_draw: Callable[[], object]) -> None:
        super().__init__()
        self.on_draw, self.drew = on_draw, False
        self.hooks = _torch.saved_tensor_hooks()
        self.checkpoint: str | None = None  # the kind that the forward has called
        # The weights that layers have read, and the running statistics that they will update.
        self.read: list[tuple[Tensor, Tensor]] = []
        self.storages: dict[torch.UntypedStorage, bool] = {}
        self.moved: set[int] = set()
        self.blanks: list[weakref.ref[_Blank]] = []
        self.failure: str | None = None

    def run(self, func: _torch.Operator, args: Args, kwargs: Kwargs) -> object:
        if self.storages and not func.is_view:
            moved = (self.storages.get(x.untyped_storage()) for x in tensors_in((args, kwargs)))
            written = (x.untyped_storage() for x in written_by(func, args, kwargs))
            if any(moved) or not self.storages.keys().isdisjoint(written):
                self.failure = _TOUCHES
                raise _NotStock
        if is_random(func):
            self.on_draw()
            self.drew = True
        return func(*args, **kwargs)

    def note_checkpoint(self, without_grad: bool) -> None:
        if without_grad and _torch.reentrant_checkpoint() is not None:
            self.checkpoint = "reentrant"
        elif self.checkpoint is None and _torch.saved_tensor_hooks() != self.hooks:
            self.checkpoint = "non-reentrant"

    def note(self, x: Tensor, moves: bool) -> None:
        if moves and id(x) in self.moved:
            self.failure = _TWICE
        elif moves:
            self.moved.add(id(x))
        self.read.append((x, x.data))
        self.storages[x.untyped_storage()] = moves

    def finish(self, failure: str | None, element: Tensor) -> str | None:
        """Undoes assignments to `.data`, and returns the reason not to fuse."""
        for x, values in self.read:
            if x.untyped_storage() is not values.untyped_storage():
                x.data, self.failure = values, _TOUCHES
        if any(blank() is not None for blank in self.blanks) or _torch.version(element):
            failure = failure or "it keeps or changes a tensor of its own"
        return self.failure or failure


class _Sketch:
    """Collects the layers from the functions that are called on blank tensors."""

    def __init__(self, x: Tensor, guard: _Guard | None) -> None:
        self.x, self.guard = x, guard
        # An inference tensor would have no version.
        with nullcontext() if guard is None else _torch.outside_inference_mode():
            self.element = x.new_zeros(())
        self.modes = torch.is_grad_enabled(), autocast_dtype(x)
        self.widths = [x.shape[1]]
        self.layers: dict[str, list[Step]] = {}
        self.norms = self.dropouts = 0
        self.failure: str | None = None  # kept here too, since the module may catch exceptions

    def draw(self, forward: Callable[[Tensor], object]) -> Order | None:
        try:  # after a graph break in `forward`, blanks must not become the inputs of a graph
            return (self._draw if torch.compiler.is_compiling() else self._draw_eagerly)(forward)
        except Exception as error:  # a real error is raised again when the module runs
            kind = type(error).__name__
            self.failure = self.failure or f"it does not run on a dummy input ({kind})"
            return None

    def _draw(self, forward: Callable[[Tensor], object]) -> Order | None:
        blank = self.blank(self.x.shape[1], _Value((0,)))
        with _CatsOfLists() if self.guard is None else nullcontext():
            out = forward(blank)
        return self.output(out)

    _draw_eagerly = _torch.never_compiled(_draw)

    def blank(self, channels: int, value: _Value) -> _Blank:
        size = (self.x.shape[0], channels, *self.x.shape[2:])
        blank = self.element.expand(size).as_subclass(_Blank)
        blank.sketch, blank.value, blank.plain = self, value, self.element.expand(size)
        if self.guard is not None:
            self.guard.blanks.append(weakref.ref(blank))
        return blank

    def _reads(self, *tensors: Tensor | None, moves: bool = False) -> None:
        for x in tensors:
            if self.guard is not None and x is not None and type(x) in ORDINARY_TENSORS:
                self.guard.note(x, moves)

    def call(self, func: object, args: Args, kwargs: Kwargs) -> object:
        name = getattr(func, "__name__", "?")
        if func == Tensor.requires_grad.__get__:  # type: ignore[attr-defined]
            return self.modes[0] and (self.x.requires_grad or args[0].value != _Value((0,)))
        self._require(func in _CALLS, f"it calls {name}, which a standard layer does not")
        modes = torch.is_grad_enabled(), autocast_dtype(self.x)
        if self.guard is not None:
            self.guard.note_checkpoint(modes[0] != self.modes[0])
        self._require(modes == self.modes, "it switches gradients or autocast on or off")
        try:
            return _CALLS[func](self, *args, **kwargs)
        except (TypeError, AttributeError):
            self._require(
                False, f"it calls {name} with arguments that a standard layer does not use"
            )
            raise

    def output(self, out: object) -> Order | None:
        self._require(isinstance(out, _Blank), "it returns something other than its features")
        pieces = self._pieces(out)
        self._require(len(self.layers) > 1, "it has fewer than two dense layers")
        return self._order(pieces)

    def cat(self, tensors: Sequence[_Blank], dim: int = 0, *, axis: int = 0) -> _Blank:
        self._require((dim or axis) % self.x.dim() == 1, "it concatenates on another axis")
        pieces = tuple(piece for x in tensors for piece in self._pieces(x))
        return self.blank(sum(self.widths[piece] for piece in pieces), _Value(pieces))

    def batch_norm(
        self,
        input: _Blank,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> _Blank:
        has_statistics = running_mean is not None
        self._require(input.value.norm is None and (training or has_statistics), _ORDER)
        vectors = weight, bias, running_mean, running_var
        norm = BatchNorm(*vectors, eps, training, training and has_statistics, float(momentum))
        self._reads(weight, bias)
        self._reads(running_mean, running_var, moves=norm.tracks)
        self.norms += 1
        return self.blank(input.shape[1], input.value._replace(norm=norm))

    def scale(self, x: _Blank, factor: Tensor) -> _Blank:
        """FrozenBatchNorm2d is written as `x * scale + bias`."""
        weight = self._per_channel(factor, x)
        mean, var = torch.zeros_like(weight).detach(), torch.ones_like(weight).detach()
        return self.batch_norm(x, mean, var, weight, eps=0.0)

    def shift(self, x: _Blank, term: Tensor) -> _Blank:
        norm, bias = x.value.norm, self._per_channel(term, x)
        self._require(norm is not None and norm.bias is None and x.value.act is None, _ORDER)
        assert norm is not None
        self._reads(bias)
        return self.blank(x.shape[1], x.value._replace(norm=norm._replace(bias=bias)))

    def _per_channel(self, vector: Tensor, x: Tensor) -> Tensor:
        size = (x.shape[1], *[1] * (x.dim() - 2))
        self._require(
            type(vector) in ORDINARY_TENSORS and vector.shape in (size, (1, *size)), _ORDER
        )
        # A wider dtype would promote the features, unless autocast casts them back.
        self._require(vector.dtype == x.dtype or self.modes[1] is not None, _ORDER)
        return vector.reshape(-1)

    def contiguous(self, x: _Blank) -> _Blank:
        self._require(not is_channels_last(self.x), "it changes the memory format")
        return x

    def activate(self, x: _Blank, act: Activation | None, in_place: bool) -> _Blank:
        self._require(act is not None and x.value.norm is not None and x.value.act is None, _ORDER)
        return self._result(x, x.value._replace(act=act), in_place)

    def conv(
        self,
        input: _Blank,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] | str = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
    ) -> _Blank:
        (pieces, steps, norm, act), axes = input.value, self.x.dim() - 2
        self._require(act is not None and len(steps) < 2, _ORDER)
        assert norm is not None and act is not None
        self._reads(weight, bias)
        padding = padding if isinstance(padding, str) else per_axis(padding, axes)
        conv = Conv(weight, bias, per_axis(stride, axes), padding, per_axis(dilation, axes), groups)
        return self.blank(weight.shape[0], _Value(pieces, (*steps, Step(norm, act, conv))))

    def dropout(
        self,
        input: _Blank,
        p: float = 0.5,
        training: bool = True,
        inplace: bool = False,
        *,
        function: Callable[..., Tensor],
    ) -> _Blank:
        self._require(0 <= p <= 1, "its dropout rate is not from 0 to 1")
        if not (training and p > 0):
            return input
        value = input.value
        after_conv = len(value.steps) > 0 and value.norm is None
        self._require(after_conv and value.steps[-1].dropout is None, _ORDER)
        self.dropouts += 1
        step = value.steps[-1]._replace(dropout=functools.partial(function, p=p), drop_rate=p)
        return self._result(input, value._replace(steps=(*value.steps[:-1], step)), inplace)

    def _result(self, x: _Blank, value: _Value, in_place: bool) -> _Blank:
        if not in_place:
            return self.blank(x.shape[1], value)
        x.value = value
        return x

    def _pieces(self, x: object) -> tuple[int, ...]:
        """A layer's output becomes a piece when it is first concatenated."""
        self._require(isinstance(x, _Blank), "it concatenates something other than its features")
        assert isinstance(x, _Blank)
        pieces, steps, norm, _ = x.value
        self._require(norm is None, _ORDER)
        if steps:
            complete = sorted(pieces) == list(range(len(self.widths)))
            self._require(complete, "a layer does not read each earlier feature once")
            assert steps[-1].conv is not None
            first = steps[0]._replace(order=self._order(pieces))
            self.layers[f"layer {len(self.widths)}"] = [first, *steps[1:]]
            x.value = _Value((len(self.widths),))
            self.widths.append(steps[-1].conv.weight.shape[0])
        return x.value.pieces

    def _order(self, pieces: tuple[int, ...]) -> Order | None:
        in_order = pieces == tuple(range(len(self.widths)))
        return None if in_order else Order(tuple(self.widths), pieces)

    def _require(self, condition: bool, otherwise: str) -> None:
        if not condition:
            self.failure = self.failure or otherwise
            raise _NotStock


REENTRANT = "it calls a reentrant checkpoint"
_TOUCHES = "it changes a weight, or reads a statistic, after a layer has used it"
_TWICE = "it runs a norm twice, or one whose result no layer reads"
_ORDER = "a layer is not one or two sequences of batch norm, activation, convolution and dropout"


def _activation_call(
    kind: str, fixed: tuple[float, ...] = (), writes: bool = False
) -> Callable[..., _Blank]:
    names, defaults = ((), ()) if fixed else (KINDS[kind].settings, KINDS[kind].defaults)

    def call(drawn: _Sketch, input: _Blank, *args: object, **kwargs: object) -> _Blank:
        given = dict(zip(names, defaults)) | dict(zip((*names, "inplace"), args)) | kwargs
        in_place = bool(given.pop("inplace", writes))
        act = activation(kind, *fixed, *given.values()) if len(given) == len(names) else None
        return drawn.activate(input, act, in_place)

    return call


_CALLS: dict[object, Callable[..., _Blank]] = {
    **dict.fromkeys(_CATS, _Sketch.cat),
    **dict.fromkeys([torch.conv1d, torch.conv2d, torch.conv3d], _Sketch.conv),
    F.batch_norm: _Sketch.batch_norm,
    Tensor.mul: _Sketch.scale,
    Tensor.add: _Sketch.shift,
    Tensor.contiguous: _Sketch.contiguous,
    **{
        function: functools.partial(_Sketch.dropout, function=function)
        for function in (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d)
    },
    **{
        getattr(owner, kind + suffix): _activation_call(kind, writes=bool(suffix))
        for kind in KINDS
        for owner in (F, torch, Tensor)
        for suffix in ("", "_")
        if hasattr(owner, kind + suffix)
    },
    F.relu6: _activation_call("hardtanh", (0.0, 6.0)),
}
