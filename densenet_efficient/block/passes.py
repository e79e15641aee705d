"""The memory trick: a dense block's forward and backward over one buffer of each kind.

Every layer writes its channels into `features` and reads a prefix of it, so nothing is
concatenated. A channel is measured once, when it is written. Normalised values are never kept:
the primitives recompute them. In backward every reader adds into one gradient buffer, and batch
norm's mean and variance terms are applied once, when the channel's last reader is done.

Both passes are pure: they change none of their arguments, and their buffers belong to the call.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from ..exact.layout import empty_in_format
from ..kernels.interface import Backend, Filter, Norm, Pending, Statistics, in_memory, sum_dtype
from ..kernels.selection import BACKENDS
from .spec import BlockSpec, Place, StepTensors, lay_out


class BlockPass:
    """One pass over a block whose input has the given size, and the type and device of `like`."""

    def __init__(
        self, spec: BlockSpec, size: Sequence[int], like: Tensor, tensors: Sequence[StepTensors]
    ) -> None:
        self.spec = spec
        self.batch, self.inputs, *self.shape = size
        self.dtype, self.sum_dtype, self.device = like.dtype, sum_dtype(like.dtype), like.device
        self.tensors = tensors
        self.places, self.channels, self.measured = lay_out(spec, self.inputs)
        stride = 2 if spec.bottleneck else 1
        convs = len(spec.steps) - (spec.window is not None)
        # Each layer's first and last step, which are the same without a bottleneck.
        self.layers = [(first, first + stride - 1) for first in range(0, convs, stride)]
        self.backend = self._backend(self.shape)
        self.pooled = self._backend(spec.window.pooled(self.shape)) if spec.window else None
        self.spares: dict[str, Tensor] = {}

    def forward(self, x: Tensor, save: bool) -> list[Tensor]:
        """The output, every channel's mean and variance and, if `save`, the buffers to keep."""
        backend, spec = self.backend, self.spec
        moments = self._vectors()
        self.statistics = Statistics(*moments)
        measure = any(step.batch for step in spec.steps)

        features = backend.empty(self.channels, self.dtype)
        backend.load(x, features[:, : self.inputs])
        if measure:
            backend.statistics(features[:, : self.inputs], self.statistics.channels(0, self.inputs))
            self._share(self.statistics.channels(0, self.inputs))
        saved = [features]
        keep = save and not spec.recompute_bottleneck
        with self._deferring():
            for first, last in self.layers:
                start, stop = self.places[last].writes
                source = features[:, :start]
                if spec.bottleneck:
                    source = self._bottleneck(first, source, spec.steps[last].batch, keep)
                    if keep:
                        saved.append(source)
                self._conv(last, source, features[:, start:stop], measure)

        result, owner = features, self.pooled or backend
        if spec.window is not None:
            result = owner.empty(self.channels, self.dtype)
            backend.pool(features, self._norm(-1), spec.window, result)
        return [self._export(owner, result), moments, *(saved if save else [])]

    def backward(
        self, grad: Tensor, saved: Sequence[Tensor], wanted: Sequence[StepTensors]
    ) -> tuple[Tensor, list[StepTensors]]:
        """The gradients of the input and of the steps' tensors, given forward's other results.

        Those of tensors that are not among `wanted` may be left out.
        """
        backend, spec = self.backend, self.spec
        moments, features, *bottlenecks = self._as_saved(saved)
        self.statistics = Statistics(*moments)
        mean, (p, q) = self.statistics.mean, self._vectors()
        grads = [StepTensors()] * len(spec.steps)

        def pending(sums: Tensor, values: Tensor, start: int, stop: int) -> Pending:
            return Pending(sums, values, mean[start:stop], p[start:stop], q[start:stop])

        def conv_backward(step: int, outgoing: Pending, into: Pending, add: bool) -> None:
            conv_bias = None
            self._share_terms(outgoing)
            if self._has_epilogue(step):
                # Both need the whole gradient, so nothing may be left pending.
                backend.finish(outgoing)
                self._drop(step, outgoing.sums)
                outgoing.p.zero_()
                outgoing.q.zero_()
                if wanted[step].conv_bias is not None:
                    conv_bias = outgoing.sums.sum([0, *range(2, outgoing.sums.dim())])
            wants_filters = wanted[step].conv_weight is not None
            weight, bias, filters = backend.conv_backward(
                self._norm(step), self._filter(step), outgoing, into, add, wants_filters
            )
            grads[step] = StepTensors(weight, bias, conv_weight=filters, conv_bias=conv_bias)

        def layer_backward(first: int, last: int) -> None:
            start, stop = self.places[last].writes
            outgoing, earlier = total.channels(start, stop), total.channels(0, start)
            if spec.bottleneck:
                if spec.recompute_bottleneck:
                    values = self._bottleneck(first, earlier.values, measure=False, keep=False)
                else:
                    values = bottlenecks[first // 2]
                whole = self._has_epilogue(first)
                dtype = (
                    self.sum_dtype if whole else backend.sole_reader_type(self._filter(last).weight)
                )
                sums = self._spare("sums", values.shape[1], dtype)
                inner = pending(sums, values, *self.places[first].writes)
                if dtype != self.sum_dtype:
                    inner = inner._replace(scale=torch.empty_like(inner.p))
                conv_backward(last, outgoing, inner, add=False)
                outgoing = inner
            conv_backward(first, outgoing, earlier, add=True)

        total = pending(backend.empty(self.channels, self.sum_dtype), features, 0, self.channels)
        if self.pooled is not None and spec.window is not None:
            pooled = self._import(self.pooled, grad)
            grads[-1] = StepTensors(
                *backend.pool_backward(self._norm(-1), spec.window, pooled, total)
            )
            del pooled
        else:
            backend.load(grad, total.sums)
        with self._deferring():
            for layer in reversed(self.layers):
                layer_backward(*layer)
        self.spares.clear()

        incoming = total.channels(0, self.inputs)
        self._share_terms(incoming)
        backend.finish(incoming)
        return self._export(backend, incoming.sums), grads

    def placeholders(self, save: bool) -> list[Tensor]:
        """Tensors laid out as `forward`'s results would be, with nothing computed."""
        saved = [self.backend.empty(width, self.dtype) for width in self._saved_widths() if save]
        return [self._ordinary(self.pooled or self.backend, self.channels), self._vectors(), *saved]

    def read_input(self, saved: Sequence[Tensor]) -> Tensor:
        """A copy of the block's input, out of its saved features."""
        return self._export(self.backend, self._as_saved(saved)[1][:, : self.inputs])

    def _saved_widths(self) -> list[int]:
        kept = self.layers if self.spec.bottleneck and not self.spec.recompute_bottleneck else []
        return [self.channels, *(self.spec.steps[first].weight_size[0] for first, _ in kept)]

    def _checked(self, x: Tensor, size: Sequence[int], dtype: torch.dtype) -> Tensor:
        if (x.shape, x.dtype, x.device) != (size, dtype, self.device):
            raise RuntimeError(
                f"a dense block saved a {dtype} tensor of size {tuple(size)} on {self.device} "
                f"for backward, but it is now {x.dtype} of size {tuple(x.shape)} on {x.device}"
            )
        return in_memory(x)

    def _weight_size(self, step: int) -> tuple[int, ...]:
        return self.spec.steps[step].weight_size

    def _as_saved(self, saved: Sequence[Tensor]) -> list[Tensor]:
        """Kernels read raw memory, and a saved-tensor hook or `.data =` can change what returns."""
        checked = self._checked

        def vector(x: Tensor | None, reads: tuple[int, int]) -> Tensor | None:
            return (
                x if x is None else checked(x, (reads[1] - reads[0],), self.sum_dtype).contiguous()
            )

        def step(index: int, own: StepTensors, place: Place) -> StepTensors:
            if own.conv_weight is not None:
                checked(own.conv_weight, self._weight_size(index), own.conv_weight.dtype)
            names = ("norm_weight", "norm_bias", "mean", "var")
            return own._replace(**{name: vector(getattr(own, name), place.reads) for name in names})

        def buffer(x: Tensor, channels: int) -> Tensor:
            size, strides = self.backend.layout(channels)
            x = checked(x, size, self.dtype)
            if x.stride() == strides:
                return x
            return self.backend.empty(channels, self.dtype).copy_(x)

        self.tensors = list(map(step, range(len(self.places)), self.tensors, self.places))
        moments = checked(saved[0], (2, self.measured), self.sum_dtype).contiguous()
        return [moments, *map(buffer, saved[1:], self._saved_widths())]

    def _backend(self, shape: Sequence[int]) -> Backend:
        return BACKENDS[self.spec.backend](self.batch, shape, self.dtype, self.device)

    def _vectors(self) -> Tensor:
        return torch.zeros(2, self.measured, dtype=self.sum_dtype, device=self.device)

    def _norm(self, step: int) -> Norm:
        own = self.tensors[step]
        mean, var = own.mean, own.var
        spec = self.spec.steps[step]
        if mean is None or var is None:
            mean, var = self.statistics.channels(*self.places[step].reads)
        return Norm(
            mean, var, own.norm_weight, own.norm_bias, spec.eps, spec.batch, spec.activation
        )

    def _filter(self, step: int) -> Filter:
        weight = self.tensors[step].conv_weight
        assert weight is not None
        return Filter(weight, self.spec.steps[step].dilation)

    def _has_epilogue(self, step: int) -> bool:
        """Whether a bias or dropout comes between the convolution and the statistics."""
        return self.tensors[step].conv_bias is not None or self.tensors[step].keep is not None

    def _deferring(self) -> AbstractContextManager[None]:
        """Convolutions may wait unless something else reads them, or they would hold old spares."""
        alone = not any(map(self._has_epilogue, range(len(self.tensors))))
        widths = {self._weight_size(first)[0] for first, _ in self.layers}
        may_wait = alone and self.spec.peers is None and len(widths) == 1
        return self.backend.deferring() if may_wait else nullcontext()

    def _spare(self, role: str, width: int, dtype: torch.dtype) -> Tensor:
        """One buffer for every layer. A new one each time would riddle glibc's heap with holes."""
        spare = self.spares.get(role)
        if spare is None or (spare.shape[1], spare.dtype) != (width, dtype):
            spare = self.spares[role] = self.backend.empty(width, dtype)
        return spare

    def _bottleneck(self, step: int, source: Tensor, measure: bool, keep: bool) -> Tensor:
        size = self.spec.steps[step].weight_size[0], self.dtype
        out = self.backend.empty(*size) if keep else self._spare("values", *size)
        self._conv(step, source, out, measure)
        return out

    def _conv(self, step: int, source: Tensor, out: Tensor, measure: bool) -> None:
        statistics = self.statistics.channels(*self.places[step].writes) if measure else None
        later = self._has_epilogue(step)
        self.backend.conv(
            source, self._norm(step), self._filter(step), out, None if later else statistics
        )
        if later:
            if (bias := self.tensors[step].conv_bias) is not None:
                self.backend.add_bias(out, bias)
            self._drop(step, out)
            if statistics is not None:
                self.backend.statistics(out, statistics)
        if statistics is not None:
            self._share(statistics)

    def _share(self, statistics: Statistics) -> None:
        if self.spec.peers is not None:
            self.spec.peers.merge(statistics)

    def _share_terms(self, grad: Pending) -> None:
        """Once the last reader has added to them, make p and q those of all processes' images."""
        if self.spec.peers is not None:
            for own, whole in zip((grad.p, grad.q), self.spec.peers.average(grad.p, grad.q)):
                own.copy_(whole)

    def _drop(self, step: int, buffer: Tensor) -> None:
        keep = self.tensors[step].keep
        if keep is not None:
            mask = self._import(self.backend, keep.to(self.dtype))
            buffer.mul_(mask).mul_(self.spec.steps[step].keep_scale)

    def _import(self, backend: Backend, x: Tensor) -> Tensor:
        buffer = backend.empty(x.shape[1], self.dtype)
        backend.load(x, buffer)
        return buffer

    def _export(self, backend: Backend, buffer: Tensor) -> Tensor:
        out = self._ordinary(backend, buffer.shape[1])
        backend.store(buffer, out)
        return out

    def _ordinary(self, backend: Backend, channels: int) -> Tensor:
        size = (self.batch, channels, *backend.shape)
        return empty_in_format(size, self.spec.channels_last, self.dtype, self.device)
