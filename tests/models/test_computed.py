"""Computed weights, against torchvision with the same changes."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from densenet_efficient import convert, explain
from tests.models.test_updates import UPDATES, before_and_after
from tests.support import images, library, plainly, relative_error, routes, same, small, step, twins

pytestmark = pytest.mark.filterwarnings("ignore:.*(weight_norm|lora_bias)")
CONVS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def each_conv(*changes):
    def changed(model):
        for conv in [module for module in model.modules() if isinstance(module, CONVS)]:
            for change in changes:
                change(conv)
        return model

    return changed


def pruned(conv, name="weight"):
    prune.random_unstructured(conv, name, 0.3)


def biased(conv):
    conv.bias = nn.Parameter(conv.weight.new_empty(conv.out_channels).normal_())


def lora(then=lambda model: None, **options):
    def adapted(model):
        peft = library("peft")
        config = peft.LoraConfig(
            r=2, lora_alpha=3, target_modules=r".*conv\d?", init_lora_weights=False, **options
        )
        model = peft.get_peft_model(model, config)
        then(model)
        return model

    return adapted


def add_a_second_adapter(model):
    config = library("peft").LoraConfig(r=1, target_modules=["conv2"], init_lora_weights=False)
    model.add_adapter("second", config)
    model.base_model.set_adapter(["default", "second"])


FUSED = {
    "weight norm": each_conv(parametrizations.weight_norm),
    "spectral norm": each_conv(parametrizations.spectral_norm),
    "both norms": each_conv(parametrizations.weight_norm, parametrizations.spectral_norm),
    "weight norm as a hook": each_conv(nn.utils.weight_norm),
    "spectral norm as a hook": each_conv(nn.utils.spectral_norm),
    "pruned twice": each_conv(pruned, pruned),
    "a pruned bias": each_conv(biased, lambda conv: pruned(conv, "bias")),
    "lora": lora(),
    "lora with biases": lambda model: lora(lora_bias=True)(each_conv(biased)(model)),
    "lora on pruned weights": lora(
        lambda model: [pruned(m.base_layer) for m in model.modules() if hasattr(m, "base_layer")]
    ),
    "two adapters": lora(add_a_second_adapter),
    "merged": lora(lambda model: model.merge_adapter()),
    "disabled": lora(lambda model: model.base_model.disable_adapter_layers()),
    "lora's dropout in eval mode": lora(lambda model: model.eval(), lora_dropout=0.5),
}


def changed_twins(change, device="cpu", **options):
    models = []
    for model in twins(device, **options):
        torch.manual_seed(1)
        models.append(change(model))
    return models


def two_steps(model, x, forward=contextlib.nullcontext):
    """The second sees new parameters, and the state that the first has left."""
    first = step(model, x, forward)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn(parameter.shape).to(parameter)
    return first, step(model, x, forward)


@pytest.mark.parametrize("case", FUSED)
def test_they_stay_fused(fused, case):
    (ours, theirs), x = changed_twins(FUSED[case], fused.device), images(fused.device)
    same(two_steps(ours, x, fused), two_steps(theirs, x))
    told = explain(ours, x)
    assert [block.route for block in told] == ["fused"] * 2 and "transition" in told[0].reason


@pytest.mark.parametrize("case", ["spectral norm", "pruned twice", "lora"])
@pytest.mark.parametrize("channels_last", [False, True])
def test_with_dropout_and_recomputed_bottlenecks(case, channels_last):
    options = {"drop_rate": 0.3, "drop_after": "conv", "recompute_bottleneck": True}
    models, x = [], images(size=(3, 6, 5, 7))
    for _ in range(2):
        torch.manual_seed(1)
        block = small(**options).features.denseblock1
        model = FUSED[case](nn.Sequential(block))
        models.append(model.to(memory_format=torch.channels_last) if channels_last else model)
    same(two_steps(models[0], x), two_steps(models[1], x, plainly))
    assert routes(models[0], x) == ["fused"]


@pytest.mark.parametrize("case", ["spectral norm", "pruned twice", "lora"])
def test_no_convolution_of_the_stem_or_a_block_is_torchs(case):
    ours, x = changed_twins(FUSED[case])[0], images()
    nodes, pending = set(), [ours(x).grad_fn]
    while pending:
        nodes.add(node := pending.pop())
        pending += [n for n, _ in node.next_functions if n is not None and n not in nodes]
    transition = 3 if case == "lora" else 1
    assert sum("Convolution" in node.name() for node in nodes) == transition


def test_a_convolution_that_is_used_twice_iterates_twice():
    def shared(model):
        block = model.features.denseblock2
        block.denselayer3.conv2 = nn.utils.spectral_norm(block.denselayer1.conv2)
        return model

    (ours, theirs), x = changed_twins(shared), images()
    same(two_steps(ours, x), two_steps(theirs, x))


def test_nothing_is_computed_for_a_block_that_cannot_be_fused():
    def late_refusal(model):
        model.features.denseblock2.denselayer3.relu2 = nn.Mish()
        return FUSED["spectral norm"](model)

    (ours, theirs), x = changed_twins(late_refusal), images()
    same(two_steps(ours, x), two_steps(theirs, x))
    assert routes(ours, x) == ["fused", "layerwise"]


@pytest.mark.parametrize(
    "case", ["spectral norm", "spectral norm as a hook", "pruned twice", "lora"]
)
def test_on_a_tensor_subclass(case):
    class Tagged(torch.Tensor):
        pass

    (ours, theirs), x = changed_twins(FUSED[case]), images().as_subclass(Tagged)
    same(two_steps(ours, x), two_steps(theirs, x))


class Scaled(prune.Identity):
    def __call__(self, module, inputs):
        module.weight = module.weight_orig * inputs[0].detach().mean()


OTHERS = {
    "activation.Tanh": each_conv(
        lambda conv: parametrize.register_parametrization(conv, "weight", nn.Tanh())
    ),
    "conv.Conv2d has a hook": each_conv(
        pruned, lambda conv: conv.register_forward_hook(lambda _, __, out: 2 * out)
    ),
    "Conv2d has a hook": each_conv(pruned, lambda conv: conv.register_forward_pre_hook(Scaled())),
    "lora.layer.Conv2d has dropout": lora(lora_dropout=0.5),
    "lora.layer.Conv2d uses a variant": lora(use_dora=True),
    "lora.layer.Conv2d has a hook on its adapter": lora(
        lambda model: [
            m.lora_B.default.register_forward_hook(lambda _, __, out: out.tanh())
            for m in model.modules()
            if hasattr(m, "lora_B")
        ]
    ),
    "lora.layer.Conv2d has an adapter that cannot": lora(
        lambda model: [
            setattr(m.lora_A.default, "padding_mode", "circular")
            for m in model.modules()
            if hasattr(m, "lora_A")
        ]
    ),
    "loha.layer.Conv2d is not a standard": lambda model: library("peft").get_peft_model(
        model, library("peft").LoHaConfig(r=2, target_modules=["conv2"], init_weights=False)
    ),
}


@pytest.mark.parametrize("reason", OTHERS)
def test_anything_else_is_exact_and_named(reason):
    (ours, theirs), x = changed_twins(OTHERS[reason]), images()
    same(step(ours, x), step(theirs, x))
    assert all(block.route != "fused" and reason in block.reason for block in explain(ours, x))


def test_adapters_on_a_converted_network():
    theirs, x = changed_twins(lora())[1], images()
    ours = convert(copy.deepcopy(theirs))
    same(step(ours, x), step(theirs, x))
    assert routes(ours, x) == ["fused"] * 2


@pytest.mark.parametrize("dims", [1, 2, 3])
@pytest.mark.parametrize("autocast", [False, True])
def test_float32_adapters_in_a_bfloat16_network(dims, autocast):
    model = lora()(small(spatial_dims=dims, small_inputs=False)).eval()
    x = images(size=(4, 3, *[16] * dims))
    exact = model(x).detach()
    with torch.autocast("cpu"), plainly():
        plain = model.float()(x.bfloat16())
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point():
            tensor.data = tensor.data if autocast or "lora_" in name else tensor.bfloat16()
    with torch.autocast("cpu", enabled=autocast):
        ours = model(x.bfloat16())
        assert routes(model, x.bfloat16()) == ["fused"] * 2
    assert ours.dtype == plain.dtype
    assert relative_error(ours, exact) <= 2 * relative_error(plain, exact) + 0.01


@pytest.mark.parametrize("update", UPDATES)
def test_adapters_may_step_between_two_backward_passes_under_autocast(update):
    model = lora()(small(small_inputs=False).float()).requires_grad_()
    with torch.autocast("cpu"):
        out = model(images().float()).float()
    same(*before_and_after(model, out, update, lambda name: "lora_" in name), 0)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["weight norm", "spectral norm", "pruned twice", "lora"])
@pytest.mark.filterwarnings("error::densenet_efficient.MemoryFallbackWarning")
def test_compiled_in_one_graph(case):
    torch.compiler.reset()
    (ours, theirs), x = changed_twins(FUSED[case], block_config=(2, 1)), images()
    ours.compile(fullgraph=True, backend="aot_eager")
    same(two_steps(ours, x), two_steps(theirs, x))


@pytest.mark.parametrize("options", [{"lora_dropout": 0.5}, {"use_dora": True}])
def test_adapters_that_run_again_survive_autocast_and_a_step(options):
    model, x = lora(**options)(small().float()), images().float().requires_grad_()
    optimizer = torch.optim.Adam(
        [p for p in model.parameters() if p.requires_grad and p.dim() == 4 and p.numel() > len(p)],
        0.1,
    )
    with torch.autocast("cpu"):
        loss = model(x).float().square().sum()
    loss.backward(retain_graph=True)
    optimizer.step()
    same(torch.autograd.grad(loss, x)[0], x.grad, 0)
