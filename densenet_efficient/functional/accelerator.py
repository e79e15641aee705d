"""The fused block on an accelerator: the method of `passes.py`, in few launches of torch's kernels.

A "reader" is a step that reads the feature buffer. If every norm uses batch statistics with the
same eps, as in ordinary training, all readers standardise a channel in the same way. The buffer
then holds *standardised* features, the readers add their scaled gradients into a second buffer, and
one batch norm backward is applied to the sum. Otherwise the buffer holds the features themselves,
and each reader runs its own batch norm backward.
"""

import math
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from .. import _torch
from ..kernels import accelerator, batch_norm, folding
from ..kernels.activations import RELU
from ..kernels.interface import Norm, Pending, Statistics, in_memory
from .passes import BlockPass
from .spec import BlockSpec, StepTensors

# With `recompute_bottleneck`, backward splits a layer's input channels into two halves if they are
# more than this fraction of the block's channels.
LEAN_SHARE = 0.5


class AcceleratorPass(BlockPass):
    def __init__(
        self, spec: BlockSpec, size: Sequence[int], like: Tensor, tensors: Sequence[StepTensors]
    ) -> None:
        super().__init__(spec, size, like, tensors)
        self.maps = accelerator.Maps(self.batch, self.backend.shape, like)
        self.eps = spec.steps[0].eps
        alike = all(step.batch and 0 < step.eps == self.eps for step in spec.steps)
        self.standardised = alike and bool(self.layers) and not spec.falls_back
        # a single kernel computes the statistics and normalises
        self.one_kernel = self.standardised and spec.peers is None
        self.readers = [first for first, _ in self.layers]
        # The steps that `kernels/folding.py` runs, with the number of channels that each reads.
        folds = self.one_kernel and spec.bottleneck and all(map(self._folds, self.readers))
        self.folded = {step: self.reads[step][1] for step in self.readers if folds}
        self.scratch: Tensor | None = None
        self._units: dict[int, tuple[Tensor, Tensor]] = {}

    def _folds(self, step: int) -> bool:
        spec, own = self.spec.steps[step], self.tensors[step]
        return (
            spec.activation == RELU
            and math.prod(spec.weight_size[2:]) == 1
            and self._width(step) == self._width(0)
            and own.keep is None
            and own.norm_weight is not None
            and own.norm_bias is not None
        )

    def forward(self, x: Tensor, save: bool) -> list[Tensor]:
        spec, moments = self.spec, self._vectors()
        self.statistics = Statistics(*moments)
        self._cast_convs([step for step in self.convs if step not in self.folded])
        if self.folded:
            table, offsets = self._fold()

        self.taken: list[tuple[Tensor, Tensor]] = []  # means and inverse stds from `_normalise`
        buffer = self.backend.empty(self.channels, self.dtype)
        features = self.maps.matrix(buffer)
        self._append_input(in_memory(x), buffer)
        saved, added = [buffer], []
        if self.layers:
            # Each layer's temporary is a little wider than the previous one, so the caching
            # allocator could not reuse the freed memory. All layers therefore share one allocation.
            self.scratch = buffer.new_empty(self.maps.positions * self.reads[self.readers[-1]][1])
        for index, (first, last) in enumerate(self.layers):
            start, stop = self.writes[last]
            new = self._read(first, features[:, :start])
            if spec.bottleneck:
                if save and index >= spec.recomputed:
                    saved.append(self.maps.view(new))
                new = self._normalise(new, self.reads[last], last)
                new = self._convolve(last, self.spec.steps[last].activation.apply_(new))
            if self.standardised:
                if spec.window is None:
                    added.append(self.maps.view(new))
                new = self._normalise(new, self.writes[last])
            elif self.measures:
                self._measure(new, self.statistics.channels(start, stop))
            features[:, start:stop] = new
        self.scratch = None

        if spec.window is not None:
            norm = self._reader(-1)
            result = self.maps.pool(features, norm, spec.window)
        else:
            result = torch.cat([x, *added], 1) if self.standardised else buffer
        del added
        out = self._export(self.pooled, result)

        if self.one_kernel:
            self._write_taken(moments[:, self.inputs :])
        if self.standardised:
            # Save the statistics that standardised the buffer. If a checkpoint recomputes the block
            # without standardising, it saves fewer tensors and raises, which prevents a wrong
            # gradient.
            saved.append(moments.clone())
        if self.folded:
            saved.insert(-1, table)
            # Folding left a constant out of each bottleneck channel. The running means need it.
            moments[0, self.channels :] += offsets
        return [out, moments, *(saved if save else [])]

    def backward(self, grad: Tensor, saved: Sequence[Tensor]) -> Tensor:
        spec, grad = self.spec, in_memory(grad)
        moments, buffer, *bottlenecks = self._as_saved(saved)
        if self.standardised:
            moments = self._checked(saved[-1], moments.shape, self.sum_dtype)
            # Shifted so that the layers' own channels start at a multiple of 16 bytes, for cuDNN.
            shift = -self.inputs % 4
            rows = moments.new_empty(3, (shift + self.measured + 3) // 4 * 4)
            rows = rows[:, shift : shift + self.measured]
            rows.copy_(torch.cat([moments, (moments[1:] + self.eps).rsqrt_()]))
            moments, self.inverse_std = rows[:2], rows[2]
            scales = {step: self.tensors[step].norm_weight for step in self.readers}
            self.scales = _cast(scales, self.dtype)
        self.statistics = Statistics(*moments)
        self._cast_convs(self.convs)
        if self.folded:
            table = self._checked(saved[-2], (3, sum(self.folded.values())), self.dtype)
            self._split_bounds(table)
            if spec.recomputed:
                self._fold_filters()
        self.features = self.maps.matrix(buffer)
        # The gradient that reaches the features directly from the output, through no norm.
        direct = self.maps.matrix(grad) if self.standardised and spec.window is None else None

        if spec.window is not None:
            self.sums = self._pool_backward(-1, grad)
        elif self.standardised:
            self.sums = torch.zeros_like(self.features)
        else:
            self.sums = self.maps.matrix(self._import(self.backend, grad))
        widths = [self.inputs, *(self._width(last) for _, last in self.layers)]
        pieces = list(zip(self.sums.split(widths, 1), self.features.split(widths, 1)))
        for first, last in reversed(self.layers):
            outgoing = self._finished(*pieces.pop(), slice(*self.writes[last]), direct)
            if spec.bottleneck:
                if bottlenecks:
                    values = self.maps.matrix(bottlenecks.pop())
                else:
                    values = self._read(first, self.features[:, : self.reads[first][1]])
                outgoing = self._bottleneck_backward(last, outgoing, values)
                del values
            self._read_backward(first, outgoing)
            del outgoing

        incoming = self.maps.view(self._finished(*pieces.pop(), slice(self.inputs), direct))
        del self.sums
        self._widen_filter_grads()
        return incoming if spec.channels_last else self._export(self.backend, incoming)

    def placeholders(self, save: bool) -> list[Tensor]:
        results = super().placeholders(save)
        if save and self.folded:
            results.append(results[0].new_empty(3, sum(self.folded.values())))
        return [*results, self._vectors()] if save and self.standardised else results

    def read_input(self, saved: Sequence[Tensor]) -> Tensor:
        x = super().read_input(saved)
        if not self.standardised:
            return x
        mean, var = (batch_norm.per_channel(row, x) for row in saved[0][:, : self.inputs])
        return x.copy_(torch.addcmul(mean, x, (var + self.eps).sqrt_()))

    # Values that are computed once for the whole block.

    @cached_property
    def ones(self) -> Tensor:
        return torch.ones_like(self.statistics.mean)

    @cached_property
    def zeros(self) -> Tensor:
        return torch.zeros_like(self.statistics.mean)

    def _unit(self, width: int) -> tuple[Tensor, Tensor]:
        """Return a vector of zeros and a vector of ones, each of length `width`."""
        if width not in self._units:
            self._units[width] = self.zeros[:width], self.ones[:width]
        return self._units[width]

    def _cast_convs(self, steps: Sequence[int]) -> None:
        self.filters = _cast({step: self.tensors[step].conv_weight for step in steps}, self.dtype)
        self.biases = _cast({step: self.tensors[step].conv_bias for step in self.convs}, self.dtype)

    def _by_step(self, joined: Tensor) -> dict[int, Tensor]:
        return dict(zip(self.folded, joined.split_with_sizes(list(self.folded.values()), -1)))

    def _split_bounds(self, table: Tensor) -> None:
        self.lows, self.highs, self.bends = map(self._by_step, table.unbind())

    def _scaled(
        self, filters: dict[int, Tensor], dtype: torch.dtype
    ) -> tuple[dict[int, Tensor], Tensor]:
        """Return each conv weight scaled by its norm's weight, and the norm weights joined."""
        scale = torch.cat([self.tensors[step].norm_weight for step in filters])  # type: ignore[misc]
        return dict(zip(filters, folding.scale_inputs(list(filters.values()), scale, dtype))), scale

    def _fold_filters(self) -> Tensor:
        weights = {step: self._filter(step).weight for step in self.folded}
        self.scaled_filters, scale = self._scaled(weights, self.dtype)
        return scale

    def _fold(self) -> tuple[Tensor, Tensor]:
        """Return the clamp bounds, and the constant left out of each bottleneck channel."""
        bias = torch.cat([self.tensors[step].norm_bias for step in self.folded])  # type: ignore[misc]
        table, bias = folding.bounds(self._fold_filters(), bias, self.maps.positions)
        table = table.to(self.dtype)
        self._split_bounds(table)
        weights = {step: self.tensors[step].conv_weight for step in self.folded}
        filters = _cast(weights, self.sum_dtype)
        offsets = [filters[step].flatten(1).mv(own) for step, own in self._by_step(bias).items()]
        return table, torch.cat(offsets)

    def _widen_filter_grads(self) -> None:
        narrow = {step: self.grads[step].conv_weight for step in self.convs}
        owed = {step: x for step in self.folded if (x := narrow.pop(step)) is not None}
        wide = _cast(narrow, self.sum_dtype)
        if owed:
            wide |= self._scaled(owed, self.sum_dtype)[0]
        for step, x in wide.items():
            self.grads[step] = self.grads[step]._replace(conv_weight=x)

    # Forward.

    def _standard(self, start: int, stop: int) -> Norm:
        return Norm(*self.statistics.channels(start, stop), None, None, self.eps, True)

    def _reader(self, step: int) -> Norm:
        """The norm of a step that reads the buffer."""
        if not self.standardised:
            return self._norm(step)
        mean, var = self._unit(self.reads[step][1])
        weight, bias = self.tensors[step].norm_weight, self.tensors[step].norm_bias
        return Norm(mean, var, weight, bias, 0.0, True, self.spec.steps[step].activation)

    def _measure(self, x: Tensor, out: Statistics) -> None:
        _torch.copy_all(out, accelerator.statistics(x))
        if self.spec.peers is not None:
            self.spec.peers.merge(out)

    def _normalise(self, x: Tensor, channels: tuple[int, int], step: int | None = None) -> Tensor:
        """Compute new channels' statistics, then apply `step`'s norm or just standardise them."""
        if self.one_kernel:
            zeros, ones = self._unit(x.shape[1])
            weight, bias = (None, None) if step is None else self.tensors[step][:2]
            weight, bias = ones if weight is None else weight, zeros if bias is None else bias
            out, mean, inverse_std = self.maps.measure_and_normalise(x, weight, bias, self.eps)
            self.taken.append((mean, inverse_std))
            return out
        norm = self._standard(*channels) if step is None else self._norm(step)
        if norm.batch:
            self._measure(x, Statistics(norm.mean, norm.var))
        return self.maps.normalise(x, norm)

    def _write_taken(self, out: Tensor) -> None:
        """Write the means and variances of the layers' outputs, then of their bottlenecks."""
        taken = self.taken[1::2] + self.taken[::2] if self.spec.bottleneck else self.taken
        means, inverses = zip(*taken)
        mean, inverse_std = torch.cat(means + inverses).to(self.sum_dtype).view(2, -1)
        out[0], out[1] = mean, (inverse_std.pow(-2) - self.eps).relu_()

    def _append_input(self, x: Tensor, buffer: Tensor) -> None:
        if self.measures:
            values = self.maps.matrix(x)
            self._measure(values, self.statistics.channels(0, self.inputs))
            if self.standardised:
                values = self.maps.normalise(values, self._standard(0, self.inputs))
            x = self.maps.view(values)
        buffer[:, : self.inputs] = x

    def _read(self, step: int, x: Tensor) -> Tensor:
        """Run a layer's first step on the channels that the buffer holds so far."""
        out = None if self.scratch is None else self.scratch.as_strided(x.shape, (x.shape[1], 1))
        if step in self.folded:
            x = torch.clamp(x, self.lows[step], self.highs[step], out=out)
            conv = self._filter(step, self.scaled_filters[step])
            return self.maps.conv(x, conv, self.biases.get(step))
        x = self.spec.steps[step].activation.apply_(self.maps.normalise(x, self._reader(step), out))
        return self._convolve(step, x)

    def _convolve(self, step: int, x: Tensor) -> Tensor:
        out = self.maps.conv(x, self._filter(step, self.filters[step]), self.biases.get(step))
        self._drop(step, out)
        return out

    def _drop(self, step: int, buffer: Tensor) -> None:
        if (keep := self.tensors[step].keep) is not None:
            self.maps.view(buffer).mul_(keep).mul_(self.spec.steps[step].keep_scale)

    # Backward.

    def _norm_backward(
        self,
        grad: Tensor,
        x: Tensor,
        norm: Norm,
        inverse_std: Tensor | None = None,
        unit: Tensor | float = 1.0,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the gradients of a norm's input, weight and bias. It may overwrite `grad`.

        `x` is the features multiplied by `unit`, up to an additive constant.
        """
        inverse_std = (norm.var + norm.eps).rsqrt_() if inverse_std is None else inverse_std
        weight = self._unit(x.shape[1])[1] if norm.weight is None else norm.weight
        peers = self.spec.peers
        if norm.batch and peers is None and self.maps.channels_last:
            return self.maps.norm_backward(grad, x, weight, norm.mean, inverse_std, norm.eps)
        weight_grad, bias_grad = batch_norm.reduce(grad, x, weight, norm.mean, inverse_std)
        scale = weight * inverse_std
        if not norm.batch:
            return grad.mul_(scale), weight_grad, bias_grad
        share = scale / self.maps.positions
        p, q = share * bias_grad, share * inverse_std * weight_grad
        if peers is not None:
            p, q = peers.average(p, q * unit)
            q /= unit
        pending = Pending(grad.to(self.sum_dtype).mul_(scale), x, norm.mean, p, q)
        return batch_norm.finish(pending).to(x.dtype), weight_grad, bias_grad

    def _finished(self, sums: Tensor, x: Tensor, part: slice, direct: Tensor | None) -> Tensor:
        """Return the final gradient of the channels `part`, after all their readers have run."""
        if not self.standardised:
            return sums.contiguous()
        sums, x = torch.stack((sums, x)).unbind()  # makes both contiguous in one launch
        (zeros, ones), unit = self._unit(x.shape[1]), self.inverse_std[part]
        norm = Norm(zeros, ones, unit, None, self.eps, True)
        grad = self._norm_backward(sums, x, norm, ones, unit)[0]
        return grad if direct is None else grad.add_(direct[:, part])

    def _reader_backward(self, grad: Tensor, x: Tensor, norm: Norm) -> tuple[Tensor, ...]:
        """Return the gradients of a reader's input, weight and bias.

        If the buffer is standardised, the input's gradient must still be multiplied by the norm's
        weight and passed through `_finished`.
        """
        if not self.standardised:
            return self._norm_backward(grad, x.contiguous(), norm)
        ones = norm.var
        return grad, *batch_norm.reduce(grad, x.contiguous(), ones, norm.mean, ones)

    def _pool_backward(self, step: int, grad: Tensor) -> Tensor:
        assert self.spec.window is not None
        norm = self._reader(step)
        grad = self.maps.pool_backward(grad, self.features, norm, self.spec.window)
        sums, *vectors = self._reader_backward(grad, self.features, norm)
        self.grads[step] = StepTensors(*vectors)
        if self.standardised and norm.weight is not None:
            sums.mul_(norm.weight.to(self.dtype))
        return sums

    def _before_dropout(self, step: int, grad: Tensor) -> Tensor | None:
        """Apply dropout's backward to `grad` in place, and return the conv bias's gradient."""
        self._drop(step, grad)
        return None if self.wanted[step].conv_bias is None else grad.sum(0, dtype=self.sum_dtype)

    def _bottleneck_backward(self, step: int, grad: Tensor, x: Tensor) -> Tensor:
        conv_bias, norm = self._before_dropout(step, grad), self._norm(step)
        conv = self._filter(step, self.filters[step])
        wanted = self.wanted[step].conv_weight is not None
        grad, filters = self.maps.step_backward(grad, x, norm, conv, wanted)
        inverse_std = self.inverse_std[slice(*self.reads[step])] if self.standardised else None
        grad, weight, bias = self._norm_backward(grad, x, norm, inverse_std)
        self.grads[step] = StepTensors(weight, bias, conv_weight=filters, conv_bias=conv_bias)
        return grad

    def _read_backward(self, step: int, grad: Tensor) -> None:
        conv_bias, width = self._before_dropout(step, grad), self.reads[step][1]
        lean = self.spec.bottleneck and self.spec.recompute_bottleneck
        if lean and width > max(1, LEAN_SHARE * self.channels):
            parts = slice(width // 2), slice(width // 2, width)
            weights, biases, filters = zip(*(self._read_some(step, grad, part) for part in parts))
            joined = None if filters[0] is None else torch.cat(filters, 1)
            grads = torch.cat(weights), torch.cat(biases), joined
        else:
            grads = self._read_some(step, grad, None)
        self.grads[step] = StepTensors(*grads[:2], conv_weight=grads[2], conv_bias=conv_bias)

    def _read_some(
        self, step: int, grad: Tensor, part: slice | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Add a reader's input gradient to `sums`, and return its parameters' gradients.

        `part` selects some of its input channels. None selects all of them.
        """
        columns = part or slice(self.reads[step][1])
        x, sums, norm = self.features[:, columns], self.sums[:, columns], self._reader(step)
        conv = self._filter(step, self.filters[step])
        wanted = self.wanted[step].conv_weight is not None
        if part is not None:
            norm, conv = norm.channels(part), self._filter(step, conv.weight[:, part])
        if step in self.folded:
            x = x.clamp(_cut(self.lows[step], part), _cut(self.highs[step], part))
            grad, filters = self.maps.conv_backward(grad, x, conv, wanted)
            grad.masked_fill_(x == _cut(self.bends[step], part), 0)
        else:
            grad, filters = self.maps.step_backward(grad, x, norm, conv, wanted)
        grad, weight, bias = self._reader_backward(grad, x, norm)
        if self.standardised and step in self.scales:
            sums.addcmul_(grad, _cut(self.scales[step], part))
        else:
            sums.add_(grad)
        return weight, bias, filters


def _cut(vector: Tensor, part: slice | None) -> Tensor:
    return vector if part is None else vector[part]


def _cast(tensors: dict[int, Tensor | None], dtype: torch.dtype) -> dict[int, Tensor]:
    """Cast the tensors that are not None to `dtype`, in a single launch."""
    found = {step: x for step, x in tensors.items() if x is not None}
    new = {step: torch.empty_like(x, dtype=dtype) for step, x in found.items() if x.dtype != dtype}
    _torch.copy_all(list(new.values()), [found[step] for step in new])
    return found | new
