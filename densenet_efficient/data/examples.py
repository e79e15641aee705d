"""Labelled images: decoded in memory, or still in their files.

Labels are integers: N classes, or N x findings with 1, 0 and UNKNOWN.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError

UNKNOWN = -1
_FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}  # as East Asian keyboards type


@dataclass(frozen=True)
class Pixels:
    images: Tensor  # N x H x W x C from 0 to 255: uint8, or float32 for deep images
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, indices: Tensor) -> "Pixels":
        return Pixels(self.images.index_select(0, indices), self.labels[indices])


@dataclass(frozen=True)
class Files:
    paths: list[str]
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, indices: Tensor) -> "Files":
        return Files([self.paths[index] for index in indices.tolist()], self.labels[indices])

    def where(self, keep: Callable[[str], bool]) -> "Files":
        return self.take(torch.tensor([*map(keep, self.paths)], dtype=torch.bool).nonzero()[:, 0])

    @classmethod
    def join(cls, parts: list["Files"]) -> "Files":
        return cls([x for part in parts for x in part.paths], torch.cat([x.labels for x in parts]))


Examples = Pixels | Files


@dataclass(frozen=True)
class Source:
    """A data set as it is stored. Labels index `classes` in every split."""

    classes: list[str]
    train: Examples | None
    test: Examples | None = None
    valid: Examples | None = None
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    groups: dict[str, str] = field(default_factory=dict)  # such as the patient, by path
    lists: bool = False  # the labels list what is present, so any other finding is absent
    test_is_valid: bool = False  # a validation folder stands in for a missing test one
    first_seen: list[int] = field(default_factory=list)  # the classes in the table's order

    def splits(self) -> dict[str, Examples]:
        stored = {"train": self.train, "valid": self.valid, "test": self.test}
        return {name: split for name, split in stored.items() if split}

    def files(self) -> dict[str, Files]:
        return {name: split for name, split in self.splits().items() if isinstance(split, Files)}

    def held_out(self) -> tuple[str, Examples]:
        """What to score a model on that was trained elsewhere, and its name."""
        name, examples = self.splits().popitem()
        return {"valid": "validation", "train": "all"}.get(name, name), examples


def class_key(name: str) -> str:
    """Equal for names that differ only in letter case, width, or the kind and number of spaces."""
    return " ".join(name.translate(_FULL_WIDTH).split()).casefold()


def checked_labels(labels: object, count: int, valid: range, where: object) -> np.ndarray:
    """`labels` as int64, if they are `count` whole numbers within `valid`."""
    if isinstance(labels, (list, tuple)) and all(isinstance(x, (int, float)) for x in labels):
        labels = np.asarray(labels)
    if not isinstance(labels, np.ndarray) or labels.dtype.kind not in "iuf":
        raise InputError(f"{where}: the labels must be a list of whole numbers")
    labels = labels.reshape(-1)
    if len(labels) != count or count == 0:
        raise InputError(f"{where} has {count} images and {len(labels)} labels; it is incomplete")
    if len(wrong := np.flatnonzero(~np.isin(labels, valid))):
        raise InputError(
            f"{where}: image {wrong[0]} has label {labels[wrong[0]]}; labels must be from "
            f"{valid[0]} to {valid[-1]}"
        )
    return labels.astype(np.int64)


def join(parts: list[tuple[np.ndarray, np.ndarray]]) -> Pixels:
    """One set from pairs of N x H x W x C images, in any strides, and their labels."""
    shape = (sum(len(labels) for _, labels in parts), *parts[0][0].shape[1:])
    images = np.concatenate([images for images, _ in parts], out=np.empty(shape, np.uint8))
    labels = np.concatenate([labels for _, labels in parts])
    return Pixels(torch.from_numpy(images), torch.from_numpy(labels))


def first_with(folders: list[Path], names: list[str]) -> Path | None:
    """The first of `folders` that has a file of one of these names."""
    return next((f for f in folders if any((f / name).is_file() for name in names)), None)
