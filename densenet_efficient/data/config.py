"""The config keys that choose the images and say how they are read."""

from dataclasses import dataclass

from .. import _keys as v
from .._keys import key
from ..errors import InputError

DATASETS = {
    "cifar10": "CIFAR-10",
    "cifar100": "CIFAR-100",
    "svhn": "SVHN",
    "svhn-extra": "SVHN with its extra images",
    "fashion-mnist": "Fashion-MNIST",
    "folder": "class folders",
    "table": "a table of labels",
    "generated": "generated images (not a real data set)",
}
FITS = ("crop", "pad", "stretch")
MAX_IMAGE_SIZE = 8192
TABLE_KEYS = ("image_column", "label_columns", "split_column", "group_column", "blank", "uncertain")


@dataclass(frozen=True)
class DataConfig(v.Checked):
    dataset: str | None = key(
        None, v.choice(*DATASETS), f"{', '.join(DATASETS)}; auto is what data holds, or cifar10"
    )
    data: str | None = key(None, v.path, "folder, archive or label table; auto is ./data")
    test_data: str | None = key(None, v.path, "a second table or folder, or a list of test files")
    skip_missing: bool = key(False, v.boolean, "go on without missing and unreadable images")
    download: bool = key(False, v.boolean, "fetch CIFAR-10 into a data folder that does not exist")
    image_column: str | None = key(None, v.name, "the table's column of image files")
    label_columns: tuple[str, ...] | None = key(
        None, v.names, "its column of classes or of a|b lists, or its columns of findings"
    )
    split_column: str | None = key(None, v.name, "its column of train, val and test")
    group_column: str | None = key(None, v.name, "its column of patients, each kept in one split")
    group_pattern: str | None = key(
        None, v.pattern, "a regular expression that finds the patient in an image's path"
    )
    blank: str | None = key(None, v.label, "a finding's blank cell is 0, 1 or unknown (auto)")
    uncertain: str | None = key(None, v.label, "a finding's -1 is 0, 1 or unknown (auto)")
    image_size: int | None = key(
        None, v.integer(1, MAX_IMAGE_SIZE), "side of the input; auto is the data's, up to 224"
    )
    fit: str = key("crop", v.choice(*FITS), "crop, pad or stretch an image file to a square")
    in_channels: int | None = key(
        None, v.channels, "1 for a grey network or 3; auto is 3, or 1 for Fashion-MNIST"
    )
    window: tuple[float, ...] | str | None = key(
        None,
        v.window,
        "LOW,HIGH: black and white in images deeper than 8 bits; image takes each image's own "
        "range, and auto the training split's",
    )
    legacy_reading: bool = key(False, v.boolean, "take folders as named, and images at 8 bits")
    reading_version: int = key(
        3, v.integer(2, 3), "2 reads tables and DICOM as runs of checkpoint format 2 did"
    )
    valid_size: int | None = key(
        None, v.integer(0), "training images held out; auto is a tenth, up to 5000"
    )
    folds: int | None = key(None, v.integer(2, 1000), "cut the training images into this many")
    fold: int | None = key(None, v.integer(0, 999), "the one of them to validate on, from 0")
    augment: bool = key(True, v.boolean, "change the training images at random")
    augmentation: str = key(
        "standard",
        v.choice("standard", "gentle"),
        "standard crops; gentle turns, shrinks and shifts a little, and keeps the edges",
    )
    flip: bool | None = key(
        None, v.boolean, "mirror at random; auto is on for standard augmentation, but for SVHN"
    )
    flip_vertical: bool = key(False, v.boolean, "also turn upside down at random")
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

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.folds, self.fold) != (None, None):
            if self.fold not in range(self.folds or 0):
                raise InputError("--folds K and --fold I go together, with I from 0 to K - 1")
            if self.valid_size:
                raise InputError("folds chooses the validation images; set valid_size to auto")
        for name in ("mean", "std"):  # so that a config with ImageNet's serves a grey network
            if self.in_channels == 1 and len(values := getattr(self, name) or ()) == 3:
                object.__setattr__(self, name, (round(sum(values) / 3, 6),))
