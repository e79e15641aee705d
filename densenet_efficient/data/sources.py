"""Telling which data set a path holds, and reading it."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import torch

from .._text import some
from ..errors import InputError
from . import fashion_mnist
from .cifar import CIFAR10, CIFAR10_CLASSES, CIFAR100
from .config import DataConfig
from .download import download
from .examples import UNKNOWN, Examples, Source
from .folders import NoImagesError, read_folders
from .generated import generate
from .listing import visible_entries
from .sheet import TABLE_EXTENSIONS
from .svhn import SVHN, SVHN_EXTRA
from .table import is_no_finding, read_table

DEFAULT_FOLDER = "data"


class _Reader(Protocol):
    def find(self, path: Path) -> Path | None: ...
    def read(self, path: Path) -> Source: ...


_READERS: dict[str, _Reader] = {
    "cifar10": CIFAR10,
    "cifar100": CIFAR100,
    "svhn": SVHN,
    "fashion-mnist": fashion_mnist,
    "svhn-extra": SVHN_EXTRA,
}


def open_source(config: DataConfig, known: Collection[str] = ()) -> tuple[str, Source]:
    """The data set's name and contents. `known` has names that are certainly classes."""
    dataset, data = config.dataset, config.data
    if dataset == "generated" and data is not None:
        raise InputError(
            f"dataset is generated, which reads no files, yet --data is {data}; "
            "add --dataset auto to train on those"
        )
    if dataset in ("folder", "table") and data is None:
        raise InputError(f"dataset is {dataset}, so --data must name the {dataset}")
    path = Path(data or DEFAULT_FOLDER)
    if dataset is None:
        dataset = "cifar10" if data is None else _recognise(path, config.download)
    if dataset == "table":
        return dataset, read_table(path, config)
    for name in ("image_column", "label_columns", "split_column", "group_column"):
        if getattr(config, name):
            raise InputError(f"{name} is set, so --data must name a table, such as labels.csv")
    if dataset == "generated":
        return dataset, generate()
    if dataset == "folder":
        return dataset, read_folders(path, config.legacy_reading, known)

    reader = _READERS[dataset]
    if (found := reader.find(path)) is None:
        if path.is_file():
            raise InputError(f"--data {path} does not hold {dataset}; name its folder or archive")
        if data is not None and (source := _as_class_folders(dataset, path, config.legacy_reading)):
            return dataset, source
        download(dataset, path)
        found = reader.find(path) or path
    return dataset, reader.read(found)


def relabel(
    examples: Examples,
    names: list[str],
    classes: list[str],
    multi_label: bool = False,
    lists: bool = False,
) -> Examples:
    """Turn labels that stand for `names` into ones that stand for `classes`."""
    index = {name.casefold(): label for label, name in enumerate(classes)}
    index |= {name: label for label, name in enumerate(classes)}
    places = torch.tensor([index.get(name, index.get(name.casefold(), -1)) for name in names])
    labels = examples.labels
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
    findings = labels.new_full((len(labels), len(classes)), 0 if lists else UNKNOWN)
    findings[:, places[places >= 0]] = labels[:, places >= 0]
    return replace(examples, labels=findings)


def _recognise(path: Path, may_download: bool) -> str:
    if path.is_file() and path.suffix.lower() in TABLE_EXTENSIONS:
        return "table"
    if not path.exists():
        if may_download:
            return "cifar10"
        raise InputError(
            f"--data {path} does not exist. Name a copy you have, or add --download to fetch "
            "CIFAR-10, or another --dataset, into it"
        )
    found = [
        name for name, reader in _READERS.items() if name != "svhn-extra" and reader.find(path)
    ]
    if "cifar10" in found or (path.is_dir() and not visible_entries(path)):
        return "cifar10"
    if len(found) > 1:
        raise InputError(f"--data {path} holds {' and '.join(found)}; choose one with --dataset")
    return found[0] if found else "folder"


def _as_class_folders(dataset: str, path: Path, legacy: bool) -> Source | None:
    """A named data set kept as image files, or None if there are none at `path`."""
    try:
        source = read_folders(path, legacy)
    except NoImagesError:
        return None
    if dataset == "cifar10" and set(source.classes) <= set(CIFAR10_CLASSES):
        train, test, valid = (
            split and relabel(split, source.classes, CIFAR10_CLASSES)
            for split in (source.train, source.test, source.valid)
        )
        return replace(source, classes=CIFAR10_CLASSES, train=train, test=test, valid=valid)
    expected = 100 if dataset == "cifar100" else 10
    if len(source.classes) != expected:
        raise InputError(
            f"--data {path} has {len(source.classes)} class folders and {dataset} has {expected}; "
            "for images of your own, use --dataset folder"
        )
    return source
