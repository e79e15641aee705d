"""Importing this registers `efficient_densenet121`, 161, 169 and 201 with timm.

They are timm's own models with converted blocks, so they support everything that timm's do.
"""

from timm.layers import register_notrace_module
from timm.models import (
    build_model_with_cfg,
    densenet,
    generate_default_cfgs,
    get_pretrained_cfg,
    list_pretrained,
    register_model,
)
from torch import nn

from . import _arguments as arguments
from .conversion.convert import convert
from .conversion.library import timm_block
from .models.presets import IMAGENET

_NAMES = ("densenet121", "densenet161", "densenet169", "densenet201")

# timm looks for this name. The pretrained tags and weight files are those of timm's own DenseNets.
default_cfgs = generate_default_cfgs(
    {
        f"efficient_{tagged}": get_pretrained_cfg(tagged)
        for name in _NAMES
        for tagged in sorted(
            list_pretrained(f"{name}.*"),
            key=lambda t: not t.endswith(str(get_pretrained_cfg(name).tag)),
        )
    }
)


def _network(output_stride: int = 32, **kwargs: object) -> nn.Module:
    """Build timm's DenseNet. Beyond `output_stride`, remove the pools and dilate the blocks."""
    output_stride = arguments.one_of("output_stride", output_stride, (8, 16, 32))
    model, stride, dilation = densenet.DenseNet(**kwargs), 4, 1
    for module in model.features:
        if isinstance(module, densenet.DenseTransition):
            if stride >= output_stride:
                module.pool, dilation = nn.Identity(), 2 * dilation
            stride *= 2
        for layer in module.values() if isinstance(module, densenet.DenseBlock) else ():
            layer.conv2.dilation = layer.conv2.padding = (dilation, dilation)
    for stage in model.feature_info:
        stage["reduction"] = min(stage["reduction"], output_stride)
    return convert(model)  # before `feature_cls="fx"` traces it


def _register(name: str) -> None:
    def entry(
        pretrained: bool = False, recompute_bottleneck: bool = False, **kwargs: object
    ) -> nn.Module:
        shape = {key: IMAGENET[name][key] for key in ("growth_rate", "block_config")}
        options = {"feature_cfg": {"flatten_sequential": True}, **shape, **kwargs}
        model = build_model_with_cfg(_network, entry.__name__, pretrained, **options)
        if not any(isinstance(module, densenet.DenseBlock) for module in model.modules()):
            return model  # only the stem's features were asked for
        return convert(model, recompute_bottleneck=recompute_bottleneck)

    entry.__name__ = entry.__qualname__ = f"efficient_{name}"
    globals()[entry.__name__] = register_model(entry)


register_notrace_module(timm_block)  # tracing through it would lose the memory saving
for _name in _NAMES:
    _register(_name)
