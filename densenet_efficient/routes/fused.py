"""The fused route: draw dropout masks, run the block's operator, update running statistics."""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import _torch
from .._device import breaks_channels_last_norms, convolves_channels_last
from ..functional.block import fused_block
from ..functional.peers import Peers
from ..functional.running_stats import move_towards, unbiased
from ..functional.spec import BlockSpec, StepSpec, StepTensors, lay_out
from ..guards.context import autocast_dtype
from ..guards.layout import empty_in_format, is_channels_last
from ..kernels.interface import Stem, sum_dtype
from ..kernels.selection import BlockKernels
from .computed import read_conv
from .read import Reader
from .records import Conv, Layers, Order, Pooling, Step


def run_fused(
    layers: Layers,
    pooling: Pooling | None,
    kernels: BlockKernels,
    recompute: bool,
    reader: Reader | None,
    x: Tensor,
    stem: tuple[Stem, Conv] | None = None,
    peers: Peers | None = None,
    kept: int = 0,
) -> Tensor:
    if reader is not None:
        layers = reader.with_computed_weights(layers)
    steps = (
        layers.steps
        if pooling is None
        else [*layers.steps, pooling.step._replace(order=layers.order)]
    )
    channels_last, dtype = is_channels_last(x), sum_dtype(x.dtype)
    specs, tensors = [], []
    for index, step in enumerate(steps):
        norm, keep, scale = step.norm, None, 1.0
        if step.dropout is not None:
            reads_bottleneck = layers.bottleneck and index % 2 == 1
            weights = [s.conv.weight for s in steps[index - reads_bottleneck : index + 1] if s.conv]
            mask_last = channels_last or any(is_channels_last(w) for w in weights)
            keep, scale = _draw_mask(step, x, mask_last and convolves_channels_last(x.device))
        conv = step.conv
        geometry = ((), ()) if conv is None else (tuple(conv.weight.shape), conv.dilation)
        specs.append(StepSpec(float(norm.eps), norm.uses_batch, scale, *geometry, step.activation))
        mean = var = filters = conv_bias = None
        if not norm.uses_batch:
            mean, var = _vector(norm.running_mean, dtype), _vector(norm.running_var, dtype)
        if (conv := conv if stem is None else stem[1]) is not None:
            filters, conv_bias = conv.weight, _vector(conv.bias, dtype)
        weight, bias = _vector(norm.weight, dtype), _vector(norm.bias, dtype)
        own = StepTensors(weight, bias, mean, var, filters, conv_bias, keep)
        if step.order is not None:
            own = _in_the_buffers_order(own, _places(step.order, x.device)[1])
        tensors.append(own)

    window = None if pooling is None else pooling.window
    size, stem_spec = list(x.shape), None
    if stem is not None:
        size, stem_spec = stem[0].output(size), stem[0]
        channels_last = _conv_returns_channels_last(x, stem[1].weight)
    spec = BlockSpec(
        steps=tuple(specs),
        bottleneck=layers.bottleneck,
        window=window,
        recompute_bottleneck=recompute,
        backend=kernels.backend,
        # a batch norm may follow the block
        channels_last=channels_last and not breaks_channels_last_norms(x.device),
        accelerator=kernels.accelerator,
        falls_back=kernels.falls_back,
        peers=peers,
        stem=stem_spec,
        kept=kept,
    )
    out, moments = fused_block(spec, x, tensors)
    if any(step.norm.tracks for step in steps):
        reads = [place.reads for place in lay_out(spec, size[1])[0]]
        count = size[0] * math.prod(size[2:]) if peers is None else peers.positions
        _update_running_stats(steps, reads, moments, count)
    if layers.order is not None:
        out = layers.order.arrange(out)
    return out if pooling is None or pooling.conv is None else _pointwise(pooling.conv, out)


def _conv_returns_channels_last(x: Tensor, weight: Tensor) -> bool:
    """Whether torch's convolution would return channels-last. In float64 only CPU conv2d does."""
    able = x.dtype != torch.float64 or (x.is_cpu and x.dim() == 4)
    able = able and (not x.is_cuda or convolves_channels_last(x.device))
    return able and (is_channels_last(x) or is_channels_last(weight))


