"""The config of a training run. Each field is both a YAML key and a flag."""

from dataclasses import dataclass, fields
from typing import Any

from ...errors import InputError
from ...models.presets import IMAGENET, Architecture, architecture, block_config, depth_of
from .. import keys as v
from ..data.config import DataConfig
from ..keys import key

BEST_BY = ("error", "loss", "auroc", "average_precision", "balanced_accuracy")
# Each pair is for training from scratch and for fine-tuning.
_LEARNING_RATES = {"sgd": (0.1, 0.01), "adamw": (1e-3, 5e-4)}
# For these keys, `none` is a value and does not mean auto.
_ACCEPT_NONE = ("group_column", "split_column", "label_separator")


@dataclass(frozen=True)
class Config(DataConfig):
    """The defaults are the paper's recipe for DenseNet-BC-100. None is written `auto`."""

    model: str | None = key(
        None, v.choice(*IMAGENET), f"{', '.join(IMAGENET)}: sets depth, growth_rate and the stem"
    )
    depth: int = key(
        100,
        v.integer(1, 200_000),
        "6n+4 layers, or 3n+4 without bottleneck; 121 is densenet121, etc.",
    )
    block_config: tuple[int, ...] | None = key(
        None, v.blocks, "layers in each block, such as 6,12,24,16; in place of depth"
    )
    growth_rate: int = key(12, v.integer(1, 4096), "channels that each layer adds (k)")
    bottleneck: bool = key(True, v.boolean, "DenseNet-BC: bottlenecks and compression by half")
    bn_size: int = key(4, v.integer(1, 4096), "a bottleneck's width, in multiples of growth_rate")
    compression: float | None = key(
        None,
        v.share,
        "fraction of channels that a transition keeps; auto is 0.5, or 1 without bottleneck",
    )
    num_init_features: int | None = key(
        None,
        v.integer(1, 2**16),
        "the stem's channels; auto is twice growth_rate, or 16 without bottleneck",
    )
    small_inputs: bool | None = key(
        None, v.boolean, "use the CIFAR stem, not the ImageNet one; auto does up to 64 pixels"
    )
    drop_rate: float = key(0.0, v.number(0, 1), "dropout probability")
    drop_after: str = key(
        "layer",
        v.choice("layer", "conv"),
        "apply dropout after each dense layer, or after each conv but the stem",
    )
    efficient: bool = key(True, v.boolean, "use memory linear in depth; false is the plain network")
    recompute_bottleneck: bool = key(False, v.boolean, "save more memory, but train more slowly")
    weights: str | None = key(
        None, v.path, "weights to fine-tune: hf-hub:NAME, DEFAULT, a file, a run or a Hub snapshot"
    )
    freeze_epochs: int = key(0, v.integer(0), "initial epochs that train only the classifier")

    n_epochs: int = key(300, v.integer(1), "passes over the training images")
    batch_size: int = key(64, v.integer(1), "images in one optimizer step, over all processes")
    accumulation_steps: int | None = key(
        1, v.integer(1), "micro-batches per batch; auto is the fewest that fit", True
    )
    memory_budget: float | None = key(
        None,
        v.gibibytes,
        "GiB that a step may use in each process; auto is most of the free memory",
    )
    optimizer: str = key("sgd", v.choice("sgd", "adamw"), "sgd or adamw")
    lr: float | None = key(
        None,
        v.number(0, 1e30, above=True),
        "peak learning rate; auto depends on the optimizer and on whether weights are given",
    )
    schedule: str = key(
        "step",
        v.choice("step", "cosine"),
        "step (divide the learning rate by 10 at 50% and 75% of the epochs) or cosine (decay to 0)",
    )
    warmup_epochs: float = key(0.0, v.number(0), "epochs of linear learning rate warm-up")
    momentum: float = key(0.9, v.number(0, 1), "Nesterov momentum, or AdamW's first beta")
    weight_decay: float = key(1e-4, v.number(0, 1e30), "weight decay of all parameters")
    label_smoothing: float = key(0.0, v.number(0, 1), "label smoothing of the training loss")
    class_weights: bool = key(
        False, v.boolean, "give rare classes and labels more weight in the loss"
    )
    mixup: float = key(0.0, v.number(0, 1e6), "alpha of mixup, such as 0.2; 0 is off")
    cutmix: float = key(0.0, v.number(0, 1e6), "alpha of cutmix, such as 1; 0 is off")
    ema: float = key(0.0, v.number(0, 1), "decay of a moving average of the weights; 0 is off")
    clip_grad_norm: float = key(0.0, v.number(0), "clip the total gradient norm to this; 0 is off")
    best_by: str | None = key(
        None,
        v.choice(*BEST_BY),
        f"validation metric that picks the best epoch: {', '.join(BEST_BY)}; "
        "auto is error, or auroc for multi-label data",
    )

    device: str | None = key(
        None, str.lower, "cpu, cuda, cuda:1, mps, xpu, ...; auto is the best available"
    )
    precision: str = key(
        "float32",
        v.choice("float32", "bfloat16", "float16", fp32="float32", bf16="bfloat16", fp16="float16"),
        "float32, or autocast to bfloat16 or float16",
    )
    deterministic: bool = key(False, v.boolean, "make cuDNN deterministic, and do not autotune")
    compile: bool = key(False, v.boolean, "use torch.compile, or on CUDA replay a CUDA graph")
    tensorboard: bool = key(False, v.boolean, "also write TensorBoard events")
    save: str | None = key(None, v.path, "the run's folder; auto is a new one under ./runs")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.model:  # the named model fills in the keys that were left at their defaults
            given = {k: x for k, x in vars(self).items() if x != KEYS[k].default}
            for name, value in {**overlay({}, given), "model": None}.items():
                object.__setattr__(self, name, value)
        object.__setattr__(self, "depth", depth_of(self.blocks, self.bottleneck))
        if self.lr is None:
            object.__setattr__(self, "lr", _LEARNING_RATES[self.optimizer][bool(self.weights)])
        if self.freeze_epochs and not self.weights:
            raise InputError("freeze_epochs needs weights: a new network has nothing to freeze")
        if self.warmup_epochs > self.n_epochs:
            raise InputError(
                f"warmup_epochs is {self.warmup_epochs:g}; it must be at most n_epochs "
                f"({self.n_epochs})"
            )
        if self.recompute_bottleneck and not self.efficient:
            raise InputError("recompute_bottleneck needs efficient; enable both, or neither")

    @property
    def blocks(self) -> tuple[int, ...]:
        return self.block_config or block_config(self.depth, self.bottleneck)

    @property
    def micro_batches(self) -> int:
        return self.accumulation_steps or 1

    @property
    def model_name(self) -> str:
        return f"DenseNet{'-BC' if self.bottleneck else ''}-{self.depth} (k={self.growth_rate})"

    def architecture(self, num_classes: int, in_channels: int) -> Architecture:
        usual = architecture(self.growth_rate, self.blocks, self.bottleneck)
        return {
            **usual,
            "compression": self.compression or usual["compression"],
            "num_init_features": self.num_init_features or usual["num_init_features"],
            "bn_size": self.bn_size,
            "drop_rate": self.drop_rate,
            "num_classes": num_classes,
            "small_inputs": self.small_inputs is not False,
            "in_channels": in_channels,
            "drop_after": self.drop_after,
        }


