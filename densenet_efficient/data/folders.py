"""Image files in one folder for each class, with or without splits."""

import os
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

import torch

from .._files import LOCK, PICTURES, RUNS, SPEC
from .._text import some, with_progress
from ..errors import InputError
from .examples import Files, Source, class_key
from .layouts import Layout
from .listing import EXTENSIONS, Lister
from .sheet import read_rows

Listed = dict[str, dict[str, list[str]]]  # paths by split and class


class NoImagesError(InputError):
    pass


def read_folders(root: Path, legacy: bool = False, known: Collection[str] = ()) -> Source:
    """List the files without decoding them. `known` has names that are certainly classes."""
    if not root.is_dir():
        raise NoImagesError(
            f"--data {root} must be a folder, a table of labels or one of CIFAR's tar archives"
        )
    lister = Lister(legacy)
    notes: list[str] = []
    listed = _list(root, lister, Layout(lister, known, notes), notes)
    if not listed:
        raise NoImagesError(
            f"--data {root} holds no data set. Expected CIFAR's batch files or archive, SVHN's "
            f"or Fashion-MNIST's files, or images as CLASS/x.jpg or train/CLASS/x.jpg "
            f"({' '.join(EXTENSIONS)}). For labels in a table, name the table itself. To "
            "download a data set there, add --dataset NAME"
            + "".join(f"\n{warning}" for warning in lister.warnings())
        )
    warnings = lister.warnings()
    if not legacy:
        warnings += _match_letter_case(listed, notes)
        _check_held_out(listed, notes)
    if stands_in := "test" not in listed and "valid" in listed:
        listed["test"] = listed.pop("valid")

    # One list for all splits, so a class that one of them lacks moves no label.
    names = sorted({name for classes in listed.values() for name in classes})
    if all(name.isdecimal() for name in names):
        names.sort(key=int)
    splits = {}
    for split in filter(listed.__contains__, ("train", "valid", "test")):
        classes = listed[split]
        paths = [path for name in names for path in classes.get(name, ())]
        labels = [label for label, name in enumerate(names) for _ in classes.get(name, ())]
        splits[split] = Files(paths, torch.tensor(labels))
        if absent := [name for name in names if not classes.get(name)]:
            notes.append(f"no {split} images of {some(absent)}")
    train, test, valid = map(splits.get, ("train", "test", "valid"))
    return Source(names, train, test, valid, notes, warnings, test_is_valid=stands_in)


def _list(root: Path, lister: Lister, layout: Layout, notes: list[str]) -> Listed:
    listed: Listed = {}
    skipped: list[str] = []
    folders = None
    if not lister.legacy:
        root = layout.unwrapped(root)
        folders = layout.classes_above_splits(root)
    if folders is None:
        folders = {}
        for split, top in layout.split_folders(root).items():
            if not lister.legacy and (annotated := _annotated(top, lister, notes)):
                listed[split] = annotated
                continue
            folders[split] = [(path.name, path) for path in lister.subfolders(top)]
            loose = (entry.path for entry in lister.entries(top) if not entry.is_dir())
            skipped += filter(lister.is_image, loose)

    def walk() -> Iterator[None]:
        for split, classes in folders.items():
            for name, folder in classes:
                images: list[str] = []
                others: list[str] = []
                for path in lister.walk(folder):
                    (images if lister.is_image(path) else others).append(path)
                    yield
                if not _holds_only_runs(folder, images):
                    # macOS stores an accent as a separate character, and other systems do not.
                    name = unicodedata.normalize("NFC", name)
                    listed.setdefault(split, {}).setdefault(name, []).extend(images)
                    skipped.extend(others)

    for _ in with_progress(walk(), "listing"):
        pass
    if skipped:
        notes.append(f"skipped, as not an image in a class folder: {some(skipped)}")
    return {split: classes for split, classes in listed.items() if any(classes.values())}


def _annotated(folder: Path, lister: Lister, notes: list[str]) -> dict[str, list[str]] | None:
    """Tiny ImageNet keeps its validation images in one folder, and their classes in a file."""
    table = folder / f"{folder.name}_annotations.txt"
    if not table.is_file() or [x.name for x in lister.subfolders(folder)] != ["images"]:
        return None
    unused = {os.path.basename(path): path for path in lister.walk(folder / "images")}
    classes: dict[str, list[str]] = {}
    for row, written in read_rows(table):
        cells = written if written[1:] else written[0].split()
        if len(cells) < 2 or cells[0] not in unused:
            raise InputError(
                f"{table}, row {row}: expected a file of {folder / 'images'} that no other row "
                f"names, and its class; found {' '.join(cells)[:80]!r}"
            )
        classes.setdefault(cells[1], []).append(unused.pop(cells[0]))
    notes.append(f"the classes of {folder} are those in {table.name}")
    if unused:
        notes.append(f"skipped, as not in {table.name}: {some(list(unused.values()))}")
    return {name: sorted(paths) for name, paths in classes.items()}


def _match_letter_case(listed: Listed, notes: list[str]) -> list[str]:
    """Read test/Cat as train/cat, unless one split has both spellings. Returns warnings."""
    twins: set[str] = set()
    for classes in listed.values():
        twins |= {key for key, count in Counter(map(class_key, classes)).items() if count > 1}
    spellings: dict[str, str] = {}
    for split in sorted(listed, key=lambda split: split != "train"):
        for name in list(listed[split]):
            key = class_key(name)
            if key not in twins and (usual := spellings.setdefault(key, name)) != name:
                notes.append(f"{split} class {name} is read as {usual}")
                listed[split][usual] = listed[split].pop(name)
    names = {name for classes in listed.values() for name in classes if class_key(name) in twins}
    shown = some([repr(name) for name in sorted(names, key=lambda x: (class_key(x), x))], 6)
    warning = f"these are separate classes, though only letter case or spaces differ: {shown}"
    return [warning] if names else []


def _check_held_out(listed: Listed, notes: list[str]) -> None:
    train = listed.get("train", {})
    for split, classes in list(listed.items()):
        if not train or train.keys() & classes.keys():
            continue
        if len(classes) > 1:
            raise InputError(
                f"the {split} classes ({some(list(classes))}) are none of the training classes "
                f"({some(list(train))}); give their folders the same names"
            )
        notes.append(f"skipped, as unlabelled: the {split} images in folder {min(classes)}")
        del listed[split]


def _holds_only_runs(folder: Path, images: list[str]) -> bool:
    """Under `--data .` the trainer's own output lies beside the classes."""
    if any(os.path.basename(path) not in PICTURES for path in images):
        return False
    return folder.name == RUNS.name or any(folder.rglob(LOCK)) or any(folder.rglob(SPEC))
