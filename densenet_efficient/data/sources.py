"""Telling which data set a path holds, and reading it."""

import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import torch

from .._text import some
from ..errors import InputError
from . import fashion_mnist
from .cifar import CIFAR10, CIFAR10_CLASSES, CIFAR100
from .config import TABLE_KEYS, DataConfig
from .download import download
from .examples import UNKNOWN, Examples, Files, Source, class_key
from .folders import NoImagesError, read_folders
from .generated import generate
from .groups import with_groups
from .labels import is_no_finding
from .listing import ONLY_2D, VOLUME_EXTENSIONS, visible_entries
from .sheet import TABLE_EXTENSIONS, Sheet, fold
from .svhn import SVHN, SVHN_EXTRA
from .table import read_table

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


def open_source(
    config: DataConfig, known: Collection[str] = (), other: bool = False
) -> tuple[str, Source]:
    """The data set's name and contents. `known` has names that are certainly classes.

    `other` says that `config` was made for other data, whose groups may not fit.
    """
    dataset, source = _read(config, known, other)
    if not config.group_column:
        path = Path(config.data or DEFAULT_FOLDER)
        try:
            source = with_groups(
                source, path.parent if path.is_file() else path, config.group_pattern
            )
        except InputError as error:
            if not other:
                raise
            source.warnings.append(f"these images get no groups, since {error}")
    return dataset, _with_test_data(source, config) if config.test_data else source


def is_table(path: str | Path) -> bool:
    return os.path.isfile(path) and str(path).lower().endswith(TABLE_EXTENSIONS)


def for_other_data(config: DataConfig, data: str) -> DataConfig:
    """How to read `data` as `config` reads its own. A column that it lacks is inferred."""
    keys: dict[str, Any] = dict.fromkeys(TABLE_KEYS)
    if is_table(data):
        present = Sheet(Path(data)).by_key
        keys = {key: getattr(config, key) for key in TABLE_KEYS}
        for key in ("image_column", "split_column", "group_column"):
            keys[key] = keys[key] if fold(keys[key] or "") in present else None
        # A table with only some of the findings leaves the others unknown.
        keys["label_columns"] = [
            x for x in config.label_columns or () if fold(x) in present
        ] or None
    if config.group_column and not keys["group_column"]:
        keys["group_pattern"] = None  # it was for that column's cells
    return replace(config, **keys, dataset=None, data=data, test_data=None, download=False)


def _with_test_data(source: Source, config: DataConfig) -> Source:
    path = Path(config.test_data or "")
    if not (path.is_file() or (path.is_dir() and visible_entries(path))):
        raise InputError(f"--test_data {path} must be a table, or a folder that holds images")
    if source.test and not source.test_is_valid:
        raise InputError(
            "the data has a test split of its own; leave --test_data out, and score those images "
            "later with evaluate --data"
        )
    if source.test:
        source = replace(source, valid=source.test)
    own = source.files()
    test: Examples
    if is_table(path) and len((sheet := Sheet(path)).columns) == 1:  # it picks from our images
        listed = {x for xs in sheet.images(sheet.columns[0], config.skip_missing) for x in xs}
        other = Source(source.classes, None, warnings=sheet.warnings, groups=source.groups)
        test = Files.join([*own.values()]).where(lambda x: os.path.abspath(x) in listed)
        if len(test) < len(listed):
            raise InputError(f"--test_data {path} lists images that have no label in --data")
    elif source.train:
        try:
            other = open_source(for_other_data(config, str(path)), source.classes, True)[1]
            test = relabel(
                other.held_out()[1],
                other.classes,
                source.classes,
                source.train.labels.dim() == 2,
                other.lists,
            )
        except InputError as error:
            raise InputError(f"in --test_data, read as --data is: {error}") from None
    else:
        return source
    taken = set(map(os.path.abspath, test.paths if isinstance(test, Files) else ()))
    kept = {name: x.where(lambda x: os.path.abspath(x) not in taken) for name, x in own.items()}
    kept.pop("test", None)
    trained = {source.groups.get(path) for files in kept.values() for path in files.paths}
    shared = sorted({x for p, x in other.groups.items() if os.path.abspath(p) in taken} & trained)
    warnings = [f"these groups are in --data and in --test_data: {some(shared)}"] if shared else []
    if source.groups and not other.groups:
        warnings.append("--test_data has no groups, so a patient of --data may be in it unnoticed")
    if (rest := sum(map(len, other.splits().values())) - len(test)) > 0:
        warnings.append(
            f"--test_data has splits of its own, so its {len(test):,} {other.held_out()[0]} images "
            f"are used, and the other {rest:,} are left out"
        )
    note = f"test images from {path}"
    if both := sum(len(own[name]) - len(files) for name, files in kept.items()):
        note += f"; {both:,} are in --data too, and are left out there"
    return replace(
        source,
        train=kept.get("train", source.train) or None,
        valid=kept.get("valid") or None,
        test=test,
        notes=[*source.notes, note, *(x for x in other.notes if x.startswith("skipped"))],
        warnings=[*dict.fromkeys((*source.warnings, *other.warnings, *warnings))],
        groups=other.groups | source.groups if source.groups else {},
    )


def _read(config: DataConfig, known: Collection[str], other: bool) -> tuple[str, Source]:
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
        return dataset, read_table(path, config, known, other)
    for name in TABLE_KEYS:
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
    index = {class_key(name): label for label, name in enumerate(classes)}
    index |= {name: label for label, name in enumerate(classes)}
    places = torch.tensor([index.get(name, index.get(class_key(name), -1)) for name in names])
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
    if is_table(path):
        return "table"
    if path.name.lower().endswith(VOLUME_EXTENSIONS):
        raise InputError(f"--data {path} is a volume, and {ONLY_2D}")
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
