"""The memory trick: a dense block's forward and backward over one buffer of each kind.

Every layer writes its channels into `features` and reads a prefix of it, so nothing is
concatenated. A channel is measured once, when it is written. Normalised values are never kept:
the primitives recompute them. In backward every reader adds into one gradient buffer, and batch
norm's mean and variance terms are applied once, when the channel's last reader is done.

Both passes are pure: they change none of their arguments, and their buffers belong to the call.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..kernels.interface import Backend, Norm, Pending, Statistics, wide
from ..kernels.selection import BACKENDS
from .block_spec import TENSORS_PER_STEP, BlockSpec, group_tensors, lay_out
from .layout import empty_in_format


class BlockPass:
    """One pass over a block whose input has the given size, and the type and device of `like`."""

    def __init__(
        self, spec: BlockSpec, size: Sequence[int], like: Tensor, tensors: Sequence[Tensor | None]
    ) -> None:
        self.spec = spec
        self.batch, self.inputs, *self.shape = size
        self.dtype, self.wide, self.device = like.dtype, wide(like.dtype), like.device
        self.tensors = group_tensors(tensors)
        self.places, self.width, self.measured = lay_out(spec, self.inputs, self.tensors)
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

        features = backend.empty(self.width, self.dtype)
        backend.load(x, features[:, : self.inputs])
        if measure:
            backend.statistics(features[:, : self.inputs], self.statistics.channels(0, self.inputs))
        saved = [features]
        # Sliced ahead: between two kernels the same Python runs on cold caches.
        writes = [self.places[last].writes for _, last in self.layers]
        slices = [(features[:, :start], features[:, start:stop]) for start, stop in writes]
        keep = save and not spec.recompute_bottleneck
        for (first, last), (source, new) in zip(self.layers, slices):
            if spec.bottleneck:
                source = self._bottleneck(first, source, spec.steps[last].batch, keep)
                if keep:
                    saved.append(source)
            self._conv(last, source, new, measure)

        result, owner = features, self.pooled or backend
        if spec.window is not None:
            result = owner.empty(self.width, self.dtype)
            backend.pool(features, self._norm(-1), spec.window, result)
        return [self._export(owner, result), moments, *(saved if save else [])]

    def backward(
        self, grad: Tensor, saved: Sequence[Tensor], needed: Sequence[bool]
    ) -> list[Tensor | None]:
        """The gradients of the input and of each of `tensors`, given forward's other results."""
        backend, spec = self.backend, self.spec
        moments, features, *bottlenecks = saved
        self.statistics = Statistics(*moments)
        mean, (p, q) = self.statistics.mean, self._vectors()
        grads: list[Tensor | None] = [None] * len(needed)

        def pending(sums: Tensor, values: Tensor, start: int, stop: int) -> Pending:
            return Pending(sums, values, mean[start:stop], p[start:stop], q[start:stop])

        def conv_backward(step: int, outgoing: Pending, into: Pending, add: bool) -> None:
            if self.tensors[step].keep is not None:
                # The mask applies to the whole gradient, so nothing may be left pending.
                backend.finish(outgoing)
                self._drop(step, outgoing.sums)
                outgoing.p.zero_()
                outgoing.q.zero_()
            at = step * TENSORS_PER_STEP
            grads[at], grads[at + 1], grads[at + 4] = backend.conv_backward(
                self._norm(step), self._weight(step), outgoing, into, add, needed[at + 4]
            )

        def layer_backward(first: int, last: int) -> None:
            start, stop = self.places[last].writes
            outgoing, earlier = total.channels(start, stop), total.channels(0, start)
            if spec.bottleneck:
                if spec.recompute_bottleneck:
                    values = self._bottleneck(first, earlier.values, measure=False, keep=False)
                else:
                    values = bottlenecks[first // 2]
                drops = self.tensors[first].keep is not None
                dtype = self.wide if drops else backend.sole_reader_type(self._weight(last))
                sums = self._spare("sums", values.shape[1], dtype)
                inner = pending(sums, values, *self.places[first].writes)
                if dtype != self.wide:
                    inner = inner._replace(scale=torch.empty_like(inner.p))
                conv_backward(last, outgoing, inner, add=False)
                outgoing = inner
            conv_backward(first, outgoing, earlier, add=True)

        total = pending(backend.empty(self.width, self.wide), features, 0, self.width)
        if self.pooled is not None and spec.window is not None:
            at = len(grads) - TENSORS_PER_STEP
            grads[at : at + 2] = backend.pool_backward(
                self._norm(-1), spec.window, self._import(self.pooled, grad), total
            )
        else:
            backend.load(grad, total.sums)
        for layer in reversed(self.layers):
            layer_backward(*layer)
        self.spares.clear()

        incoming = total.channels(0, self.inputs)
        backend.finish(incoming)
        wanted = (g if need else None for g, need in zip(grads, needed))
        return [self._export(backend, incoming.sums), *wanted]

    def placeholders(self, save: bool) -> list[Tensor]:
        """Tensors laid out as `forward`'s results would be, with nothing computed."""
        widths = [self.width]
        if self.spec.bottleneck and not self.spec.recompute_bottleneck:
            widths += [self._weight(first).shape[0] for first, _ in self.layers]
        saved = [self.backend.empty(width, self.dtype) for width in widths if save]
        return [self._ordinary(self.pooled or self.backend, self.width), self._vectors(), *saved]

    def read_input(self, features: Tensor) -> Tensor:
        """A copy of the block's input, out of its saved features."""
        return self._export(self.backend, features[:, : self.inputs])

    def _backend(self, shape: Sequence[int]) -> Backend:
        return BACKENDS[self.spec.backend](self.batch, shape, self.dtype, self.device)

    def _vectors(self) -> Tensor:
        return torch.zeros(2, self.measured, dtype=self.wide, device=self.device)

    def _norm(self, step: int) -> Norm:
        weight, bias, mean, var, _, _ = self.tensors[step]
        eps, batch, _ = self.spec.steps[step]
        if mean is None or var is None:
            mean, var = self.statistics.channels(*self.places[step].reads)
        return Norm(mean, var, weight, bias, eps, batch)

    def _weight(self, step: int) -> Tensor:
        weight = self.tensors[step].conv_weight
        assert weight is not None
        return weight

    def _spare(self, role: str, width: int, dtype: torch.dtype) -> Tensor:
        """One buffer for every layer. A new one each time would riddle glibc's heap with holes."""
        spare = self.spares.get(role)
        if spare is None or (spare.shape[1], spare.dtype) != (width, dtype):
            spare = self.spares[role] = self.backend.empty(width, dtype)
        return spare

    def _bottleneck(self, step: int, source: Tensor, measure: bool, keep: bool) -> Tensor:
        size = self._weight(step).shape[0], self.dtype
        out = self.backend.empty(*size) if keep else self._spare("values", *size)
        self._conv(step, source, out, measure)
        return out

    def _conv(self, step: int, source: Tensor, out: Tensor, measure: bool) -> None:
        statistics = self.statistics.channels(*self.places[step].writes) if measure else None
        drops = self.tensors[step].keep is not None
        self.backend.conv(
            source, self._norm(step), self._weight(step), out, None if drops else statistics
        )
        if drops:
            self._drop(step, out)
            if statistics is not None:
                self.backend.statistics(out, statistics)

    def _drop(self, step: int, buffer: Tensor) -> None:
        keep = self.tensors[step].keep
        assert keep is not None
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
