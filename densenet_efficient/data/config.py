"""The config keys that choose the images and say how they are read."""

from dataclasses import dataclass

from .. import _keys as v
from .._keys import key

DATASETS = ("cifar10", "cifar100", "svhn", "svhn-extra", "fashion-mnist", "folder", "generated")
MAX_IMAGE_SIZE = 8192


@dataclass(frozen=True)
class DataConfig(v.Checked):
    dataset: str | None = key(
        None, v.choice(*DATASETS), f"{', '.join(DATASETS)}; auto is what data holds, or cifar10"
    )
    data: str | None = key(None, v.path, "folder or archive with the data; auto is ./data")
    image_size: int | None = key(
        None, v.integer(1, MAX_IMAGE_SIZE), "side of the input; auto is the data's, up to 224"
    )
    valid_size: int | None = key(
        None, v.integer(0), "training images held out; auto is a tenth, up to 5000"
    )
    augment: bool = key(True, v.boolean, "flip and crop the training images at random")
    mean: tuple[float, ...] | None = key(
        None, v.per_channel(v.number(0)), "channel means on a scale of 0 to 1; auto measures them"
    )
    std: tuple[float, ...] | None = key(
        None, v.per_channel(v.number(0, above=True)), "channel deviations; auto measures them"
    )
    workers: int | None = key(
        None, v.integer(0, 1024), "processes that stream image files; auto is up to 8"
    )
    seed: int = key(0, v.integer(0, 2**63 - 1), "decides weights, split, order and augmentation")
