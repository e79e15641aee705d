"""Detects which data set a path holds, and reads it."""

import os
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from ..._text import some
from ...errors import InputError
from .arrays import is_fashion, read_fashion_mnist, read_svhn
from .cifar import CIFAR10, CIFAR10_CLASSES, CIFAR100
from .config import PATH_KEYS, TABLE_KEYS, DataConfig
from .download import download
from .examples import UNKNOWN, Examples, Source, class_key, join
from .folders import NoImagesError, read_folders
from .generated import generate
from .labels import is_no_finding
from .listing import ONLY_2D, VOLUME_EXTENSIONS, visible_entries
from .manifest import is_manifest
from .sheet import TABLE_EXTENSIONS, Sheet, plain_integer, plain_number
from .table import read_table

C = TypeVar("C", bound=DataConfig)

DEFAULT_FOLDER = "data"


class _Public(NamedTuple):
    read: Callable[[Path], Source]
    folders: Sequence[str]  # subfolders of --data that may hold it
    files: Sequence[str]  # any one of these files identifies the data set
    archive: Callable[[Path], Path | None] = lambda _: None

    def find(self, path: Path) -> Path | None:
        folders = (path / name for name in ("", *self.folders))
        found = (x for x in folders if any((x / name).is_file() for name in self.files))
        return next(found, None) or self.archive(path)


_PUBLIC = {
    "cifar10": _Public(CIFAR10.read, CIFAR10.folders, CIFAR10.batch_files, CIFAR10.archive),
    "cifar100": _Public(CIFAR100.read, CIFAR100.folders, CIFAR100.batch_files, CIFAR100.archive),
    "svhn": _Public(read_svhn, ["svhn", "SVHN"], ["train_32x32.mat"]),
    "svhn-extra": _Public(
        partial(read_svhn, train=("train", "extra")), ["svhn", "SVHN"], ["extra_32x32.mat"]
    ),
    "fashion-mnist": _Public(
        read_fashion_mnist,
        ["fashion-mnist", "FashionMNIST/raw", "raw"],
        ["train-images-idx3-ubyte", "train-images-idx3-ubyte.gz"],
    ),
}


def open_source(config: C, known: Collection[str] = ()) -> tuple[C, Source]:
    """Returns the config with its data set's name and absolute paths, and the listed data set.

    `known` holds names that are known to be classes: those of a model, or of the training data.
    """
    if listed := is_manifest(Path(config.data or "")):  # the config may be that of its run
        config = replace(config, dataset="table", label_pattern=None)
    dataset = _dataset(config, Path(config.data or DEFAULT_FOLDER))
    data = config.data or (None if dataset == "generated" else DEFAULT_FOLDER)
    asked, config = config, located(replace(config, dataset=dataset, data=data))
    path = Path(config.data or "")
    if dataset == "table":
        source = read_table(path, config, known)
    elif dataset == "folder":
        source = read_folders(path, config, known)
    else:
        source = generate() if dataset == "generated" else _read_public(dataset, path, asked)
    for key, split in (("valid_size", "valid"), ("valid_data", "valid"), ("test_data", "test")):
        if listed and getattr(config, key) and split in source.splits:
            source.notes.append(f"{key} is not used, since the manifest has that split")
            unset: dict[str, Any] = {key: None}
            config = replace(config, **unset)
    if config.group_pattern and not (source.paths() or source.problems or known):
        raise InputError("group_pattern needs image files, and this data set has none")
    if config.test_data and source.test_is_valid and not config.valid_data:
        source.splits["valid"] = source.splits.pop("test")
    for split in ("test", "valid"):
        if other := getattr(config, f"{split}_data"):
            _add_split(source, split, other, config)
    return config, source


def located(config: C) -> C:
    """Makes the paths absolute. A symlinked table is not resolved: its images are by the link."""
    paths = {key: Path(x) for key in PATH_KEYS if (x := getattr(config, key))}
    real = {
        k: x.parent.resolve() / x.name if x.is_file() else x.resolve() for k, x in paths.items()
    }
    keys: dict[str, Any] = {key: str(path) for key, path in real.items()}
    return replace(config, **keys)


def is_table(path: str | Path) -> bool:
    return os.path.isfile(path) and str(path).lower().endswith(TABLE_EXTENSIONS)


