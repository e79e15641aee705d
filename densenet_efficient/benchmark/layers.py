"""The layers of `densenet_efficient.nn` beside their peers, as steps for the benchmark to time."""

import functools
from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..nn import L2Normalize, LayerNorm, LayerNorm2d, LayerNormLSTM

Step = Callable[[], Tensor]
Layer = Callable[[Tensor], Tensor]

# These compute something else, so their loss is not comparable with the others'.
DIFFERENT = frozenset({"nn.LSTM"})


def layer_cases(device: torch.device, dtype: torch.dtype) -> dict[str, dict[str, Step]]:
    """For each case, each contender's step, ours first. A step returns its loss."""
    generator = torch.Generator().manual_seed(0)

    def random(*size: int) -> Tensor:
        return torch.randn(size, generator=generator).to(device, dtype)

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        lstm, stock_lstm = LayerNormLSTM(256, 256), nn.LSTM(256, 256)
    norm, norm_2d, stock = LayerNorm(1024), LayerNorm2d(128), nn.LayerNorm(1024)
    modules = nn.ModuleList([lstm, stock_lstm, norm, norm_2d, stock]).to(device, dtype)

    def case(
        step: Callable[[Layer, Tensor, Tensor], Tensor], x: Tensor, layers: dict[str, Layer]
    ) -> dict[str, Step]:
        # Correlated with the input, so that the loss is not a sum that cancels to nearly nothing.
        weights = (x + random(*x.shape)).requires_grad_()
        leaves = [x.requires_grad_(), weights, *modules.parameters()]
        return {
            name: functools.partial(_from_cleared, leaves, step, layer, x, weights)
            for name, layer in layers.items()
        }

    norms: dict[str, Layer] = {"LayerNorm": norm, "nn.LayerNorm": stock}
    by_hand = {"by hand": functools.partial(_norm_by_hand, stock)}
    rows = random(4096, 1024)
    maps = random(32, 32, 32, 128).permute(0, 3, 1, 2)
    return {
        "LayerNorm 4096x1024, double backward": case(_penalty, rows, norms | by_hand),
        "LayerNorm 4096x1024": case(_first_order, rows, norms),
        "LayerNorm2d 32x128x32x32, double backward": case(
            _penalty,
            maps,
            {
                "LayerNorm2d": norm_2d,
                "permuted F.layer_norm": functools.partial(_permuted, norm_2d),
            },
        ),
        "L2Normalize 4096x1024": case(
            _first_order, rows, {"L2Normalize": L2Normalize(), "F.normalize": F.normalize}
        ),
        "LayerNormLSTM 100 steps, batch 32, width 256": case(
            _squared_output,
            random(100, 32, 256),
            {
                "LayerNormLSTM": lambda x: lstm(x)[0],
                "Python loop": functools.partial(_lstm_loop, lstm),
                "nn.LSTM": lambda x: stock_lstm(x)[0],
            },
        ),
    }


def _from_cleared(leaves: Iterable[Tensor], step: Callable[..., Tensor], *args: object) -> Tensor:
    loss = step(*args)
    # Cleared afterwards, so that no contender's time includes freeing another's gradients.
    for leaf in leaves:
        leaf.grad = None
    return loss


def _first_order(layer: Layer, x: Tensor, weights: Tensor) -> Tensor:
    """The loss is the output's dot product with `weights`, which are thus the output's gradient."""
    out, weights = layer(x), weights.detach()
    out.backward(weights)
    return _dot(out.detach(), weights)


def _squared_output(layer: Layer, x: Tensor, _: Tensor) -> Tensor:
    return _half_square(layer(x))


def _penalty(layer: Layer, x: Tensor, weights: Tensor) -> Tensor:
    """The loss is half the squared length of the input's gradient, as in a gradient penalty."""
    (grad,) = torch.autograd.grad(layer(x), x, weights, create_graph=True)
    return _half_square(grad)


def _half_square(x: Tensor) -> Tensor:
    """Backward from half the squared length of `x`, with no temporaries to blur the comparison."""
    values = x.detach()
    x.backward(values)
    return _dot(values, values) / 2


def _dot(a: Tensor, b: Tensor) -> Tensor:
    if a.dim() == 4:
        a, b = a.permute(0, 2, 3, 1), b.permute(0, 2, 3, 1)
    return torch.dot(a.flatten(), b.flatten().to(a.dtype))


def _norm_by_hand(norm: nn.LayerNorm, x: Tensor) -> Tensor:
    centred = x - x.mean(-1, keepdim=True)
    scale = (centred.square().mean(-1, keepdim=True) + norm.eps).rsqrt()
    return centred * scale * norm.weight + norm.bias


def _permuted(norm: nn.LayerNorm, x: Tensor) -> Tensor:
    x = F.layer_norm(x.permute(0, 2, 3, 1), norm.normalized_shape, norm.weight, norm.bias, norm.eps)
    return x.permute(0, 3, 1, 2)


def _lstm_loop(lstm: LayerNormLSTM, x: Tensor) -> Tensor:
    """The same layer from stock operations. It too projects the input for all steps at once."""
    p = {name.removesuffix("_l0"): value for name, value in lstm.named_parameters()}

    def norm(x: Tensor, which: str) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], p[f"gain_{which}"], p[f"bias_{which}"], lstm.eps)

    h = c = x.new_zeros(x.shape[1], lstm.hidden_size)
    outputs = []
    for step in F.linear(x, p["weight_ih"]).unbind():
        i, f, g, o = (norm(step, "ih") + norm(F.linear(h, p["weight_hh"]), "hh")).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * norm(c, "cell").tanh()
        outputs.append(h)
    return torch.stack(outputs)
