"""The one config of a training run. Each field is both a YAML key and a flag."""

from dataclasses import dataclass, fields
from typing import Any

from .. import _keys as v
from .._keys import key
from ..data.config import DataConfig
from ..errors import InputError
from ..models.presets import Architecture, architecture, block_config


@dataclass(frozen=True)
class Config(DataConfig):
    """The defaults are the paper's recipe for DenseNet-BC-100. None is written `auto`."""

    depth: int = key(
        100, v.integer(1, 10_000), "6n+4, or 121, 161, 169, 201, 264; 3n+4 without bottleneck"
    )
    growth_rate: int = key(12, v.integer(1, 4096), "channels that each layer adds (k)")
    bottleneck: bool = key(True, v.boolean, "DenseNet-BC: bottlenecks and compression by half")
    small_inputs: bool | None = key(
        None, v.boolean, "the CIFAR stem rather than the ImageNet one; auto is up to 64 pixels"
    )
    drop_rate: float = key(0.0, v.number(0, 1), "dropout probability")
    drop_after: str = key(
        "layer", v.choice("layer", "conv"), "drop after each dense layer, or each conv but the stem"
    )
    efficient: bool = key(True, v.boolean, "use linear memory; off is the plain network")
    recompute_bottleneck: bool = key(False, v.boolean, "save more memory, for some time")
    weights: str | None = key(None, v.path, "weights file or run folder to fine-tune from")

    n_epochs: int = key(300, v.integer(1), "passes over the training images")
    batch_size: int = key(64, v.integer(1), "images in one optimizer step, over all processes")
    accumulation_steps: int = key(1, v.integer(1), "pieces in which a batch goes through")
    lr: float = key(0.1, v.number(0, 1e30, above=True), "peak learning rate")
    schedule: str = key(
        "step", v.choice("step", "cosine"), "step (a tenth at 50% and at 75%) or cosine (to 0)"
    )
    warmup_epochs: float = key(0.0, v.number(0), "epochs over which the rate rises from 0")
    momentum: float = key(0.9, v.number(0, 1), "Nesterov momentum")
    weight_decay: float = key(1e-4, v.number(0, 1e30), "L2 penalty on every parameter")
    label_smoothing: float = key(0.0, v.number(0, 1), "label smoothing of the training loss")

    device: str | None = key(None, str.lower, "cpu, cuda, cuda:1, ...; auto is cuda if present")
    precision: str = key(
        "float32",
        v.choice("float32", "bfloat16", "float16", fp32="float32", bf16="bfloat16", fp16="float16"),
        "float32, or autocast to bfloat16 or float16",
    )
    compile: bool = key(False, v.boolean, "train through torch.compile")
    tensorboard: bool = key(False, v.boolean, "also write TensorBoard events")
    save: str | None = key(None, v.path, "the run's folder; auto is a new one under ./runs")

    def __post_init__(self) -> None:
        super().__post_init__()
        block_config(self.depth, self.bottleneck)
        if self.warmup_epochs > self.n_epochs:
            raise InputError(
                f"warmup_epochs is {self.warmup_epochs:g}; it must be at most n_epochs "
                f"({self.n_epochs})"
            )
        if self.recompute_bottleneck and not self.efficient:
            raise InputError("recompute_bottleneck needs efficient; turn that on, or it off")

    @property
    def model_name(self) -> str:
        return f"DenseNet{'-BC' if self.bottleneck else ''}-{self.depth} (k={self.growth_rate})"

    def architecture(self, num_classes: int, in_channels: int) -> Architecture:
        blocks = block_config(self.depth, self.bottleneck)
        return {
            **architecture(self.growth_rate, blocks, self.bottleneck),
            "bn_size": 4,
            "drop_rate": self.drop_rate,
            "num_classes": num_classes,
            "small_inputs": self.small_inputs is not False,
            "in_channels": in_channels,
            "drop_after": self.drop_after,
        }


Settings = dict[str, Any]  # values of some of the keys
KEYS = {entry.name: entry for entry in fields(Config)}


def parse_value(name: str, text: str, where: str) -> Any:
    """The value of key `name` that `text` spells. `where` names its source in an error."""
    if KEYS[name].default is None and text.strip().lower() in ("auto", "none", "null", "~"):
        return None
    return v.parse(KEYS[name], text, where)
