"""Labelled images, and a data set made of them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

UNKNOWN = -1
SPLITS = ("train", "valid", "test")
_FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}  # as East Asian keyboards type


@dataclass(frozen=True)
class Examples:
    """They have `paths` if they come from image files, and `images` if they are in memory."""

    labels: Tensor  # integers: N classes, or N x findings with 1, 0 and UNKNOWN
    paths: list[str] = field(default_factory=list)
    images: Tensor | None = None  # N x H x W x C from 0 to 255: uint8, or float32 for deep images

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, indices: Tensor) -> "Examples":
        paths = [self.paths[index] for index in indices.tolist()] if self.paths else []
        images = None if self.images is None else self.images.index_select(0, indices)
        return Examples(self.labels[indices], paths, images)

    def where(self, keep: Callable[[str], bool]) -> "Examples":
        """Those whose path passes `keep`."""
        return self.take(torch.tensor([*map(keep, self.paths)], dtype=torch.bool).nonzero()[:, 0])


def join_files(parts: Iterable[Examples]) -> Examples:
    labels, paths = zip(*((part.labels, part.paths) for part in parts))
    return Examples(torch.cat(labels), [path for part in paths for path in part])


@dataclass
class Source:
    """A data set as it is stored. Labels index `classes` in every split."""

    classes: list[str] = field(default_factory=list)
    splits: dict[str, Examples] = field(default_factory=dict)  # those of SPLITS that have images
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    groups: dict[str, str] = field(default_factory=dict)  # such as the patient, by path
    lists: bool = False  # the labels list what is present, so any other finding is absent
    test_is_valid: bool = False  # a validation folder stands in for a missing test one
    first_seen: list[int] = field(default_factory=list)  # the classes in the table's order

    @property
    def train(self) -> Examples:
        return self.splits["train"]

    @property
    def valid(self) -> Examples | None:
        return self.splits.get("valid")

    @property
    def test(self) -> Examples | None:
        return self.splits.get("test")

    @property
    def multi_label(self) -> bool:
        return any(split.labels.dim() == 2 for split in self.splits.values())

    def paths(self) -> list[str]:
        return [path for split in self.splits.values() for path in split.paths]

    def keep_files(self, keep: Callable[[str], bool]) -> None:
        kept = {name: x.where(keep) if x.paths else x for name, x in self.splits.items()}
        self.splits = {name: split for name, split in kept.items() if split}

    def held_out(self) -> tuple[str, Examples]:
        """What to score a model on that was trained elsewhere, and its name."""
        name = max(self.splits, key=SPLITS.index)
        return {"valid": "validation", "train": "all"}.get(name, name), self.splits[name]


def class_key(name: str) -> str:
    """Equal for names that differ only in letter case, width, or the kind and number of spaces."""
    return " ".join(name.translate(_FULL_WIDTH).split()).casefold()
