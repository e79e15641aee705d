"""The config keys that choose the images and say how they are read."""

from dataclasses import dataclass

from ...errors import InputError
from .. import keys as v
from ..keys import key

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
BACKGROUNDS = ("white", "black", "none")
TABLE_KEYS = (
    *("image_column", "label_columns", "split_column", "group_column", "label_separator"),
    *("blank", "uncertain", "merge_rows", "image_root"),
)
PATH_KEYS = tuple(f"{x}{y}" for y in ("data", "image_root") for x in ("", "valid_", "test_"))


@dataclass(frozen=True)
class DataConfig(v.Checked):
    dataset: str | None = key(
        None, v.choice(*DATASETS), f"{', '.join(DATASETS)}; auto is what data holds, or cifar10"
    )
    data: str | None = key(None, v.path, "folder, archive or label table; auto is ./data")
    valid_data: str | None = key(
        None, v.path, "validation data: a label table, a folder or a list of files"
    )
    test_data: str | None = key(
        None, v.path, "test data: a label table, a folder or a list of files"
    )
    image_root: str | None = key(
        None, v.path, "folder that holds the table's images; auto is the table's folder"
    )
    valid_image_root: str | None = key(
        None, v.path, "folder that holds the images of valid_data; auto is image_root"
    )
    test_image_root: str | None = key(
        None, v.path, "folder that holds the images of test_data; auto is image_root"
    )
    exclude: tuple[str, ...] | None = key(
        None, v.names, "files and folders to leave out, such as *_mask.png or masks"
    )
    skip_missing: bool = key(False, v.boolean, "skip missing and unreadable images")
    download: bool = key(
        False, v.boolean, "download the data set if the data folder does not exist"
    )
    image_column: str | None = key(None, v.name, "the table column that names the image files")
    label_columns: tuple[str, ...] | None = key(
        None, v.names, "one column of classes or of a|b label lists, or one 0/1 column per finding"
    )
    label_separator: str | None = key(
        None,
        v.separator,
        "separator between the labels in a cell, such as ; or space; none reads each cell as "
        "one class",
    )
    label_pattern: str | None = key(
        None, v.pattern, "a regular expression that finds the class in an image's path"
    )
    blank: str | None = key(
        None, v.label, "how to read a blank or NA label: 0, 1, unknown or class"
    )
    uncertain: str | None = key(None, v.label, "how to read a label of -1: 0, 1, unknown or class")
    merge_rows: bool = key(
        False, v.boolean, "give an image with several rows the labels of all of them"
    )
    split_column: str | None = key(
        None, v.column, "the table column that holds train, val or test; none ignores it"
    )
    group_column: str | None = key(
        None,
        v.column,
        "the table column of patient IDs, used to keep each patient in one split; none disables "
        "all grouping",
    )
    group_pattern: str | None = key(
        None, v.pattern, "a regular expression that finds the patient ID in an image's path"
    )
    include_trained: bool = key(
        False, v.boolean, "also score images and patients that the weights were trained on"
    )
    image_size: int | None = key(
        None,
        v.integer(1, MAX_IMAGE_SIZE),
        "input side length in pixels; auto is the images' size, up to 224",
    )
    fit: str | None = key(
        None, v.choice(*FITS), "crop, pad or stretch an image file to a square; auto is pad"
    )
    in_channels: int | None = key(
        None, v.channels, "input channels, 1 (greyscale) or 3; auto is 3, or 1 for Fashion-MNIST"
    )
    window: tuple[float, ...] | str | None = key(
        None,
        v.window,
        "LOW,HIGH: the values that become black and white in images of more than 8 bits; image "
        "uses each image's own range, and auto uses the training split's range",
    )
    background: str = key(
        "white",
        v.choice(*BACKGROUNDS),
        "colour behind transparent pixels: white, black, or none to ignore alpha",
    )
    first_page: bool = key(
        False, v.boolean, "read the first page of multi-page files, which are otherwise refused"
    )
    valid_size: int | None = key(
        None,
        v.integer(0),
        "number of training images held out for validation; auto is a tenth, up to 5000",
    )
    folds: int | None = key(None, v.integer(2, 1000), "number of cross-validation folds")
    fold: int | None = key(None, v.integer(0, 999), "the fold to validate on, counted from 0")
    augment: bool = key(True, v.boolean, "apply random augmentation to the training images")
    augmentation: str | None = key(
        None,
        v.choice("standard", "gentle"),
        "standard takes random crops; gentle slightly rotates, shrinks and shifts without "
        "cropping; auto is standard for the built-in data sets, and otherwise gentle",
    )
    flip: bool | None = key(
        None,
        v.boolean,
        "random horizontal flips; auto is on with standard augmentation, except for SVHN",
    )
    flip_vertical: bool = key(False, v.boolean, "random vertical flips")
    mean: tuple[float, ...] | None = key(
        None, v.per_channel(v.number(0)), "channel means on a scale of 0 to 1; auto measures them"
    )
    std: tuple[float, ...] | None = key(
        None,
        v.per_channel(v.number(0, above=True)),
        "channel standard deviations; auto measures them",
    )
    workers: int | None = key(
        None, v.integer(0, 1024), "number of data loader processes; auto is up to 8"
    )
    seed: int = key(
        0,
        v.integer(0, 2**63 - 1),
        "random seed for initial weights, split, data order and augmentation",
    )

    @property
    def built_in(self) -> bool:
        """Whether the data set is a standard one, whose published recipe and split are followed."""
        return self.dataset not in (None, "folder", "table")

    @property
    def mirrors(self) -> bool:
        usually = self.augmentation == "standard" and "svhn" not in (self.dataset or "")
        return usually if self.flip is None else self.flip

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.folds, self.fold) != (None, None):
            if self.fold not in range(self.folds or 0):
                raise InputError("--folds K and --fold I go together, with I from 0 to K - 1")
            if self.valid_size or self.valid_data:
                raise InputError(
                    "folds chooses the validation images; drop valid_size and valid_data"
                )
        for name in ("mean", "std"):  # so that ImageNet's RGB statistics also work with 1 channel
            if self.in_channels == 1 and len(values := getattr(self, name) or ()) == 3:
                object.__setattr__(self, name, (round(sum(values) / 3, 6),))
