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
from .spec import BlockSpec, Place, StepSpec, StepTensors, lay_out


class BoundStep:
    """A step with its tensors and its place in the buffers, for one pass."""

    wanted = StepTensors()  # backward may leave out the gradients of the other tensors
    grads = StepTensors()

    def __init__(self, spec: StepSpec, own: StepTensors, place: Place) -> None:
        self.spec, self.own = spec, own
        self.reads, self.writes = place
        # Whether a bias or dropout comes between the convolution and the statistics.
        self.has_epilogue = own.conv_bias is not None or own.keep is not None

    def conv(self, weight: Tensor | None = None) -> Filter:
        """Its convolution, with its own weight or one made from that."""
        weight = self.own.conv_weight if weight is None else weight
        assert weight is not None
        return Filter(weight, self.spec.dilation)


class BlockPass:
    """One pass over a block whose input has shape `size`, and the dtype and device of `like`."""

    def __init__(
        self, spec: BlockSpec, size: Sequence[int], like: Tensor, tensors: Sequence[StepTensors]
    ) -> None:
        self.spec = spec
        self.batch, self.inputs, *shape = size
        self.dtype, self.sum_dtype, self.device = like.dtype, sum_dtype(like.dtype), like.device
        places, self.channels, self.measured = lay_out(spec, self.inputs)
        self.steps = list(map(BoundStep, spec.steps, tensors, places))
        self.convs = self.steps if spec.window is None else self.steps[:-1]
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
                start, stop = last.writes
                source = features[:, :start]
                if spec.bottleneck:
                    keep = save and index >= spec.recomputed
                    source = self._bottleneck(first, source, last.spec.batch, keep)
                    if keep:
                        saved.append(source)
                self._conv(last, source, features[:, start:stop], self.measures)

        result = features
        if spec.window is not None:
            result = self.pooled.empty(self.channels, self.dtype)
            backend.pool(features, self._norm(self.steps[-1]), spec.window, result)
        return [self._export(self.pooled, result), moments, *(saved if save else [])]

    def backward(self, grad: Tensor, saved: Sequence[Tensor]) -> Tensor:
        """Return the input's gradient and set `grads`. `saved` is forward's other results."""
        backend, spec = self.backend, self.spec
        moments, features, *bottlenecks = self._as_saved(saved)
        self.statistics = Statistics(*moments)
        mean, (p, q) = self.statistics.mean, self._vectors()

        def pending(sums: Tensor, values: Tensor, start: int, stop: int) -> Pending:
            return Pending(sums, values, mean[start:stop], p[start:stop], q[start:stop])

        def layer_backward(first: BoundStep, last: BoundStep) -> None:
            outgoing, earlier = total.channels(*last.writes), total.channels(*first.reads)
            if spec.bottleneck:
                if bottlenecks:
                    values = bottlenecks.pop()
                else:
                    values = self._bottleneck(first, earlier.values, measure=False, keep=False)
                dtype = backend.sole_reader_type(last.conv().weight)
                dtype = self.sum_dtype if first.has_epilogue else dtype
                inner = pending(self._spare("sums", values.shape[1], dtype), values, *first.writes)
                if dtype != self.sum_dtype:
                    inner = inner._replace(scale=torch.empty_like(inner.p))
                self._conv_backward(last, outgoing, inner, add=False)
                outgoing = inner
            self._conv_backward(first, outgoing, earlier, add=True)

        total = pending(backend.empty(self.channels, self.sum_dtype), features, 0, self.channels)
        if spec.window is not None:
            step, pooled = self.steps[-1], self._import(self.pooled, grad)
            grads = backend.pool_backward(self._norm(step), spec.window, pooled, total)
            step.grads = StepTensors(*grads)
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

    def _bottleneck(self, step: BoundStep, source: Tensor, measure: bool, keep: bool) -> Tensor:
        size = step.spec.weight_size[0], self.dtype
        out = self.backend.empty(*size) if keep else self._spare("values", *size)
        self._conv(step, source, out, measure)
        return out

    def _conv(self, step: BoundStep, source: Tensor, out: Tensor, measure: bool) -> None:
        statistics = self.statistics.channels(*step.writes) if measure else None
        at_once = None if step.has_epilogue else statistics
        self.backend.conv(source, self._norm(step), step.conv(), out, at_once)
        if step.has_epilogue:
            if step.own.conv_bias is not None:
                self.backend.add_bias(out, step.own.conv_bias)
            self._drop(step, out)
            if statistics is not None:
                self._measure(out, statistics)
        elif statistics is not None and self.spec.peers is not None:
            self.spec.peers.merge(statistics)

    def _conv_backward(self, step: BoundStep, grad: Pending, into: Pending, add: bool) -> None:
        conv_bias = None
        self._share_terms(grad)
        if step.has_epilogue:
            # Dropout and the bias need the complete gradient, so apply the pending terms now.
            self.backend.finish(grad)
            self._drop(step, grad.sums)
            grad.p.zero_()
            grad.q.zero_()
            if step.wanted.conv_bias is not None:
                conv_bias = grad.sums.sum([0, *range(2, grad.sums.dim())])
        weight, bias, filters = self.backend.conv_backward(
            self._norm(step), step.conv(), grad, into, add, step.wanted.conv_weight is not None
        )
        step.grads = StepTensors(weight, bias, conv_weight=filters, conv_bias=conv_bias)

    def _norm(self, step: BoundStep) -> Norm:
        weight, bias, mean, var, *_ = step.own
        if mean is None or var is None:
            mean, var = self.statistics.channels(*step.reads)
        return Norm(mean, var, weight, bias, step.spec.eps, step.spec.batch, step.spec.activation)

    def _measure(self, x: Tensor, out: Statistics) -> None:
        self.backend.statistics(x, out)
        if self.spec.peers is not None:
            self.spec.peers.merge(out)

    def _share_terms(self, grad: Pending) -> None:
        """Average p and q over all processes, after the last layer has added to them."""
        if self.spec.peers is not None:
            grad.p[:], grad.q[:] = self.spec.peers.average(grad.p, grad.q)

    def _drop(self, step: BoundStep, buffer: Tensor) -> None:
        if step.own.keep is not None:
            mask = self._import(self.backend, step.own.keep.to(self.dtype))
            buffer.mul_(mask).mul_(step.spec.keep_scale)

    def _deferring(self) -> AbstractContextManager[None]:
        """Let the backend queue the convolutions and run them together.

        They run at once if a bias, dropout or SyncBatchNorm needs a result, or if the layers differ
        in width, since the queue would then keep replaced scratch buffers alive.
        """
        alone = not any(step.has_epilogue for step in self.steps)
        widths = {first.spec.weight_size[0] for first, _ in self.layers}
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
        return [self.channels, *(first.spec.weight_size[0] for first, _ in kept)]

    def _as_saved(self, saved: Sequence[Tensor]) -> list[Tensor]:
        """Validate the saved tensors, and restore the strides that they had in forward.

        Kernels read raw memory, and a saved-tensor hook or `.data =` can change a saved tensor.
        """
        for step in self.steps:
            width = (step.reads[1] - step.reads[0],)
            vectors = [
                x if x is None else self._checked(x, width, self.sum_dtype).contiguous()
                for x in step.own[:4]
            ]
            if (weight := step.own.conv_weight) is not None:
                size = (self.spec.stem or step.spec).weight_size
                weight = self._checked(weight, size, self.dtype)
            step.own = StepTensors._make((*vectors, weight, *step.own[5:]))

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