def for_other_data(config: DataConfig, data: str, root: str | None) -> DataConfig:
    """Adapts `config` to read `data` in the same way. Columns that `data` lacks are inferred."""
    keys: dict[str, Any] = dict.fromkeys(PATH_KEYS) | {"merge_rows": False}
    keys = dict.fromkeys(TABLE_KEYS) | keys
    if is_table(data):
        present = Sheet(Path(data), root).present
        keys |= {key: getattr(config, key) for key in TABLE_KEYS} | {"image_root": root}
        keys["label_pattern"] = None
        for key in ("image_column", "split_column", "group_column"):
            keys[key] = "none" if keys[key] == "none" else present(keys[key])
        # A table with only some of the findings leaves the others unknown.
        keys["label_columns"] = [*filter(present, config.label_columns or ())] or None
    if config.group_column == "none":
        keys["group_column"] = "none"
    elif config.group_column and not keys["group_column"]:
        keys["group_pattern"] = None  # the pattern applied to the missing column
    keys["data"] = data
    return replace(config, **keys, dataset=None, download=False)


def relabel(examples: Examples, source: Source, classes: list[str], multi_label: bool) -> Examples:
    """Converts labels that index `source.classes` into labels that index `classes`."""
    names, labels = source.classes, examples.labels
    places = torch.full((len(names),), -1)
    for key in (lambda name: plain_integer(plain_number(name)), class_key, str):  # the last wins
        index = {key(name): label for label, name in enumerate(classes)}
        places = torch.tensor([index.get(key(x), old) for x, old in zip(names, places.tolist())])
    if labels.dim() == 2 and not multi_label:
        raise InputError("the data is multi-label, but the model predicts one class per image")
    used = range(len(names)) if labels.dim() == 2 else labels.unique().tolist()
    unknown = [names[label] for label in used if places[label] < 0]
    if unknown := [name for name in unknown if not (multi_label and is_no_finding(name))]:
        raise InputError(
            f"the data has classes that the model lacks: {some(unknown, 10)}. "
            f"Its classes are {some(classes, 20)}"
        )
    if not multi_label:
        return replace(examples, labels=places[labels])
    if labels.dim() == 1:  # lists that happen to have one finding each
        return replace(examples, labels=(places[labels, None] == torch.arange(len(classes))).char())
    findings = labels.new_full((len(labels), len(classes)), 0 if source.lists else UNKNOWN)
    findings[:, places[places >= 0]] = labels[:, places >= 0]
    return replace(examples, labels=findings)


def _dataset(config: DataConfig, path: Path) -> str:
    if config.dataset == "generated" and config.data:
        raise InputError(
            f"dataset is generated, which reads no files, yet --data is {config.data}; "
            "add --dataset auto to train on those"
        )
    if config.dataset in ("folder", "table") and not config.data:
        raise InputError(f"dataset is {config.dataset}, so --data must name the {config.dataset}")
    dataset = config.dataset or (_recognise(path, config.download) if config.data else "cifar10")
    others = [*filter(None, (config.valid_data, config.test_data))]
    has_table = dataset == "table" or any(map(is_table, others))
    for name in TABLE_KEYS:
        if getattr(config, name) not in (None, False, "none") and not has_table:
            raise InputError(f"{name} is set, so --data must name a table, such as labels.csv")
    if config.label_pattern and dataset != "folder" and all(map(is_table, others)):
        raise InputError("label_pattern is set, so --data must name a folder of images")
    return dataset


def _recognise(path: Path, may_download: bool) -> str:
    if is_table(path):
        return "table"
    if path.name.lower().endswith(VOLUME_EXTENSIONS):
        raise InputError(f"--data {path} is a volume, and {ONLY_2D}")
    if not (path.exists() or may_download):
        raise InputError(
            f"--data {path} does not exist. Name a copy you have, or add --download to fetch "
            "CIFAR-10, or another --dataset, into it"
        )
    found = [name for name, kind in _PUBLIC.items() if name != "svhn-extra" and kind.find(path)]
    if "cifar10" in found or not _holds_something(path):
        return "cifar10"
    if len(found) > 1:
        raise InputError(f"--data {path} holds {' and '.join(found)}; choose one with --dataset")
    if found == ["fashion-mnist"] and not is_fashion(_PUBLIC[found[0]].find(path) or path):
        raise InputError(
            f"--data {path} has the file names that MNIST and Fashion-MNIST share, but not "
            "Fashion-MNIST's labels. If it is Fashion-MNIST, add --dataset fashion-mnist. Save any "
            "other data set's images in class folders"
        )
    return found[0] if found else "folder"


