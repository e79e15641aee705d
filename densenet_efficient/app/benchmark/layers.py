"""Benchmark steps that compare the layers of `densenet_efficient.nn` with their peers."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...models.densenet import DenseNet
from ...nn import L2Normalize, LayerNorm, LayerNorm2d, LayerNormLSTM

Timed = Callable[[], Tensor]
Layer = Callable[[Tensor], Tensor]
# Runs a layer on an input, runs backward from a loss, and returns that loss.
Backward = Callable[[Layer, Tensor], Tensor]

# These compute something else, so their loss is not comparable with the others'.
DIFFERENT = frozenset({"nn.LSTM"})


@functools.cache  # so that the contenders in one process share their tensors
def layer_cases(device: torch.device, dtype: torch.dtype) -> dict[str, dict[str, Timed]]:
    """For each case, each contender's step, ours first. A step returns its loss."""
    generator = torch.Generator().manual_seed(0)

    def random(*size: int) -> Tensor:
        return torch.randn(size, generator=generator).to(device, dtype)

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        lstm, torch_lstm = LayerNormLSTM(256, 256), nn.LSTM(256, 256)
        critic, plain_critic = _critic(LayerNorm2d, True), _critic(_PermutedNorm, False)
    plain_critic.load_state_dict(critic.state_dict())
    norm, torch_norm = LayerNorm(1024), nn.LayerNorm(1024)
    modules = nn.ModuleList([lstm, torch_lstm, critic, plain_critic, norm, torch_norm])
    parameters = list(modules.to(device, dtype).parameters())
    rows = random(4096, 1024)
    # Correlated with the input, so that a loss is not a sum that cancels to nearly nothing.
    weights = (rows + random(4096, 1024)).requires_grad_()

    def weighted(layer: Layer, x: Tensor) -> Tensor:
        """The loss is the output's dot product with `weights`, which are thus its gradient."""
        out = layer(x)
        out.backward(weights.detach())
        return _dot(out.detach(), weights.detach())

    def penalty(layer: Layer, x: Tensor) -> Tensor:
        """A penalty on the input's gradient.

        The output's gradient requires grad, as in a network.
        """
        return _half_square(torch.autograd.grad(layer(x), x, weights, create_graph=True)[0])

    def case(backward: Backward, x: Tensor, layers: dict[str, Layer]) -> dict[str, Timed]:
        leaves = [x.requires_grad_(), weights, *parameters]

        def step(layer: Layer) -> Tensor:
            loss = backward(layer, x)
            # Cleared afterwards, so that no contender's time includes freeing another's gradients.
            for leaf in leaves:
                leaf.grad = None
            return loss

        return {name: functools.partial(step, layer) for name, layer in layers.items()}

    norms: dict[str, Layer] = {"LayerNorm": norm, "nn.LayerNorm": torch_norm}
    return {
        "LayerNorm 4096x1024, double backward": case(
            penalty, rows, norms | {"by hand": functools.partial(_norm_by_hand, torch_norm)}
        ),
        "LayerNorm 4096x1024": case(weighted, rows, norms),
        "DenseNet critic 16x3x32x32, gradient penalty": case(
            _critic_penalty,
            random(16, 32, 32, 3).permute(0, 3, 1, 2),
            {"LayerNorm2d": critic, "plain with nn.LayerNorm": plain_critic},
        ),
        "L2Normalize 4096x1024": case(
            weighted, rows, {"L2Normalize": L2Normalize(), "F.normalize": F.normalize}
        ),
        "LayerNormLSTM 100 steps, batch 32, width 256": case(
            lambda layer, x: _half_square(layer(x)),
            random(100, 32, 256),
            {
                "LayerNormLSTM": lambda x: lstm(x)[0],
                "Python loop": functools.partial(_lstm_loop, lstm),
                "nn.LSTM": lambda x: torch_lstm(x)[0],
            },
        ),
    }


def _critic_penalty(critic: Layer, x: Tensor) -> Tensor:
    (grad,) = torch.autograd.grad(critic(x).sum(), x, create_graph=True)
    loss = (grad.flatten(1).norm(dim=1) - 1).square().mean()
    loss.backward()
    return loss.detach()


def _half_square(x: Tensor) -> Tensor:
    """Run backward from half the squared norm of `x`, without temporaries that would add memory."""
    values = x.detach()
    x.backward(values)
    return _dot(values, values) / 2


def _dot(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype == torch.float16:  # the sum would overflow
        a = a.float()
    return torch.dot(a.flatten(), b.flatten().to(a.dtype))


def _norm_by_hand(norm: nn.LayerNorm, x: Tensor) -> Tensor:
    centred = x - x.mean(-1, keepdim=True)
    scale = (centred.square().mean(-1, keepdim=True) + norm.eps).rsqrt()
    return centred * scale * norm.weight + norm.bias


class _PermutedNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def _critic(norm: Callable[[int], nn.Module], efficient: bool) -> nn.Module:
    model = DenseNet(block_config=(6, 6, 6), num_classes=1, norm_layer=norm, efficient=efficient)
    return model.to(memory_format=torch.channels_last)


def _lstm_loop(lstm: LayerNormLSTM, x: Tensor) -> Tensor:
    """The same layer from torch's operators. It too projects the input for all steps at once."""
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
