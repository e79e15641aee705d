"""Telling which data set a path holds, and reading it."""

import os
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .._text import some
from ..errors import InputError
from .arrays import read_fashion_mnist, read_svhn
from .cifar import CIFAR10, CIFAR10_CLASSES, CIFAR100
from .config import TABLE_KEYS, DataConfig
from .download import download
from .examples import UNKNOWN, Examples, Source, class_key, join_files
from .folders import NoImagesError, read_folders
from .generated import generate
from .groups import group_by_path, only_warning
from .labels import is_no_finding
from .listing import ONLY_2D, VOLUME_EXTENSIONS, visible_entries
from .sheet import TABLE_EXTENSIONS, Sheet
from .table import read_table

DEFAULT_FOLDER = "data"


class _Public(NamedTuple):
    read: Callable[[Path], Source]
    folders: Sequence[str]  # where it may lie, below the folder that is named
    files: Sequence[str]  # any of which marks a copy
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


def open_source(
    config: DataConfig, known: Collection[str] = (), other: bool = False
) -> tuple[str, Source]:
    """The data set's name and contents. `known` has names that are certainly classes.

    `other` says that `config` was made for other data, so groups that do not fit only warn.
    """
    path = Path(config.data or DEFAULT_FOLDER)
    dataset = _dataset(config, path)
    if dataset == "table":
        source = read_table(path, config, known, other)
    elif dataset == "folder":
        source = read_folders(path, config.legacy_reading, known)
    elif dataset == "generated":
        source = generate()
    else:
        source = _read_public(dataset, path, config)
    if not config.group_column:
        with only_warning(source, other):
            group_by_path(source, path.parent if path.is_file() else path, config.group_pattern)
    if config.test_data:
        _add_test_data(source, Path(config.test_data), config)
    return dataset, source


def is_table(path: str | Path) -> bool:
    return os.path.isfile(path) and str(path).lower().endswith(TABLE_EXTENSIONS)


def for_other_data(config: DataConfig, data: str) -> DataConfig:
    """How to read `data` as `config` reads its own. A column that it lacks is inferred."""
    keys: dict[str, Any] = dict.fromkeys(TABLE_KEYS)
    if is_table(data):
        present = Sheet(Path(data)).present
        keys = {key: getattr(config, key) for key in TABLE_KEYS}
        for key in ("image_column", "split_column", "group_column"):
            keys[key] = present(keys[key])
        # A table with only some of the findings leaves the others unknown.
        keys["label_columns"] = [*filter(present, config.label_columns or ())] or None
    if config.group_column and not keys["group_column"]:
        keys["group_pattern"] = None  # it was for that column's cells
    return replace(config, **keys, dataset=None, data=data, test_data=None, download=False)


def relabel(examples: Examples, source: Source, classes: list[str], multi_label: bool) -> Examples:
    """Turn labels that stand for the classes of `source` into ones that stand for `classes`."""
    names, labels = source.classes, examples.labels
    index = {class_key(name): label for label, name in enumerate(classes)}
    index |= {name: label for label, name in enumerate(classes)}
    places = torch.tensor([index.get(name, index.get(class_key(name), -1)) for name in names])
    if labels.dim() == 2 and not multi_label:
        raise InputError("the data has findings, and the model gives one class an image")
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
    for name in TABLE_KEYS:
        if getattr(config, name) and dataset != "table":
            raise InputError(f"{name} is set, so --data must name a table, such as labels.csv")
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
    return found[0] if found else "folder"


def _holds_something(path: Path) -> bool:
    return bool(visible_entries(path)) if path.is_dir() else path.exists()


def _read_public(dataset: str, path: Path, config: DataConfig) -> Source:
    """From its own files, or else from class folders, or else from a download."""
    kind = _PUBLIC[dataset]
    if found := kind.find(path):
        return kind.read(found)
    if path.is_file():
        raise InputError(f"--data {path} does not hold {dataset}; name its folder or archive")
    if config.data:
        with suppress(NoImagesError):
            return _from_class_folders(dataset, path, config.legacy_reading)
    download(dataset, path)
    return kind.read(kind.find(path) or path)


def _from_class_folders(dataset: str, path: Path, legacy: bool) -> Source:
    source, expected = read_folders(path, legacy), 100 if dataset == "cifar100" else 10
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


def _add_test_data(source: Source, path: Path, config: DataConfig) -> None:
    if not _holds_something(path):
        raise InputError(f"--test_data {path} must be a table, or a folder that holds images")
    if source.test_is_valid:
        source.splits["valid"] = source.splits.pop("test")
    if source.test:
        raise InputError(
            "the data has a test split of its own; leave --test_data out, and score those images "
            "later with evaluate --data"
        )
    other, test = _read_test_data(source, path, config)
    taken, before = set(map(os.path.abspath, test.paths)), len(source.paths())
    source.keep_files(lambda file: os.path.abspath(file) not in taken)
    note = f"test images from {path}"
    if both := before - len(source.paths()):
        note += f"; {both:,} are in --data too, and are left out there"
    source.notes += [note, *(x for x in other.notes if x.startswith("skipped"))]

    warnings = source.warnings + other.warnings
    tested = {group for file, group in other.groups.items() if os.path.abspath(file) in taken}
    if shared := sorted(tested.intersection(map(source.groups.get, source.paths()))):
        warnings.append(f"these groups are in --data and in --test_data: {some(shared)}")
    if source.groups and not other.groups:
        warnings.append("--test_data has no groups, so a patient of --data may be in it unnoticed")
    if (rest := sum(map(len, other.splits.values())) - len(test)) > 0:
        warnings.append(
            f"--test_data has splits of its own, so its {len(test):,} {other.held_out()[0]} images "
            f"are used, and the other {rest:,} are left out"
        )
    source.splits["test"], source.warnings = test, list(dict.fromkeys(warnings))
    if source.groups:
        source.groups = other.groups | source.groups


def _read_test_data(source: Source, path: Path, config: DataConfig) -> tuple[Source, Examples]:
    """All that `path` holds, and its test images with the labels of `source`."""
    if is_table(path) and len((sheet := Sheet(path)).columns) == 1:  # it picks from our images
        listed = {x for xs in sheet.images(sheet.columns[0], config.skip_missing) for x in xs}
        test = join_files(source.splits.values()).where(lambda x: os.path.abspath(x) in listed)
        if len(test) < len(listed):
            raise InputError(f"--test_data {path} lists images that have no label in --data")
        return Source(warnings=sheet.warnings, groups=source.groups), test
    try:
        _, other = open_source(for_other_data(config, str(path)), source.classes, other=True)
        return other, relabel(other.held_out()[1], other, source.classes, source.multi_label)
    except InputError as error:
        raise InputError(f"in --test_data, read as --data is: {error}") from None
