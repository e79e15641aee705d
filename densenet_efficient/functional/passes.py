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

from ..guards.layout import empty_in_format
from ..kernels.interface import Filter, Norm, Pending, Statistics, in_memory, sum_dtype
from ..kernels.selection import BACKENDS
from ..kernels.torch_backend import TorchBackend
from .spec import BlockSpec, StepTensors, lay_out


class BlockPass:
    """One pass over a block whose input has shape `size`, and the dtype and device of `like`.

    A step is identified by its index in `spec.steps`, which also indexes `tensors`, the channel
    ranges `reads` and `writes`, `wanted` and `grads`.
    """

    def __init__(
        self, spec: BlockSpec, size: Sequence[int], like: Tensor, tensors: Sequence[StepTensors]
    ) -> None:
        self.spec = spec
        self.batch, self.inputs, *shape = size
        self.dtype, self.sum_dtype, self.device = like.dtype, sum_dtype(like.dtype), like.device
        places, self.channels, self.measured = lay_out(spec, self.inputs)
        self.reads = [place.reads for place in places]
        self.writes = [place.writes for place in places]
        self.tensors = list(tensors)
        # Backward may skip the gradient of a tensor that is None in `wanted`.
        self.wanted = [StepTensors()] * len(spec.steps)
        self.grads = [StepTensors()] * len(spec.steps)
        self.convs = range(len(spec.steps) - (spec.window is not None))  # a pool is the last step
        # Each layer's first and last step, which are the same without a bottleneck.
        stride = 2 if spec.bottleneck else 1
        self.layers = list(zip(self.convs[::stride], self.convs[stride - 1 :: stride]))
        self.measures = any(step.batch for step in spec.steps)
        kind, pooled = BACKENDS[spec.backend], spec.window.pooled(shape) if spec.window else shape
        self.backend = kind(self.batch, shape, self.dtype, self.device)
        self.pooled = kind(self.batch, pooled, self.dtype, self.device)  # for the output
        self.spares: dict[str, Tensor] = {}

    def forward(self, x: Tensor, save: bool) -> list[Tensor]:
        """Return the output, each channel's mean and variance and, if `save`, the saved buffers."""
        backend, spec, moments = self.backend, self.spec, self._vectors()
        self.statistics = Statistics(*moments)

        features = backend.empty(self.channels, self.dtype)
        backend.load(x, features[:, : self.inputs])
        if self.measures:
            self._measure(features[:, : self.inputs], self.statistics.channels(0, self.inputs))
        saved = [features]
        with self._deferring():
            for index, (first, last) in enumerate(self.layers):
                start, stop = self.writes[last]
                source = features[:, :start]
                if spec.bottleneck:
                    keep = save and index >= spec.recomputed
                    source = self._bottleneck(first, source, self.spec.steps[last].batch, keep)
                    if keep:
                        saved.append(source)
                self._conv(last, source, features[:, start:stop], self.measures)

        result = features
        if spec.window is not None:
            result = self.pooled.empty(self.channels, self.dtype)
            backend.pool(features, self._norm(-1), spec.window, result)
        return [self._export(self.pooled, result), moments, *(saved if save else [])]

    def backward(self, grad: Tensor, saved: Sequence[Tensor]) -> Tensor:
        """Return the input's gradient and set `grads`. `saved` is forward's other results."""
        backend, spec = self.backend, self.spec
        moments, features, *bottlenecks = self._as_saved(saved)
        self.statistics = Statistics(*moments)
        mean, (p, q) = self.statistics.mean, self._vectors()

        def pending(sums: Tensor, values: Tensor, start: int, stop: int) -> Pending:
            return Pending(sums, values, mean[start:stop], p[start:stop], q[start:stop])

        def layer_backward(first: int, last: int) -> None:
            outgoing, earlier = (
                total.channels(*self.writes[last]),
                total.channels(*self.reads[first]),
            )
            if spec.bottleneck:
                if bottlenecks:
                    values = bottlenecks.pop()
                else:
                    values = self._bottleneck(first, earlier.values, measure=False, keep=False)
                dtype = backend.sole_reader_type(self._filter(last).weight)
                dtype = self.sum_dtype if self._has_epilogue(first) else dtype
                inner = pending(
                    self._spare("sums", values.shape[1], dtype), values, *self.writes[first]
                )
                if dtype != self.sum_dtype:
                    inner = inner._replace(scale=torch.empty_like(inner.p))
                self._conv_backward(last, outgoing, inner, add=False)
                outgoing = inner
            self._conv_backward(first, outgoing, earlier, add=True)

        total = pending(backend.empty(self.channels, self.sum_dtype), features, 0, self.channels)
        if spec.window is not None:
            pooled = self._import(self.pooled, grad)
            grads = backend.pool_backward(self._norm(-1), spec.window, pooled, total)
            self.grads[-1] = StepTensors(*grads)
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
        return self._export(backend, incoming.sums)

    def _bottleneck(self, step: int, source: Tensor, measure: bool, keep: bool) -> Tensor:
        size = self._width(step), self.dtype
        out = self.backend.empty(*size) if keep else self._spare("values", *size)
        self._conv(step, source, out, measure)
        return out

    def _conv(self, step: int, source: Tensor, out: Tensor, measure: bool) -> None:
        statistics = self.statistics.channels(*self.writes[step]) if measure else None
        at_once = None if self._has_epilogue(step) else statistics
        self.backend.conv(source, self._norm(step), self._filter(step), out, at_once)
        if self._has_epilogue(step):
            if (bias := self.tensors[step].conv_bias) is not None:
                self.backend.add_bias(out, bias)
            self._drop(step, out)
            if statistics is not None:
                self._measure(out, statistics)
        elif statistics is not None and self.spec.peers is not None:
            self.spec.peers.merge(statistics)

    def _conv_backward(self, step: int, grad: Pending, into: Pending, add: bool) -> None:
        conv_bias = None
        self._share_terms(grad)
        if self._has_epilogue(step):
            # Dropout and the bias need the complete gradient, so apply the pending terms now.
            self.backend.finish(grad)
            self._drop(step, grad.sums)
            grad.p.zero_()
            grad.q.zero_()
            if self.wanted[step].conv_bias is not None:
                conv_bias = grad.sums.sum([0, *range(2, grad.sums.dim())])
        norm, conv, wanted = (
            self._norm(step),
            self._filter(step),
            self.wanted[step].conv_weight is not None,
        )
        weight, bias, filters = self.backend.conv_backward(norm, conv, grad, into, add, wanted)
        self.grads[step] = StepTensors(weight, bias, conv_weight=filters, conv_bias=conv_bias)

    def _norm(self, step: int) -> Norm:
        weight, bias, mean, var, *_ = self.tensors[step]
        if mean is None or var is None:
            mean, var = self.statistics.channels(*self.reads[step])
        spec = self.spec.steps[step]
        return Norm(mean, var, weight, bias, spec.eps, spec.batch, spec.activation)

    def _filter(self, step: int, weight: Tensor | None = None) -> Filter:
        """Return a step's convolution, with its own weight or with `weight` in place of it."""
        weight = self.tensors[step].conv_weight if weight is None else weight
        assert weight is not None
        return Filter(weight, self.spec.steps[step].dilation)

    def _has_epilogue(self, step: int) -> bool:
        """Whether a bias or dropout comes between a step's convolution and its statistics."""
        return self.tensors[step].conv_bias is not None or self.tensors[step].keep is not None

    def _width(self, step: int) -> int:
        """Return the number of output channels of a step's convolution."""
        return self.spec.steps[step].weight_size[0]

    def _measure(self, x: Tensor, out: Statistics) -> None:
        self.backend.statistics(x, out)
        if self.spec.peers is not None:
            self.spec.peers.merge(out)

    def _share_terms(self, grad: Pending) -> None:
        """Average p and q over all processes, after the last layer has added to them."""
        if self.spec.peers is not None:
            grad.p[:], grad.q[:] = self.spec.peers.average(grad.p, grad.q)

    def _drop(self, step: int, buffer: Tensor) -> None:
        if (keep := self.tensors[step].keep) is not None:
            mask = self._import(self.backend, keep.to(self.dtype))
            buffer.mul_(mask).mul_(self.spec.steps[step].keep_scale)

    def _deferring(self) -> AbstractContextManager[None]:
        """Let the backend queue the convolutions and run them together.

        They run at once if a bias, dropout or SyncBatchNorm needs a result, or if the layers differ
        in width, since the queue would then keep replaced scratch buffers alive.
        """
        alone = not any(map(self._has_epilogue, self.convs))
        widths = {self._width(first) for first, _ in self.layers}
        may_wait = alone and self.spec.peers is None and len(widths) == 1
        return self.backend.deferring() if may_wait else nullcontext()

    # Buffers.

    def _vectors(self) -> Tensor:
        return torch.zeros(2, self.measured, dtype=self.sum_dtype, device=self.device)

    def _spare(self, role: str, width: int, dtype: torch.dtype) -> Tensor:
        """Return a scratch buffer that all layers reuse, to avoid fragmenting glibc's heap."""
        spare = self.spares.get(role)
        if spare is None or (spare.shape[1], spare.dtype) != (width, dtype):
            spare = self.spares[role] = self.backend.empty(width, dtype)
        return spare

    def _import(self, backend: TorchBackend, x: Tensor) -> Tensor:
        buffer = backend.empty(x.shape[1], self.dtype)
        backend.load(x, buffer)
        return buffer

    def _export(self, backend: TorchBackend, buffer: Tensor) -> Tensor:
        size = (self.batch, buffer.shape[1], *backend.shape)
        out = empty_in_format(size, self.spec.channels_last, self.dtype, self.device)
        backend.store(buffer, out)
        return out

    # What forward saves for backward.

    def placeholders(self, save: bool) -> list[Tensor]:
        """Return tensors with the shapes and strides of `forward`'s results, computing nothing."""
        size = (self.batch, self.channels, *self.pooled.shape)
        out = empty_in_format(size, self.spec.channels_last, self.dtype, self.device)
        saved = [self.backend.empty(width, self.dtype) for width in self._saved_widths() if save]
        return [out, self._vectors(), *saved]

    def read_input(self, saved: Sequence[Tensor]) -> Tensor:
        """Return a copy of the block's input, read from the saved features."""
        return self._export(self.backend, self._as_saved(saved)[1][:, : self.inputs])

    def _saved_widths(self) -> list[int]:
        kept = self.layers[self.spec.recomputed :] if self.spec.bottleneck else []
        return [self.channels, *(self._width(first) for first, _ in kept)]

    def _as_saved(self, saved: Sequence[Tensor]) -> list[Tensor]:
        """Validate the saved tensors, and restore the strides that they had in forward.

        Kernels read raw memory, and a saved-tensor hook or `.data =` can change a saved tensor.
        """
        for step, (own, (start, stop)) in enumerate(zip(self.tensors, self.reads)):
            width = (stop - start,)
            vectors = [
                x if x is None else self._checked(x, width, self.sum_dtype).contiguous()
                for x in own[:4]
            ]
            if (weight := own.conv_weight) is not None:
                size = (self.spec.stem or self.spec.steps[step]).weight_size
                weight = self._checked(weight, size, self.dtype)
            self.tensors[step] = StepTensors._make((*vectors, weight, *own[5:]))

        results = [self._checked(saved[0], (2, self.measured), self.sum_dtype).contiguous()]
        for x, channels in zip(saved[1:], self._saved_widths()):
            size, strides = self.backend.layout(channels)
            x = self._checked(x, size, self.dtype)
            moved = x.stride() != strides
            results.append(self.backend.empty(channels, self.dtype).copy_(x) if moved else x)
        return results

    def _checked(self, x: Tensor, size: Sequence[int], dtype: torch.dtype) -> Tensor:
        if (x.shape, x.dtype, x.device) != (size, dtype, self.device):
            raise RuntimeError(
                f"a dense block saved a {dtype} tensor of size {tuple(size)} on {self.device} "
                f"for backward, but it is now {x.dtype} of size {tuple(x.shape)} on {x.device}"
            )
        return in_memory(x)
