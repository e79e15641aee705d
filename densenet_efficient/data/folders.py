"""Image files in one folder for each class, with or without splits."""

import os
import unicodedata
from collections import Counter
from collections.abc import Collection
from pathlib import Path

import torch

from .._files import LOCK, PICTURES, RUNS, SPEC
from .._text import some
from ..errors import InputError
from .examples import SPLITS, Examples, Source, class_key
from .layouts import Layout
from .listing import EXTENSIONS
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
    layout = Layout(legacy, known=known)
    if not (listed := _list(root, layout)):
        raise NoImagesError(
            f"--data {root} holds no data set. Expected CIFAR's batch files or archive, SVHN's "
            f"or Fashion-MNIST's files, or images as CLASS/x.jpg or train/CLASS/x.jpg "
            f"({' '.join(EXTENSIONS)}). For labels in a table, name the table itself. To "
            "download a data set there, add --dataset NAME"
            + "".join(f"\n{warning}" for warning in layout.warnings())
        )
    source = Source(notes=layout.notes, warnings=layout.warnings())
    if not legacy:
        _match_letter_case(listed, source)
        _check_held_out(listed, source.notes)
    if "test" not in listed and "valid" in listed:
        listed["test"], source.test_is_valid = listed.pop("valid"), True

    # One list for all splits, so a class that one of them lacks moves no label.
    source.classes = names = sorted({name for classes in listed.values() for name in classes})
    if all(name.isdecimal() for name in names):
        names.sort(key=int)
    for split in filter(listed.__contains__, SPLITS):
        classes = listed[split]
        paths = [path for name in names for path in classes.get(name, ())]
        labels = [label for label, name in enumerate(names) for _ in classes.get(name, ())]
        source.splits[split] = Examples(torch.tensor(labels), paths)
        if absent := [name for name in names if not classes.get(name)]:
            source.notes.append(f"no {split} images of {some(absent)}")
    return source


def _list(root: Path, layout: Layout) -> Listed:
    listed: Listed = {}
    skipped: list[str] = []
    root = root if layout.legacy else layout.unwrapped(root)
    folders = [] if layout.legacy else layout.classes_above_splits(root)
    for split, top in ({} if folders else layout.split_folders(root)).items():
        if not layout.legacy and (annotated := _annotated(top, layout)):
            listed[split] = annotated
        else:
            folders += [(split, path.name, path) for path in layout.subfolders(top)]
            skipped += layout.loose_images(top)
    files = layout.scan([folder for _, _, folder in folders])
    for (split, name, folder), (images, others) in zip(folders, files):
        if not _holds_only_runs(folder, images):
            # macOS stores an accent as a separate character, and other systems do not.
            name = unicodedata.normalize("NFC", name)
            listed.setdefault(split, {}).setdefault(name, []).extend(images)
            skipped += others
    if skipped:
        layout.notes.append(f"skipped, as not an image in a class folder: {some(skipped)}")
    return {split: classes for split, classes in listed.items() if any(classes.values())}


def _annotated(folder: Path, layout: Layout) -> dict[str, list[str]] | None:
    """Tiny ImageNet keeps its validation images in one folder, and their classes in a file."""
    table = folder / f"{folder.name}_annotations.txt"
    if not table.is_file() or [x.name for x in layout.subfolders(folder)] != ["images"]:
        return None
    unused = {os.path.basename(path): path for path in layout.walk(folder / "images")}
    classes: dict[str, list[str]] = {}
    for row, written in read_rows(table):
        cells = written if written[1:] else written[0].split()
        if len(cells) < 2 or cells[0] not in unused:
            raise InputError(
                f"{table}, row {row}: expected a file of {folder / 'images'} that no other row "
                f"names, and its class; found {' '.join(cells)[:80]!r}"
            )
        classes.setdefault(cells[1], []).append(unused.pop(cells[0]))
    layout.notes.append(f"the classes of {folder} are those in {table.name}")
    if unused:
        layout.notes.append(f"skipped, as not in {table.name}: {some(list(unused.values()))}")
    return {name: sorted(paths) for name, paths in classes.items()}


def _match_letter_case(listed: Listed, source: Source) -> None:
    """Read test/Cat as train/cat, unless one split has both spellings."""
    counts = [Counter(map(class_key, classes)) for classes in listed.values()]
    twins = {key for count in counts for key in count if count[key] > 1}
    spellings: dict[str, str] = {}
    for split in sorted(listed, key=lambda split: split != "train"):
        for name in list(listed[split]):
            key = class_key(name)
            if key not in twins and (usual := spellings.setdefault(key, name)) != name:
                source.notes.append(f"{split} class {name} is read as {usual}")
                listed[split][usual] = listed[split].pop(name)
    names = {name for classes in listed.values() for name in classes if class_key(name) in twins}
    shown = some([repr(name) for name in sorted(names, key=lambda x: (class_key(x), x))], 6)
    if names:
        source.warnings.append(
            f"these are separate classes, though only letter case or spaces differ: {shown}"
        )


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
