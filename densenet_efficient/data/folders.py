"""Image files in one folder per class, with or without train and test folders above them."""

import os
import re
import statistics
import unicodedata
from contextlib import suppress
from pathlib import Path

import torch
from tqdm.contrib.concurrent import thread_map

from .._files import CURVES, LOCK, RUNS, SPEC
from ..errors import InputError
from .examples import Files, Pixels, Source
from .images import EXTENSIONS, is_image_name, read_image, shorter_side, visible_entries, walk

_SPLITS = {
    "train": ("train", "training"),
    "valid": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}
_SPLIT_WORD = re.compile(r"train(ing)?|test(ing)?|val(id(ation)?)?")
_BROKEN_SHOWN = 20


class NoImagesError(InputError):
    pass


def read_folders(root: Path) -> Source:
    """List the files without opening them. Without split folders, all are for training."""
    if not root.is_dir():
        raise NoImagesError(f"--data {root} must be a folder, or one of CIFAR's tar archives")
    notes: list[str] = []
    listed = {split: _list(path, notes) for split, path in _split_folders(root, notes).items()}
    listed = {split: classes for split, classes in listed.items() if any(classes.values())}
    if not listed:
        raise NoImagesError(
            f"--data {root} holds no data set. Expected CIFAR's batch files or archive, SVHN's "
            f"or Fashion-MNIST's files, or images as CLASS/x.jpg or train/CLASS/x.jpg "
            f"({' '.join(EXTENSIONS)}). To download a data set there, name it with --dataset"
        )
    if "test" not in listed and "valid" in listed:
        listed["test"] = listed.pop("valid")

    # One list for all splits, so a class that one of them lacks moves no label.
    names = sorted({name for classes in listed.values() for name in classes})
    if all(name.isdecimal() for name in names):
        names.sort(key=int)
    splits = {}
    for split, classes in listed.items():
        paths = [path for name in names for path in classes.get(name, ())]
        labels = [label for label, name in enumerate(names) for _ in classes.get(name, ())]
        splits[split] = Files(paths, torch.tensor(labels))
        if absent := [name for name in names if not classes.get(name)]:
            notes.append(f"no {split} images of {_some(absent)}")
    return Source(names, splits.get("train"), splits.get("test"), splits.get("valid"), notes)


def typical_size(files: Files) -> int:
    """The median shorter side of a sample."""
    sides = []
    for path in files.paths[:: max(1, len(files) // 200)]:
        with suppress(InputError):  # `decode` names all the broken ones together
            sides.append(shorter_side(path))
    return statistics.median_low(sides or [32])


def decode(files: Files, size: int, channels: int, keep: bool) -> Pixels | Files:
    """Read every file, so that a broken one is found now and not hours into a run."""
    images = torch.empty(len(files) if keep else 0, size, size, channels, dtype=torch.uint8)
    array = images.numpy()
    broken: list[str] = []

    def read(start: int) -> None:
        for index, path in enumerate(files.paths[start : start + 64], start):
            try:
                image = read_image(path, size if keep else 1, channels)
            except InputError as error:
                broken.append(str(error))
            else:
                if keep:
                    array[index] = image

    threads = min(os.cpu_count() or 1, 16)
    thread_map(read, range(0, len(files), 64), max_workers=threads, disable=True)
    if broken:
        raise InputError(
            f"cannot read {len(broken)} of {len(files)} images; repair or remove them:\n  "
            + "\n  ".join(sorted(broken)[:_BROKEN_SHOWN])
            + ("\n  ..." if len(broken) > _BROKEN_SHOWN else "")
        )
    return Pixels(images, files.labels) if keep else files


def _split_folders(root: Path, notes: list[str]) -> dict[str, Path]:
    children = {e.name.lower(): Path(e.path) for e in visible_entries(root) if e.is_dir()}
    found = {
        split: children[name]
        for split, names in _SPLITS.items()
        for name in names
        if name in children
    }
    # Beside "bus" and "car", a folder of images named "train" is a class.
    if any(map(_subfolders, found.values())) or len(found) == len(children) > 0:
        if others := [path.name for path in children.values() if path not in found.values()]:
            used = " and ".join(path.name for path in found.values())
            notes.append(f"skipped, as folders beside {used}: {_some(others)}")
        return found
    _refuse_renamed_splits(children)
    return {"train": root}


def _subfolders(folder: Path) -> set[str]:
    return {entry.name for entry in visible_entries(folder) if entry.is_dir()}


def _refuse_renamed_splits(children: dict[str, Path]) -> None:
    """Read as two classes, seg_train/cat and seg_test/cat would train without complaint."""
    seen: dict[str, Path] = {}
    for name, path in children.items():
        twin = seen.setdefault(_SPLIT_WORD.sub("/", name), path)
        if twin != path and _subfolders(twin) & _subfolders(path):
            raise InputError(
                f"{twin} and {path} look like splits, not classes; name such folders train, val "
                "and test, or point --data at one of them"
            )


def _holds_only_runs(folder: Path, images: list[str]) -> bool:
    """Under `--data .` the trainer's own output lies beside the classes."""
    if any(os.path.basename(path) != CURVES for path in images):
        return False
    return folder.name == RUNS.name or any(folder.rglob(LOCK)) or any(folder.rglob(SPEC))


def _list(folder: Path, notes: list[str]) -> dict[str, list[str]]:
    classes: dict[str, list[str]] = {}
    skipped: list[str] = []
    for entry in visible_entries(folder):
        if entry.is_dir():
            files = list(walk(entry.path))
            images = list(filter(is_image_name, files))
            if _holds_only_runs(Path(entry.path), images):
                continue
            # macOS stores an accent as a separate character, and other systems do not.
            classes.setdefault(unicodedata.normalize("NFC", entry.name), []).extend(images)
            skipped += (path for path in files if not is_image_name(path))
        elif is_image_name(entry.name):
            skipped.append(entry.path)
    if skipped:
        notes.append(f"skipped, as not an image in a class folder: {_some(skipped)}")
    return classes


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