def _holds_something(path: Path) -> bool:
    return bool(visible_entries(path)) if path.is_dir() else path.exists()


def _read_public(dataset: str, path: Path, config: DataConfig) -> Source:
    """Reads a public data set from its official files, else class folders, else a download."""
    kind = _PUBLIC[dataset]
    if found := kind.find(path):
        return kind.read(found)
    if path.is_file():
        raise InputError(f"--data {path} does not hold {dataset}; name its folder or archive")
    if config.data:
        with suppress(NoImagesError):
            return _from_class_folders(dataset, path, config)
    download(dataset, path)
    return kind.read(kind.find(path) or path)


def _from_class_folders(dataset: str, path: Path, config: DataConfig) -> Source:
    source, expected = read_folders(path, config), 100 if dataset == "cifar100" else 10
    if dataset == "cifar10" and set(source.classes) <= set(CIFAR10_CLASSES):
        for name, split in source.splits.items():
            source.splits[name] = relabel(split, source, CIFAR10_CLASSES, multi_label=False)
        source.classes = CIFAR10_CLASSES
    if len(source.classes) != expected:
        raise InputError(
            f"--data {path} has {len(source.classes)} class folders and {dataset} has {expected}; "
            "for images of your own, use --dataset folder"
        )
    return source


def _add_split(source: Source, split: str, path: str, config: DataConfig) -> None:
    """Adds the images of --valid_data or --test_data, labelled with the classes of `source`."""
    flag, root = f"--{split}_data", getattr(config, f"{split}_image_root") or config.image_root
    if not _holds_something(Path(path)):
        raise InputError(f"{flag} {path} must be a table, or a folder that holds images")
    if split in source.splits:
        source.problems.append(f"the data has a {split} split of its own; leave {flag} out")
        return
    if not source.splits:
        return
    try:
        other, examples = _read_other(source, split, for_other_data(config, path, root))
    except InputError as error:
        source.problems.append(f"in {flag}: {error}")
        return
    other.problems = [x.replace("--image_root", f"--{split}_image_root") for x in other.problems]
    other.notes = [note for note in other.notes if note.startswith("skipped")]
    source.include(other, f"in {flag}: ")
    if not examples:
        return
    labels = dict(zip(examples.paths, examples.labels.tolist()))
    clashes = [file for file, label in source.labelled_files() if labels.get(file, label) != label]
    if clashes and not (source.multi_label or source.problems):
        source.problems.append(
            f"--data and {flag} give different classes to {some(clashes)}. Correct that, or if "
            f"{flag} means other files of those names, add --{split}_image_root"
        )
    both = sum(
        source.keep(name, [file not in labels for file in source.splits[name].paths])
        for name in [x for x in ("train", "valid") if x in source.splits and source.splits[x].paths]
    )
    note = f"{len(examples):,} {split} images from {path}"
    if (rest := sum(map(len, other.splits.values())) - len(examples)) > 0:
        note += f", without the {rest:,} of its other splits"
    source.notes.append(note + f"; left out {both:,} of them from --data" * bool(both))
    source.splits[split] = examples
    source.groups |= other.groups
    source.ids |= other.ids


def _read_other(source: Source, split: str, config: DataConfig) -> tuple[Source, Examples | None]:
    path = Path(config.data or "")
    if is_table(path) and len((sheet := Sheet(path, config.image_root)).columns) == 1:
        listed = {x for xs in sheet.images(sheet.columns[0], config.skip_missing) for x in xs}
        every = join(source.splits.values())  # a list of files picks from these
        picked = every.where([file in listed for file in every.paths])
        if len(picked) < len(listed) and not source.problems:
            sheet.problems.append(f"{path} lists images that have no label in --data")
        return Source(warnings=sheet.warnings, problems=sheet.problems), picked
    other = open_source(config, source.classes)[1]
    if not other.splits:
        return other, None
    examples = other.splits.get(split) or other.held_out()[1]
    if split == "valid" and len(other.splits) > 1 and not (other.valid or other.test_is_valid):
        other.problems.append(f"{path} has a test split and no validation split; name one folder")
    if other.problems or source.problems:  # the labels cannot be matched, but the patients can
        labels = join(source.splits.values()).labels
        return other, Examples(labels.new_zeros(len(examples), *labels.shape[1:]), examples.paths)
    return other, relabel(examples, other, source.classes, source.multi_label)
