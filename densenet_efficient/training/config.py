"""The one config of a training run. Each field is both a YAML key and a flag."""

from dataclasses import dataclass, field, fields
from typing import Any

from ..errors import InputError
from . import values as v

DATASETS = ("cifar10", "cifar100", "svhn", "svhn-extra", "fashion-mnist", "folder", "generated")
MAX_IMAGE_SIZE = 8192

# None of these is of the form 6n + 4, so a depth names one layout of blocks.
FOUR_BLOCK_DEPTHS = {
    121: (6, 12, 24, 16),
    161: (6, 12, 36, 24),
    169: (6, 12, 32, 32),
    201: (6, 12, 48, 32),
    264: (6, 12, 64, 48),
}


def _key(default: Any, parse: v.Parser, doc: str) -> Any:
    return field(default=default, metadata={"parse": parse, "doc": doc})


@dataclass(frozen=True)
class Config:
    """The defaults are the paper's recipe for DenseNet-BC-100. None is written `auto`."""

    dataset: str | None = _key(
        None, v.choice(*DATASETS), f"{', '.join(DATASETS)}; auto is what data holds, or cifar10"
    )
    data: str | None = _key(None, v.path, "folder or archive with the data; auto is ./data")
    image_size: int | None = _key(
        None, v.integer(1, MAX_IMAGE_SIZE), "side of the input; auto is the data's, up to 224"
    )
    valid_size: int | None = _key(
        None, v.integer(0), "training images held out; auto is a tenth, up to 5000"
    )
    augment: bool = _key(True, v.boolean, "flip and crop the training images at random")
    mean: tuple[float, ...] | None = _key(
        None, v.per_channel(v.number(0)), "channel means on a scale of 0 to 1; auto measures them"
    )
    std: tuple[float, ...] | None = _key(
        None, v.per_channel(v.number(0, above=True)), "channel deviations; auto measures them"
    )
    workers: int | None = _key(
        None, v.integer(0, 1024), "processes that stream image files; auto is up to 8"
    )

    depth: int = _key(
        100, v.integer(1, 10_000), "6n+4, or 121, 161, 169, 201, 264; 3n+4 without bottleneck"
    )
    growth_rate: int = _key(12, v.integer(1, 4096), "channels that each layer adds (k)")
    bottleneck: bool = _key(True, v.boolean, "DenseNet-BC: bottlenecks and compression by half")
    small_inputs: bool | None = _key(
        None, v.boolean, "the CIFAR stem rather than the ImageNet one; auto is up to 64 pixels"
    )
    drop_rate: float = _key(0.0, v.number(0, 1), "dropout probability")
    drop_after: str = _key(
        "layer", v.choice("layer", "conv"), "drop after each dense layer, or each conv but the stem"
    )
    efficient: bool = _key(True, v.boolean, "use linear memory; off is the plain network")
    recompute_bottleneck: bool = _key(False, v.boolean, "save more memory, for some time")
    weights: str | None = _key(None, v.path, "weights file or run folder to fine-tune from")

    n_epochs: int = _key(300, v.integer(1), "passes over the training images")
    batch_size: int = _key(64, v.integer(1), "images in one optimizer step, over all processes")
    accumulation_steps: int = _key(1, v.integer(1), "pieces in which a batch goes through")
    lr: float = _key(0.1, v.number(0, 1e30, above=True), "peak learning rate")
    schedule: str = _key(
        "step", v.choice("step", "cosine"), "step (a tenth at 50% and at 75%) or cosine (to 0)"
    )
    warmup_epochs: float = _key(0.0, v.number(0), "epochs over which the rate rises from 0")
    momentum: float = _key(0.9, v.number(0, 1), "Nesterov momentum")
    weight_decay: float = _key(1e-4, v.number(0, 1e30), "L2 penalty on every parameter")
    label_smoothing: float = _key(0.0, v.number(0, 1), "label smoothing of the training loss")
    seed: int = _key(0, v.integer(0, 2**63 - 1), "decides weights, split, order and augmentation")

    device: str | None = _key(None, v.device, "cpu, cuda, cuda:1, ...; auto is cuda if present")
    precision: str = _key(
        "float32",
        v.choice("float32", "bfloat16", "float16", fp32="float32", bf16="bfloat16", fp16="float16"),
        "float32, or autocast to bfloat16 or float16",
    )
    compile: bool = _key(False, v.boolean, "train through torch.compile")
    tensorboard: bool = _key(False, v.boolean, "also write TensorBoard events")
    save: str | None = _key(None, v.path, "the run's folder; auto is a new one under ./runs")

    def __post_init__(self) -> None:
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


KEYS = {key.name: key for key in fields(Config)}


def parse_value(name: str, text: str, where: str) -> Any:
    """The value of key `name` that `text` spells. `where` names its source in an error."""
    key = KEYS[name]
    if key.metadata["parse"] is not v.path:
        text = text.strip()
    if key.default is None and text.lower() in ("auto", "none", "null", "~"):
        return None
    try:
        return key.metadata["parse"](text)
    except ValueError as error:
        found = repr(text[:80]) if text else "empty"
        raise InputError(f"{where} is {found}; it must be {error}") from None


def block_config(depth: int, bottleneck: bool) -> tuple[int, ...]:
    """Layers in each block. Depth also counts the stem, the transitions and the classifier."""
    if bottleneck and depth in FOUR_BLOCK_DEPTHS:
        return FOUR_BLOCK_DEPTHS[depth]
    stride = 6 if bottleneck else 3
    layers, rest = divmod(depth - 4, stride)
    if layers >= 1 and rest == 0:
        return (layers,) * 3
    nearest = sorted({4 + stride * max(n, 1) for n in (layers, layers + 1)})
    raise InputError(
        f"depth {depth} is impossible: {'with' if bottleneck else 'without'} bottleneck layers, "
        f"three blocks have depth {stride}n+4. Nearest valid: {' and '.join(map(str, nearest))}"
    )
