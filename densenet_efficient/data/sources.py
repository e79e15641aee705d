"""Telling which data set a path holds, and reading it."""

from dataclasses import replace
from pathlib import Path
from typing import Protocol

import torch

from ..errors import InputError
from . import fashion_mnist
from .cifar import CIFAR10, CIFAR10_CLASSES, CIFAR100
from .download import download
from .examples import Examples, Source
from .folders import NoImagesError, read_folders
from .generated import generate
from .images import visible_entries
from .svhn import SVHN, SVHN_EXTRA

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


def open_source(dataset: str | None, data: str | None) -> tuple[str, Source]:
    """The data set's name and contents. A named one that is absent is downloaded."""
    if dataset == "generated":
        if data is not None:
            raise InputError(
                f"dataset is generated, which reads no files, yet --data is {data}; "
                "add --dataset auto to train on those"
            )
        return dataset, generate()
    if dataset == "folder" and data is None:
        raise InputError("dataset is folder, so --data must name the folder of images")
    path = Path(data or DEFAULT_FOLDER)
    if dataset is None:
        dataset = "cifar10" if data is None else _recognise(path)
    if dataset == "folder":
        return dataset, read_folders(path)

    reader = _READERS[dataset]
    if (found := reader.find(path)) is None:
        if path.is_file():
            raise InputError(f"--data {path} does not hold {dataset}; name its folder or archive")
        if data is not None and (source := _as_class_folders(dataset, path)):
            return dataset, source
        download(dataset, path)
        found = reader.find(path) or path
    return dataset, reader.read(found)


def relabel(examples: Examples, names: list[str], classes: list[str]) -> Examples:
    """Turn labels that index `names` into ones that index `classes`."""
    index = {name: label for label, name in enumerate(classes)}
    used = [names[label] for label in examples.labels.unique().tolist()]
    if unknown := [name for name in used if name not in index]:
        raise InputError(
            f"the data has classes that the model lacks: {', '.join(unknown[:10])}. "
            f"Its classes are {', '.join(classes[:20])}{', ...' if len(classes) > 20 else ''}"
        )
    labels = torch.tensor([index.get(name, -1) for name in names])[examples.labels]
    return replace(examples, labels=labels)


def _recognise(path: Path) -> str:
    if not path.exists():
        raise InputError(
            f"--data {path} does not exist. Name a copy you have, or add --dataset cifar10 "
            "(or another) to download one there"
        )
    found = [
        name for name, reader in _READERS.items() if name != "svhn-extra" and reader.find(path)
    ]
    if "cifar10" in found or (path.is_dir() and not visible_entries(path)):
        return "cifar10"
    if len(found) > 1:
        raise InputError(f"--data {path} holds {' and '.join(found)}; choose one with --dataset")
    return found[0] if found else "folder"


def _as_class_folders(dataset: str, path: Path) -> Source | None:
    """A named data set kept as image files, or None if there are none at `path`."""
    try:
        source = read_folders(path)
    except NoImagesError:
        return None
    if dataset == "cifar10" and set(source.classes) <= set(CIFAR10_CLASSES):
        train, test, valid = (
            split and relabel(split, source.classes, CIFAR10_CLASSES)
            for split in (source.train, source.test, source.valid)
        )
        return Source(CIFAR10_CLASSES, train, test, valid, source.notes)
    expected = 100 if dataset == "cifar100" else 10
    if len(source.classes) != expected:
        raise InputError(
            f"--data {path} has {len(source.classes)} class folders and {dataset} has {expected}; "
            "for images of your own, use --dataset folder"
        )
    return source
