"""The fused block on an accelerator: `passes.py`'s trick, in few launches of torch's own kernels.

Where every norm uses the batch's statistics with one eps, as in ordinary training, all readers of
a channel standardise it alike. The buffer then holds it *standardised*, readers add their scaled
gradients into a second buffer, and one batch norm backward finishes their sum. In any other block
the buffer holds the features themselves, and each reader finishes its own share.
"""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from .. import _torch
from .._device import takes_channels_last
from ..kernels import accelerator, batch_norm, folding
from ..kernels.activations import RELU
from ..kernels.folding import Bounds
from ..kernels.interface import Filter, Norm, Pending, Statistics, in_memory
from .passes import BlockPass
from .spec import BlockSpec, StepTensors

# With `recompute_bottleneck`, backward takes at most this share of a block's channels at a time.
LEAN_SHARE = 0.5


def _inverse_std(norm: Norm) -> Tensor:
    return (norm.var + norm.eps).rsqrt_()


class AcceleratorPass(BlockPass):
    def __init__(
        self, spec: BlockSpec, size: Sequence[int], like: Tensor, tensors: Sequence[StepTensors]
    ) -> None:
        super().__init__(spec, size, like, tensors)
        self.maps = accelerator.Maps(self.batch, self.shape)
        self.positions = self.maps.positions
        alike = all(step.batch and 0 < step.eps == spec.steps[0].eps for step in spec.steps)
        self.standardised = alike and bool(self.layers) and not spec.falls_back
        self.one_kernel = self.standardised and spec.peers is None  # measures and normalises
        # The steps that `kernels/folding.py` runs, with their places in its vectors.
        self.folded: dict[int, tuple[int, int]] = {}
        self.folded_channels = 0
        if self.one_kernel and spec.bottleneck and all(self._folds(f) for f, _ in self.layers):
            for first, _ in self.layers:
                start = self.folded_channels
                self.folded_channels += self.places[first].reads[1]
                self.folded[first] = start, self.folded_channels

    def _folds(self, step: int) -> bool:
        own, spec = self.tensors[step], self.spec.steps[step]
        return (
            spec.activation == RELU
            and math.prod(spec.weight_size[2:]) == 1
            and spec.weight_size[0] == self.spec.steps[0].weight_size[0]
            and own.keep is None
            and own.norm_weight is not None
            and own.norm_bias is not None
        )

    def forward(self, x: Tensor, save: bool) -> list[Tensor]:
        spec, moments = self.spec, self._vectors()
        self._prepare(moments, [step for step in self._convs() if step not in self.folded])
        if self.folded:
            table, offsets = self._fold()

        self.taken: list[tuple[Tensor, Tensor]] = []  # by `_normalise`
        buffer = self.backend.empty(self.channels, self.dtype)
        features = self.maps.matrix(buffer)
        self._append_input(in_memory(x), features)
        saved, added = [buffer], []
        for first, last in self.layers:
            start, stop = self.places[last].writes
            new = self._read(first, features[:, :start])
            if spec.bottleneck:
                if save and not spec.recompute_bottleneck:
                    saved.append(new.as_strided(*self.backend.layout(new.shape[1])))
                norm = self._norm(last)
                new = self._normalise(new, norm)
                new = self._convolve(last, accelerator.activate(new, norm.activation))
            if self.standardised:
                if spec.window is None:
                    added.append(self.maps.view(new))
                new = self._normalise(new, self._standard(start, stop))
            elif self.measures:
                self._measure(new, self.statistics.channels(start, stop))
            features[:, start:stop] = new

        if spec.window is not None:
            norm = self._reader(-1, 0, self.channels)
            result = self.maps.pool(
                self.maps.normalise(features, norm), norm.activation, spec.window
            )
        else:
            result = torch.cat([x, *added], 1) if self.standardised else buffer
        del added
        out = self._export(self.pooled or self.backend, result)

        if self.one_kernel:
            self._write_taken(moments[:, self.inputs :])
        if self.standardised:
            # The buffers' own statistics. A checkpoint that repeats the block in another way then
            # saves fewer tensors, which is an error and not a wrong gradient.
            saved.append(moments.clone())
        if self.folded:
            saved.insert(-1, table)
            # Running means need the constant that the bottlenecks were left without.
            moments[0, self.channels :] += offsets
        return [out, moments, *(saved if save else [])]

    def backward(
        self, grad: Tensor, saved: Sequence[Tensor], wanted: Sequence[StepTensors]
    ) -> tuple[Tensor, list[StepTensors]]:
        spec, grad = self.spec, in_memory(grad)
        moments, buffer, *bottlenecks = self._as_saved(saved)
        if self.standardised:
            moments = self._checked(saved[-1], moments.shape, self.sum_dtype).contiguous()
        if self.folded:
            table = self._checked(saved[-2], (3, self.folded_channels), self.dtype)
            self.bounds = Bounds(*table)
        self._prepare(moments, self._convs(), backward=True)
        if self.folded and spec.recompute_bottleneck:
            self._fold_filters()
        self.wanted, self.grads = wanted, [StepTensors()] * len(spec.steps)
        self.features = self.maps.matrix(buffer)
        # The output's own gradient: no norm has read those values.
        direct = self.maps.matrix(grad) if self.standardised and spec.window is None else None

        if spec.window is not None:
            self.sums = self._pool_backward(grad)
        elif self.standardised:
            self.sums = torch.zeros_like(self.features)
        else:
            self.sums = self.maps.matrix(self._import(self.backend, grad))
        for first, last in reversed(self.layers):
            outgoing = self._finished(*self.places[last].writes, direct)
            if spec.bottleneck:
                if spec.recompute_bottleneck:
                    values = self._read(first, self.features[:, : self.places[first].reads[1]])
                else:
                    values = self.maps.matrix(bottlenecks[first // 2])
                outgoing = self._bottleneck_backward(last, outgoing, values)
                del values
            self._read_backward(first, outgoing)
            del outgoing

        incoming = self.maps.view(self._finished(0, self.inputs, direct))
        del self.sums
        self._widen_filter_grads()
        if spec.channels_last:
            return incoming, self.grads
        return self._export(self.backend, incoming), self.grads

    def placeholders(self, save: bool) -> list[Tensor]:
        results = super().placeholders(save)
        if save and self.folded:
            results.append(results[0].new_empty(3, self.folded_channels))
        return [*results, self._vectors()] if save and self.standardised else results

    def read_input(self, saved: Sequence[Tensor]) -> Tensor:
        x = super().read_input(saved)
        if not self.standardised:
            return x
        mean, var = (batch_norm.per_channel(row, x) for row in saved[0][:, : self.inputs])
        return x.copy_(torch.addcmul(mean, x, (var + self.spec.steps[0].eps).sqrt_()))

    # What a pass works out once for the whole block.

    def _convs(self) -> list[int]:
        return [index for index, step in enumerate(self.spec.steps) if step.weight_size]

    def _prepare(self, moments: Tensor, convs: list[int], backward: bool = False) -> None:
        steps = self.spec.steps
        if self.standardised and backward:
            # Shifted so that the layers' own channels start at a multiple of 16 bytes, for cuDNN.
            first = -self.inputs % 4
            rows = moments.new_empty(3, (first + self.measured + 3) // 4 * 4)
            rows = rows[:, first : first + self.measured]
            rows.copy_(torch.cat([moments, (moments[1:] + steps[0].eps).rsqrt_()]))
            moments, self.inverse_std = rows[:2], rows[2]
        self.statistics = Statistics(*moments)
        self.measures = any(step.batch for step in steps)
        if self.standardised or backward:
            self.ones = torch.ones_like(self.statistics.mean)
        if self.standardised:
            self.zeros = torch.zeros_like(self.ones)
        self.filters = self._cast({step: self.tensors[step].conv_weight for step in convs})
        self.biases = self._cast({step: self.tensors[step].conv_bias for step in self._convs()})
        if self.standardised and backward:
            readers = [first for first, _ in self.layers]
            self.scales = self._cast({step: self.tensors[step].norm_weight for step in readers})

    def _cast(
        self, tensors: dict[int, Tensor | None], dtype: torch.dtype | None = None
    ) -> dict[int, Tensor]:
        """Those that are there, in the features' type or the one given, for one launch in all."""
        dtype = dtype or self.dtype
        found = {step: x for step, x in tensors.items() if x is not None}
        new = {k: torch.empty_like(x, dtype=dtype) for k, x in found.items() if x.dtype != dtype}
        _torch.copy_all(list(new.values()), [found[step] for step in new])
        return found | new

    def _gathered(self, name: str, steps: Iterable[int]) -> list[Tensor]:
        return [getattr(self.tensors[step], name) for step in steps]

    def _fold_filters(self) -> Tensor:
        scale = torch.cat(self._gathered("norm_weight", self.folded))
        filters = folding.scale_inputs(
            self._gathered("conv_weight", self.folded), scale, self.dtype
        )
        self.scaled_filters = dict(zip(self.folded, filters))
        return scale

    def _fold(self) -> tuple[Tensor, Tensor]:
        """The table of bounds, and the constant that is left out of each bottleneck channel."""
        bias = torch.cat(self._gathered("norm_bias", self.folded))
        table, bias = folding.bounds(self._fold_filters(), bias, self.positions)
        table = table.to(self.dtype)
        self.bounds = Bounds(*table)
        filters = self._cast({s: self.tensors[s].conv_weight for s in self.folded}, self.sum_dtype)
        offsets = [filters[s].flatten(1) @ bias[slice(*place)] for s, place in self.folded.items()]
        return table, torch.cat(offsets)

    def _widen_filter_grads(self) -> None:
        narrow = {step: own.conv_weight for step, own in enumerate(self.grads)}
        owed = {step: x for step in self.folded if (x := narrow.pop(step)) is not None}
        wide = self._cast(narrow, self.sum_dtype)
        if owed:
            scale = torch.cat(self._gathered("norm_weight", owed))
            wide |= zip(owed, folding.scale_inputs(list(owed.values()), scale, self.sum_dtype))
        for step, x in wide.items():
            self.grads[step] = self.grads[step]._replace(conv_weight=x)

    # Forward.

    def _standard(self, start: int, stop: int) -> Norm:
        mean, var = self.statistics.channels(start, stop)
        return Norm(mean, var, None, None, self.spec.steps[0].eps, True)

    def _reader(self, step: int, start: int, stop: int) -> Norm:
        """A norm that reads the buffer, for some of its channels."""
        norm = self._norm(step)
        mean, var, eps = (
            (self.zeros, self.ones, 0.0) if self.standardised else (*norm[:2], norm.eps)
        )
        weight, bias = (v if v is None else v[start:stop] for v in (norm.weight, norm.bias))
        return Norm(mean[start:stop], var[start:stop], weight, bias, eps, *norm[5:])

    def _measure(self, x: Tensor, out: Statistics) -> None:
        _torch.copy_all(out, accelerator.statistics(x))
        self._share(out)

    def _normalise(self, x: Tensor, norm: Norm) -> Tensor:
        """For the one norm that reads `x`, whose statistics are yet to be taken."""
        if self.one_kernel:
            weight = self.ones[: x.shape[1]] if norm.weight is None else norm.weight
            bias = self.zeros[: x.shape[1]] if norm.bias is None else norm.bias
            out, mean, inverse_std = self.maps.measure_and_normalise(x, weight, bias, norm.eps)
            self.taken.append((mean, inverse_std))
            return out
        if norm.batch:
            self._measure(x, Statistics(norm.mean, norm.var))
        return self.maps.normalise(x, norm)

    def _write_taken(self, out: Tensor) -> None:
        """The means and variances of the layers' outputs, and then of their bottlenecks."""
        taken = self.taken[1::2] + self.taken[::2] if self.spec.bottleneck else self.taken
        means, inverses = zip(*taken)
        mean, inverse_std = torch.cat(means + inverses).to(self.sum_dtype).view(2, -1)
        out[0], out[1] = mean, (inverse_std.pow(-2) - self.spec.steps[0].eps).relu_()

    def _append_input(self, x: Tensor, features: Tensor) -> None:
        if self.measures:
            values = self.maps.matrix(x)
            self._measure(values, self.statistics.channels(0, self.inputs))
            if self.standardised:
                values = self.maps.normalise(values, self._standard(0, self.inputs))
            x = self.maps.view(values)
        self.maps.view(features)[:, : self.inputs] = x

    def _read(self, step: int, x: Tensor) -> Tensor:
        """A layer's first step, on the buffer's channels so far."""
        if step in self.folded:
            low, high, _ = self.bounds.channels(*self.folded[step])
            conv = Filter(self.scaled_filters[step], self.spec.steps[step].dilation)
            return self.maps.conv(x.clamp(low, high), conv, self.biases.get(step))
        norm = self._reader(step, 0, x.shape[1])
        return self._convolve(
            step, accelerator.activate(self.maps.normalise(x, norm), norm.activation)
        )

    def _convolve(self, step: int, x: Tensor) -> Tensor:
        conv = Filter(self.filters[step], self.spec.steps[step].dilation)
        return self._dropped(step, self.maps.conv(x, conv, self.biases.get(step)))

    def _dropped(self, step: int, x: Tensor) -> Tensor:
        if (keep := self.tensors[step].keep) is not None:
            self.maps.view(x).mul_(keep).mul_(self.spec.steps[step].keep_scale)
        return x

    # Backward.

    def _norm_backward(
        self, grad: Tensor, x: Tensor, norm: Norm, inverse_std: Tensor, unit: Tensor | float = 1.0
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of a norm's input, weight and bias. It may spoil `grad`.

        `x` is the features times `unit`, give or take a constant.
        """
        weight = self.ones[: x.shape[1]] if norm.weight is None else norm.weight
        peers = self.spec.peers
        if norm.batch and peers is None and takes_channels_last(x.device):
            return self.maps.norm_backward(grad, x, weight, norm.mean, inverse_std, norm.eps)
        weight_grad, bias_grad = batch_norm.reduce(grad, x, weight, norm.mean, inverse_std)
        scale = weight * inverse_std
        if not norm.batch:
            return grad.mul_(scale), weight_grad, bias_grad
        share = scale / self.positions
        p, q = share * bias_grad, share * inverse_std * weight_grad
        if peers is not None:
            p, q = peers.average(p, q * unit)
            q /= unit
        pending = Pending(grad.to(self.sum_dtype).mul_(scale), x, norm.mean, p, q)
        return batch_norm.finish(pending).to(x.dtype), weight_grad, bias_grad

    def _finished(self, start: int, stop: int, direct: Tensor | None) -> Tensor:
        """The gradient of some of the buffer's channels, once their last reader is done."""
        part = slice(start, stop)
        if not self.standardised:
            return self.sums[:, part].contiguous()
        sums, x = torch.stack((self.sums[:, part], self.features[:, part]))  # dense, in one launch
        ones, unit = self.ones[: stop - start], self.inverse_std[part]
        norm = Norm(self.zeros[: stop - start], ones, unit, None, self.spec.steps[0].eps, True)
        grad = self._norm_backward(sums, x, norm, ones, unit)[0]
        return grad if direct is None else grad.add_(direct[:, part])

    def _absorb(self, grad: Tensor, x: Tensor, norm: Norm) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of a reader's input, weight and bias.

        For a standardised buffer the first is yet to be scaled by the weight, and finished.
        """
        if not self.standardised:
            return self._norm_backward(grad, x.contiguous(), norm, _inverse_std(norm))
        ones = norm.var
        return grad, *batch_norm.reduce(grad, x.contiguous(), ones, norm.mean, ones)

    def _pool_backward(self, grad: Tensor) -> Tensor:
        assert self.spec.window is not None
        norm = self._reader(-1, 0, self.channels)
        out = self.maps.normalise(self.features, norm)
        grad = self.maps.pool_backward(grad, out, norm.activation, self.spec.window)
        del out
        sums, *vectors = self._absorb(grad, self.features, norm)
        self.grads[-1] = StepTensors(*vectors)
        if self.standardised and norm.weight is not None:
            sums.mul_(norm.weight.to(self.dtype))
        return sums

    def _before_dropout(self, step: int, grad: Tensor) -> Tensor | None:
        """Take `grad` back through a step's dropout, in place. Returns the conv bias's gradient."""
        self._dropped(step, grad)
        return None if self.wanted[step].conv_bias is None else grad.sum(0, dtype=self.sum_dtype)

    def _bottleneck_backward(self, step: int, grad: Tensor, x: Tensor) -> Tensor:
        norm, conv = self._norm(step), Filter(self.filters[step], self.spec.steps[step].dilation)
        conv_bias = self._before_dropout(step, grad)
        out, kept = accelerator.activate_for_backward(self.maps.normalise(x, norm), norm.activation)
        wanted = self.wanted[step].conv_weight is not None
        grad, filters = self.maps.conv_backward(grad, out, conv, wanted)
        grad = accelerator.activation_backward(grad, kept, norm.activation)
        del out, kept
        reads = slice(*self.places[step].reads)
        inverse_std = self.inverse_std[reads] if self.standardised else _inverse_std(norm)
        grad, weight, bias = self._norm_backward(grad, x, norm, inverse_std)
        self.grads[step] = StepTensors(weight, bias, conv_weight=filters, conv_bias=conv_bias)
        return grad

    def _read_backward(self, step: int, grad: Tensor) -> None:
        conv_bias, width = self._before_dropout(step, grad), self.places[step].reads[1]
        lean = self.spec.bottleneck and self.spec.recompute_bottleneck
        if lean and width > max(1, LEAN_SHARE * self.channels):
            halves = [
                self._read_some(step, grad, *at) for at in ((0, width // 2), (width // 2, width))
            ]
            weights, biases, filters = zip(*halves)
            joined = None if filters[0] is None else torch.cat(filters, 1)
            grads = torch.cat(weights), torch.cat(biases), joined
        else:
            grads = self._read_some(step, grad, 0, width)
        self.grads[step] = StepTensors(*grads[:2], conv_weight=grads[2], conv_bias=conv_bias)

    def _read_some(
        self, step: int, grad: Tensor, start: int, stop: int
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Add a first step's share to these channels' sums, and return its own gradients."""
        x, sums, norm = (
            self.features[:, start:stop],
            self.sums[:, start:stop],
            self._reader(step, start, stop),
        )
        conv = Filter(self.filters[step][:, start:stop], self.spec.steps[step].dilation)
        wanted = self.wanted[step].conv_weight is not None
        if step in self.folded:
            offset = self.folded[step][0]
            bounds = self.bounds.channels(offset + start, offset + stop)
            x = x.clamp(bounds.low, bounds.high)
            grad, filters = self.maps.conv_backward(grad, x, conv, wanted)
            grad = folding.clamp_backward(grad, x, bounds)
        else:
            out, kept = accelerator.activate_for_backward(
                self.maps.normalise(x, norm), norm.activation
            )
            grad, filters = self.maps.conv_backward(grad, out, conv, wanted)
            grad = accelerator.activation_backward(grad, kept, norm.activation)
            del out, kept
        grad, weight, bias = self._absorb(grad, x, norm)
        if self.standardised and step in self.scales:
            sums.addcmul_(grad, self.scales[step][start:stop])
        else:
            sums.add_(grad)
        return weight, bias, filters
