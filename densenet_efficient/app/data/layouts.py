"""Infers which folders are splits and which are classes."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from ..._text import some
from ...errors import InputError
from ..files import PICTURES
from .listing import Lister

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "valid"),
    **dict.fromkeys(("test", "testing"), "test"),
}
MORE_SPLIT_NAMES = {
    **SPLIT_NAMES,
    **dict.fromkeys(("validate", "dev", "eval", "evaluation"), "valid"),
    "holdout": "test",
}


def _split_of(folder: Path) -> str | None:
    """The split that a folder's name refers to, as in train, seg_train, TestSet or val2017."""
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", folder.name)]
    found = {MORE_SPLIT_NAMES.get(re.sub("(set|data|images)$", "", x)) for x in words} - {None}
    return SPLIT_NAMES.get(folder.name.lower()) or (found.pop() if len(found) == 1 else None)


def _is_split(folder: Path) -> bool:
    return folder.name.lower() in SPLIT_NAMES


@dataclass
class Layout(Lister):
    known: Collection[str] = ()  # names that are known to be classes
    notes: list[str] = field(default_factory=list)

    def unwrapped(self, root: Path) -> Path:
        """Descends through the wrapper folders that unpacking an archive leaves around the data."""
        if (inner := self._descend(root, SPLIT_NAMES, self._wrappers)) != root:
            self.notes.append(f"the data is in {inner}")
        return inner

    def classes_above_splits(self, root: Path) -> list[tuple[str, str, Path]]:
        """For a layout like cat/train and cat/test, returns (split, class, folder) for each."""
        below = {top: self.subfolders(top) for top in self.subfolders(root)}
        splits = {top: {MORE_SPLIT_NAMES.get(x.name.lower()) for x in below[top]} for top in below}
        parted = [top for top in below if len(splits[top] - {None}) > 1]
        # A second copy of the data beside train and test is not a class.
        if not parted or any(_is_split(top) and None in splits[top] for top in below):
            return []
        found = []
        for top in filter(self._holds_data, below):
            if self.loose_images(top) or None in splits[top]:
                raise InputError(
                    f"{parted[0]} holds splits, but {top} holds other folders or images. Give "
                    "every class the same splits, or point --data at one data set"
                )
            found += [(MORE_SPLIT_NAMES[x.name.lower()], top.name, x) for x in below[top]]
        self.notes.append("the folder layout is CLASS/SPLIT")
        return found

    def split_folders(self, root: Path) -> dict[str, Path]:
        """Each split's folder of classes. Without any split, all images are for training."""
        children = self.subfolders(root)
        named = list(filter(_is_split, children))
        # Beside "bus" and "car", a folder of images named "train" is a class.
        if not (any(map(self.subfolders, named)) or named == children):
            named = []
        renamed = self._renamed(children, named)
        self.notes += [f"{path.name} is the {_split_of(path)} split" for path in renamed]
        found: dict[str, Path] = {}
        for path in named + renamed:
            if (split := _split_of(path) or "") in found:
                raise InputError(
                    f"{found[split]} and {path} both look like the {split} split; rename one"
                )
            found[split] = path
        if found and (others := [path.name for path in children if path not in found.values()]):
            used = " and ".join(path.name for path in found.values())
            self.notes.append(f"skipped the folders beside {used}: {some(others)}")
        classes = self._class_names(found["train"]) if "train" in found else ()
        for split, path in found.items():  # descend into train/train or train/images
            found[split] = self._descend(path, () if split == "train" else classes, self.subfolders)
            if found[split] != path:
                self.notes.append(f"the {split} classes are in {found[split]}")
        return found or {"train": root}

    def _descend(
        self, top: Path, stop: Collection[str], below: Callable[[Path], list[Path]]
    ) -> Path:
        """Descends while there is a single subfolder, unless it is a class or is in `stop`."""
        while len(lone := below(top)) == 1 and self.subfolders(lone[0]):
            if lone[0].name in self.known or lone[0].name.casefold() in stop:
                break
            top = lone[0]
        return top

    def _wrappers(self, folder: Path) -> list[Path]:
        """The only subfolder, or else the only one with images if it holds the splits."""
        if len(below := self.subfolders(folder)) < 2:
            return below
        below = list(islice(filter(self._holds_data, below), 2))
        return below if len(below) == 1 and any(map(_is_split, self.subfolders(*below))) else []

    def _holds_data(self, folder: Path) -> bool:
        """Whether the folder has images other than the trainer's own plots."""
        return any(Path(x).name not in PICTURES and self.is_image(x) for x in self.walk(folder))

    def _renamed(self, children: list[Path], named: list[Path]) -> list[Path]:
        """Finds splits like seg_train and seg_test, which would otherwise be taken for classes."""
        likely = [x for x in children if _split_of(x) not in (None, *map(_split_of, named))]
        inside = {path: self._class_names(path) for path in named + likely}
        sharing = [p for p in likely if any(inside[p] & inside[q] for q in inside if q != p)]
        several = len(set(map(_split_of, likely))) > 1
        if several and not sharing and likely == children:
            raise InputError(
                f"{likely[0]} and {likely[1]} look like splits, but hold no class folders in "
                "common. Sort their images into classes, or give --data a table of labels"
            )
        return sharing if named or several else []

    def _class_names(self, split: Path) -> set[str]:
        inner = self._descend(split, (), self.subfolders)
        return {folder.name.casefold() for folder in self.subfolders(inner)}
