"""Telling which folders are splits and which are classes."""

import re
from collections.abc import Collection
from itertools import islice
from pathlib import Path

from .._files import PICTURES
from .._text import some
from ..errors import InputError
from .listing import Lister

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "valid"),
    **dict.fromkeys(("test", "testing"), "test"),
}
MORE_SPLITS = {
    **SPLITS,
    **dict.fromkeys(("validate", "dev", "eval", "evaluation"), "valid"),
    "holdout": "test",
}


def split_in(name: str) -> str | None:
    """The split that a word of this name stands for, as in seg_train, TestSet or val2017."""
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)]
    found = {MORE_SPLITS.get(re.sub("(set|data|images)$", "", word)) for word in words} - {None}
    return found.pop() if len(found) == 1 else None


class Layout:
    """`known` has names that are certainly classes."""

    def __init__(self, lister: Lister, known: Collection[str], notes: list[str]) -> None:
        self.lister, self.known, self.notes = lister, known, notes

    def unwrapped(self, root: Path) -> Path:
        """Past the folders that unpacking an archive put around the data."""
        inner = root
        while (only := self._wrapper(inner)) is not None:
            is_split = only.name.lower() in SPLITS
            if is_split or only.name in self.known or not self.lister.subfolders(only):
                break
            inner = only
        if inner != root:
            self.notes.append(f"the data is in {inner}")
        return inner

    def classes_above_splits(self, root: Path) -> dict[str, list[tuple[str, Path]]] | None:
        """For cat/train and cat/test: each split's classes, with their folders."""
        below = {top: self.lister.subfolders(top) for top in self.lister.subfolders(root)}
        splits = {top: {MORE_SPLITS.get(x.name.lower()) for x in below[top]} for top in below}
        parted = [top for top in below if len(splits[top] - {None}) > 1]
        # A second copy of the data beside train and test is no class.
        beside = any(top.name.lower() in SPLITS and None in splits[top] for top in below)
        if not parted or beside:
            return None
        found: dict[str, list[tuple[str, Path]]] = {}
        for top in filter(self._holds_data, below):
            loose = [e.path for e in self.lister.entries(top) if self.lister.is_image(e.path)]
            if None in splits[top] or loose:
                raise InputError(
                    f"{parted[0]} holds splits, but {top} holds other folders or images. Give "
                    "every class the same splits, or point --data at one data set"
                )
            for folder in below[top]:
                found.setdefault(MORE_SPLITS[folder.name.lower()], []).append((top.name, folder))
        self.notes.append("the folders are CLASS/SPLIT")
        return found

    def split_folders(self, root: Path) -> dict[str, Path]:
        """Without any, all images are for training."""
        children = self.lister.subfolders(root)
        named = [path for path in children if path.name.lower() in SPLITS]
        # Beside "bus" and "car", a folder of images named "train" is a class.
        if not (any(map(self.lister.subfolders, named)) or len(named) == len(children)):
            named = []
        if self.lister.legacy:
            found = {SPLITS[path.name.lower()]: path for path in named}
        else:
            found = self._one_each(named)
            renamed = self._renamed([path for path in children if path not in named], found)
            found |= self._one_each(renamed)
            self.notes += [f"{path.name} is the {split_in(path.name)} split" for path in renamed]
        if found and (others := [path.name for path in children if path not in found.values()]):
            used = " and ".join(path.name for path in found.values())
            self.notes.append(f"skipped, as folders beside {used}: {some(others)}")
        if not self.lister.legacy:
            inner = {split: self._inside(path, found.get("train")) for split, path in found.items()}
            self.notes += [f"the {k} classes are in {x}" for k, x in inner.items() if x != found[k]]
            found = inner
        return found or {"train": root}

    def _wrapper(self, folder: Path) -> Path | None:
        """The only subfolder, or else the only one with images if it holds the splits."""
        below = self.lister.subfolders(folder)
        if len(below) > 1:
            below = list(islice(filter(self._holds_data, below), 2))
            inside = (x.name.lower() for path in below for x in self.lister.subfolders(path))
            below = below if any(name in SPLITS for name in inside) else []
        return below[0] if len(below) == 1 else None

    def _holds_data(self, folder: Path) -> bool:
        """As opposed to notes, or the trainer's own runs."""
        paths = self.lister.walk(folder)
        return any(Path(x).name not in PICTURES and self.lister.is_image(x) for x in paths)

    def _one_each(self, folders: list[Path]) -> dict[str, Path]:
        found: dict[str, Path] = {}
        for path in folders:
            split = SPLITS.get(path.name.lower()) or split_in(path.name) or ""
            if found.setdefault(split, path) != path:
                raise InputError(
                    f"{found[split]} and {path} both look like the {split} split; rename one"
                )
        return found

    def _renamed(self, others: list[Path], named: dict[str, Path]) -> list[Path]:
        """Read as two classes, seg_train/cat and seg_test/cat would train without complaint."""
        likely = [path for path in others if split_in(path.name) not in (None, *named)]
        inside = {path: self._class_names(path) for path in (*named.values(), *likely)}
        sharing = [p for p in likely if any(inside[p] & inside[q] for q in inside if q != p)]
        kinds = {split_in(path.name) for path in likely}
        if not named and not sharing and likely == others and len(kinds) > 1:
            raise InputError(
                f"{likely[0]} and {likely[1]} look like splits, but hold no class folders in "
                "common. Sort their images into classes, or give --data a table of labels"
            )
        return sharing if named or len(kinds) > 1 else []

    def _class_names(self, split: Path) -> set[str]:
        return {x.name.casefold() for x in self.lister.subfolders(self._inside(split, None))}

    def _inside(self, split: Path, train: Path | None) -> Path:
        """Past train/train or train/images, to the folder that holds the classes."""
        classes = self._class_names(train) if train not in (None, split) and train else set()
        while len(below := self.lister.subfolders(split)) == 1:
            (only,) = below
            is_class = only.name in self.known or only.name.casefold() in classes
            if is_class or not self.lister.subfolders(only):
                break
            split = only
        return split