Settings = dict[str, Any]  # values of some of the keys
KEYS = {entry.name: entry for entry in fields(Config)}


def parse_value(name: str, text: str, where: str) -> Any:
    """Parse `text` as a value of the key `name`. An error names `where` as its source."""
    words = ("auto", "null", "~", *["none"] * (name not in _ACCEPT_NONE))
    if KEYS[name].metadata["auto"] and text.strip().lower() in words:
        return None
    return v.parse(KEYS[name], text, where)


def overlay(base: Settings, top: Settings) -> Settings:
    """Merge two settings, with `top` taking precedence.

    A network that `top` names, whether by model, depth or block_config, replaces the one in `base`.
    """
    top = dict(top)
    depth, blocks = top.get("depth"), top.get("block_config")
    if name := top.pop("model", None):
        named = network_settings(IMAGENET[name])
        if depth not in (None, named["depth"]) or blocks not in (None, named["block_config"]):
            raise InputError(f"model is {name}, which has its own depth and blocks; give just one")
        top = {**top, **{key: value for key, value in named.items() if top.get(key) is None}}
    elif depth and blocks and depth not in (depth_of(blocks, True), depth_of(blocks, False)):
        raise InputError(f"depth {depth} contradicts block_config {v.as_text(blocks)}; give one")
    elif depth:
        top.setdefault("block_config", None)
    return {**base, **top}


def with_named_network(settings: Settings) -> Settings:
    """In a new run, depth 121 means DenseNet-121, which fills in the keys that are not set."""
    named = IMAGENET.get(f"densenet{settings.get('depth')}")
    if not named or settings.get("block_config") or settings.get("bottleneck") is False:
        return settings
    return {"growth_rate": named["growth_rate"], "small_inputs": False, **settings}


def network_settings(network: Architecture) -> Settings:
    """The config keys that build this network."""
    blocks, bottleneck = tuple(network["block_config"]), network["bottleneck"]
    usual = {**architecture(network["growth_rate"], blocks, bottleneck), "bn_size": 4}
    keys = ("compression", "num_init_features", "bn_size")
    return {
        **{key: x for key, x in network.items() if key in keys and x != usual[key]},
        "depth": depth_of(blocks, bottleneck),
        # Given explicitly, since a depth means other blocks if `bottleneck` is changed.
        "block_config": blocks,
        "growth_rate": network["growth_rate"],
        "bottleneck": bottleneck,
        "small_inputs": network["small_inputs"],
    }
