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
        None, v.path, "a table or folder to validate on, or a list of files"
    )
    test_data: str | None = key(None, v.path, "a table or folder to test on, or a list of files")
    image_root: str | None = key(None, v.path, "the folder of the table's images; auto is its own")
    valid_image_root: str | None = key(None, v.path, "likewise for valid_data; auto is image_root")
    test_image_root: str | None = key(None, v.path, "likewise for test_data; auto is image_root")
    exclude: tuple[str, ...] | None = key(
        None, v.names, "files and folders to leave out, such as *_mask.png or masks"
    )
    skip_missing: bool = key(False, v.boolean, "go on without missing and unreadable images")
    download: bool = key(False, v.boolean, "fetch CIFAR-10 into a data folder that does not exist")
    image_column: str | None = key(None, v.name, "the table's column of image files")
    label_columns: tuple[str, ...] | None = key(
        None, v.names, "its column of classes or of a|b lists, or its columns of findings"
    )
    label_separator: str | None = key(
        None, v.separator, "what separates a cell's labels, such as ; or space; none is one class"
    )
    label_pattern: str | None = key(
        None, v.pattern, "a regular expression that finds the class in an image's path"
    )
    blank: str | None = key(None, v.label, "what a blank or NA label is: 0, 1, unknown or class")
    uncertain: str | None = key(None, v.label, "what a label of -1 is: 0, 1, unknown or class")
    merge_rows: bool = key(False, v.boolean, "an image has every label that any of its rows has")
    split_column: str | None = key(None, v.column, "its column of train, val and test, or none")
    group_column: str | None = key(
        None, v.column, "its column of patients, each kept in one split; none is no grouping at all"
    )
    group_pattern: str | None = key(
        None, v.pattern, "a regular expression that finds the patient in an image's path"
    )
    include_trained: bool = key(
        False, v.boolean, "also score images and patients that the weights were trained on"
    )
    image_size: int | None = key(
        None, v.integer(1, MAX_IMAGE_SIZE), "side of the input; auto is the data's, up to 224"
    )
    fit: str | None = key(
        None, v.choice(*FITS), "crop, pad or stretch an image file to a square; auto is pad"
    )
    in_channels: int | None = key(
        None, v.channels, "1 for a grey network or 3; auto is 3, or 1 for Fashion-MNIST"
    )
    window: tuple[float, ...] | str | None = key(
        None,
        v.window,
        "LOW,HIGH: black and white in images deeper than 8 bits; image takes each image's own "
        "range, and auto the training split's",
    )
    background: str = key(
        "white", v.choice(*BACKGROUNDS), "behind transparent pixels: white, black, or none"
    )
    first_page: bool = key(False, v.boolean, "read the first page of a file that has several")
    valid_size: int | None = key(
        None, v.integer(0), "training images held out; auto is a tenth, up to 5000"
    )
    folds: int | None = key(None, v.integer(2, 1000), "cut the training images into this many")
    fold: int | None = key(None, v.integer(0, 999), "the one of them to validate on, from 0")
    augment: bool = key(True, v.boolean, "change the training images at random")
    augmentation: str | None = key(
        None,
        v.choice("standard", "gentle"),
        "standard crops; gentle turns, shrinks and shifts a little, and keeps the edges; auto is "
        "standard for the built-in data sets, and otherwise gentle",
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

    @property
    def built_in(self) -> bool:
        """Whether the data set has a published recipe and split, which are kept."""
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
        for name in ("mean", "std"):  # so that a config with ImageNet's serves a grey network
            if self.in_channels == 1 and len(values := getattr(self, name) or ()) == 3:
                object.__setattr__(self, name, (round(sum(values) / 3, 6),))
