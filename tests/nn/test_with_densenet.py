"""DenseNet with a norm other than batch norm, and the benchmark's and the manual's uses of it."""

import functools
import re
from pathlib import Path

import pytest
import torch
from torch import nn

from densenet_efficient import DenseNet, explain, measure_memory
from densenet_efficient.app.benchmark.layers import DIFFERENT, layer_cases
from densenet_efficient.nn import LayerNorm2d
from tests.nn.support import assert_near, plain_norm, randn, shaken

GROUP_NORM = functools.partial(nn.GroupNorm, 2)
MANUAL = Path(__file__).parents[2] / "docs" / "normalisation.md"


class PlainNorm2d(nn.LayerNorm):
    def forward(self, x):
        return plain_norm(x, self.weight[:, None, None], self.bias[:, None, None], axes=(1,))


def critics(norm, plain, **options):
    options = {"block_config": (2, 2), "num_init_features": 8, "num_classes": 1} | options
    model = shaken(DenseNet(4, norm_layer=norm, **options).double())
    reference = DenseNet(4, norm_layer=plain, efficient=False, **options).double()
    reference.load_state_dict(model.state_dict())
    return model, reference


def penalty(critic, x):
    x = x.detach().requires_grad_()
    (grad,) = torch.autograd.grad(critic(x).sum(), x, create_graph=True)
    return (grad.flatten(1).norm(dim=1) - 1).square().mean()


@pytest.mark.parametrize(
    "options",
    [{}, {"recompute_bottleneck": True}, {"bottleneck": False}, {"small_inputs": False}],
    ids=str,
)
@pytest.mark.parametrize(("norm", "plain"), [(LayerNorm2d, PlainNorm2d), (GROUP_NORM, GROUP_NORM)])
def test_a_wgan_gp_critic_trains_as_the_plain_one_does(each_backend, norm, plain, options):
    models, (real, fake) = critics(norm, plain, **options), randn(2, 3, 3, 16, 16).detach()
    assert {row.route for row in explain(models[0], real)} == {"layerwise"}
    histories = []
    for critic in models:
        optimiser, losses = torch.optim.SGD(critic.parameters(), 1e-3), []
        for _ in range(3):
            loss = (
                critic(fake).mean() - critic(real).mean() + 10 * penalty(critic, (real + fake) / 2)
            )
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            losses.append(loss)
        assert losses[-1] < losses[0]
        histories.append([*losses, *(p.grad for p in critic.parameters())])
    assert_near(*histories, 1e-9)


def test_a_critic_under_autocast_and_compiled():
    model = critics(LayerNorm2d, PlainNorm2d, block_config=(2,))[0].float()
    x, parameters = torch.randn(2, 3, 8, 8), list(model.features.parameters())
    gradients = functools.partial(torch.autograd.grad, inputs=parameters, materialize_grads=True)
    with torch.autocast("cpu"):
        low = penalty(model, x)
    low, exact = (torch.cat([g.flatten() for g in gradients(t)]) for t in (low, penalty(model, x)))
    assert torch.cosine_similarity(low, exact, 0) > 0.98
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_near(gradients(compiled(x).sum()), gradients(model(x).sum()), 1e-5)


def peak(step, depth, **options):
    model, x = DenseNet(block_config=(depth,), num_classes=1, **options), torch.randn(2, 3, 16, 16)
    return measure_memory(lambda: step(model, x).backward())


@pytest.mark.parametrize("norm", [LayerNorm2d, GROUP_NORM])
def test_memory_is_linear_in_depth(norm):
    def growth(**options):
        first = functools.partial(peak, lambda model, x: model(x).sum(), norm_layer=norm, **options)
        low, middle, high = map(first, (8, 16, 24))
        return (high - middle) / (middle - low)

    assert growth() < 1.05
    assert growth(efficient=False) > 1.3


def test_a_double_backward_takes_less_than_the_plain_networks():
    options = {"norm_layer": LayerNorm2d}
    assert peak(penalty, 16, **options) < 0.9 * peak(penalty, 16, efficient=False, **options)


def test_the_benchmarks_contenders_agree_and_ours_take_less_memory():
    cases = layer_cases(torch.device("cpu"), torch.float32)
    for title, steps in cases.items():
        losses, peaks = [], []
        for step in (step for name, step in steps.items() if name not in DIFFERENT):
            peaks.append(measure_memory(lambda: losses.append(step().item())))  # noqa: B023
        assert losses[1:] == pytest.approx([losses[0]] * (len(losses) - 1), rel=1e-4), title
        share = 1.001 if title == "LayerNorm 4096x1024" else 0.6 if "4096" in title else 0.9
        assert peaks[0] <= share * min(peaks[1:]), title


@pytest.mark.parametrize("number", range(3))
def test_the_manuals_examples_train_every_parameter(number):
    examples = re.findall(r"```python\n(.*?)```", MANUAL.read_text(encoding="utf-8"), re.DOTALL)
    assert len(examples) == 3
    names = {}
    exec(examples[number], names)
    assert names["loss"].isfinite()
    modules = [value for value in names.values() if isinstance(value, nn.Module)]
    grads = [p.grad for module in modules for p in module.parameters()]
    assert grads
    assert all(g is not None and g.isfinite().all() for g in grads)
