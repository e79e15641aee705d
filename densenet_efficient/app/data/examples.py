"""Containers for labelled images, for a data set's splits, and for its reader's messages."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...errors import InputError
from ..text import bullets

UNKNOWN = -1
SPLITS = ("train", "valid", "test")
_FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}  # full-width forms to ASCII


@dataclass(kw_only=True)
class Report:
    """Readers record a problem and go on, so that the user learns of all problems at once."""

    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # each says how to fix it

    def include(self, other: "Report", prefix: str = "") -> None:
        for kind in ("notes", "warnings", "problems"):
            getattr(self, kind).extend(prefix + line for line in getattr(other, kind))

    def check(self) -> None:
        if (count := len(self.problems)) > 1:
            raise InputError(f"the data has {count} problems:{bullets(self.problems, 40)}")
        if count:
            raise InputError(self.problems[0])


@dataclass(frozen=True)
class Examples:
    """Labelled images. `paths` is set if they are files, and `images` if they are in memory."""

    labels: Tensor  # integers: N classes, or N x findings with 1, 0 and UNKNOWN
    paths: list[str] = field(default_factory=list)
    images: Tensor | None = None  # N x H x W x C from 0 to 255: uint8, or float32 if windowed
    digests: Tensor = field(default_factory=lambda: torch.zeros(0).long())  # pixel hashes

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, indices: Tensor) -> "Examples":
        paths = [self.paths[index] for index in indices.tolist()] if self.paths else []
        images = None if self.images is None else self.images.index_select(0, indices)
        digests = self.digests[indices] if len(self.digests) else self.digests
        return Examples(self.labels[indices], paths, images, digests)

    def where(self, keep: Tensor | list[bool]) -> "Examples":
        return self.take(torch.as_tensor(keep, dtype=torch.bool).nonzero()[:, 0])


def join(parts: Iterable[Examples]) -> Examples:
    labels, paths, images, digests = zip(*(vars(part).values() for part in parts))
    pixels = None if images[0] is None else torch.cat(images)
    return Examples(torch.cat(labels), [x for xs in paths for x in xs], pixels, torch.cat(digests))


@dataclass
class Source(Report):
    """A data set. Labels index `classes` in every split."""

    classes: list[str] = field(default_factory=list)
    splits: dict[str, Examples] = field(default_factory=dict)  # only the non-empty splits
    groups: dict[str, str] = field(default_factory=dict)  # image path to patient ID, if known
    ids: dict[str, str] = field(default_factory=dict)  # image path to the table cell that names it
    lists: bool = False  # labels came as lists, so a finding that is not listed is absent
    test_is_valid: bool = False  # the validation folder is used because there is no test folder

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

    @property
    def has_files(self) -> bool:
        return all(split.paths for split in self.splits.values())

    def paths(self) -> list[str]:
        return [path for split in self.splits.values() for path in split.paths]

    def labelled_files(self) -> list[tuple[str, object]]:
        return [pair for x in self.splits.values() for pair in zip(x.paths, x.labels.tolist())]

    def digests_by_path(self) -> dict[str, int]:
        return {
            path: n for x in self.splits.values() for path, n in zip(x.paths, x.digests.tolist())
        }

    def keep(self, split: str, mask: Tensor | list[bool]) -> int:
        """Keeps the split's images where `mask` is true, and returns the number dropped."""
        before, kept = len(self.splits[split]), self.splits[split].where(mask)
        self.splits[split] = kept
        if not kept:
            del self.splits[split]
        return before - len(kept)

    def keep_files(self, keep: Callable[[str], bool]) -> None:
        for name, split in list(self.splits.items()):
            if split.paths:
                self.keep(name, [*map(keep, split.paths)])

    def held_out(self) -> tuple[str, Examples]:
        """The name and images of the split to evaluate on: test, else validation, else all."""
        name = max(self.splits, key=SPLITS.index)
        return {"valid": "validation", "train": "all"}.get(name, name), self.splits[name]


def class_key(name: str) -> str:
    """Normalises a class name's letter case, full-width characters and whitespace."""
    return " ".join(name.translate(_FULL_WIDTH).split()).casefold()