def _pointwise(conv: nn.Module, x: Tensor) -> Tensor:
    """Apply a transition's 1x1 convolution to a feature map that has already been pooled.

    On Intel CPUs, torch's half-precision conv3d is wrong on some thin maps, such as 1x1x5, which
    the plain network might never produce. A matrix product is used in that case.
    """
    dtype = autocast_dtype(x) or x.dtype
    if not (x.is_cpu and x.dim() == 5 and dtype.itemsize == 2):
        return conv(x)
    found = read_conv(conv, (nn.Conv3d,))
    assert not isinstance(found, str)
    weight, bias = found.weights()
    matrix = torch.block_diag(*weight.flatten(1).chunk(found.stock.groups))
    bias = bias if bias is None else bias.to(dtype)
    out = F.linear(x.movedim(1, -1), matrix, bias).movedim(-1, 1)
    return out if _conv_returns_channels_last(x, weight) else out.contiguous()


def _places(order: Order, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the buffer index of each channel in `order`, and the inverse permutation."""
    return (_find_places if torch.compiler.is_compiling() else _cached_places)(order, device)


def _find_places(order: Order, device: torch.device) -> tuple[Tensor, Tensor]:
    with torch.inference_mode(False):
        places = order.arrange(torch.arange(sum(order.widths), device=device)[None])[0]
        return places, places.argsort()


_cached_places = functools.lru_cache(maxsize=1024)(_find_places)


def _in_the_buffers_order(own: StepTensors, places: Tensor) -> StepTensors:
    vectors = (own.norm_weight, own.norm_bias, own.mean, own.var)
    weight, bias, mean, var = (v if v is None else v.index_select(0, places) for v in vectors)
    filters = None if own.conv_weight is None else own.conv_weight.index_select(1, places)
    return StepTensors(weight, bias, mean, var, filters, own.conv_bias, own.keep)


def _vector(vector: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if vector is not None and (vector.dtype != dtype or not vector.is_contiguous()):
        return vector.to(dtype, copy=True, memory_format=torch.contiguous_format)
    return vector


def _draw_mask(step: Step, x: Tensor, channels_last: bool) -> tuple[Tensor, float]:
    """Run the layer's dropout on ones in its conv output's layout. Return the mask and scale."""
    assert step.conv is not None and step.dropout is not None
    size = (x.shape[0], step.conv.weight.shape[0], *x.shape[2:])
    ones = empty_in_format(size, channels_last, x.dtype, x.device).fill_(1)
    return step.dropout(ones) != 0, 1 / (1 - step.drop_rate) if step.drop_rate < 1 else 0.0


def _update_running_stats(
    steps: list[Step], reads: list[tuple[int, int]], moments: Tensor, count: int
) -> None:
    """Update the running statistics, with one batched call for each distinct momentum."""
    mean, var = moments[0], unbiased(moments[1], count)
    groups: dict[float, tuple[list[Tensor], list[Tensor]]] = {}
    for step, (start, stop) in zip(steps, reads):
        norm = step.norm
        if not norm.tracks or norm.running_mean is None or norm.running_var is None:
            continue
        running, batch = [norm.running_mean, norm.running_var], [mean[start:stop], var[start:stop]]
        if step.order is not None:
            batch = [vector[_places(step.order, mean.device)[0]] for vector in batch]
        if norm.momentum is not None:
            group = groups.setdefault(float(norm.momentum), ([], []))
            group[0].extend(running)
            group[1].extend(batch)
        elif norm.counter is not None:
            move_towards(running, batch, 1 / (norm.counter + 1).to(mean.dtype))
    for momentum, (running, batch) in groups.items():
        move_towards(running, batch, momentum)
    if counters := [step.norm.counter for step in steps if step.norm.counter is not None]:
        _torch.add_to_all(counters, 1)
