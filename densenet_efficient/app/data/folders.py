"""Image files in one folder for each class, with or without splits."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Collection
from pathlib import Path

import torch

from ..._text import some
from ...errors import InputError
from ..files import LOCK, PICTURES, RUNS, SPEC
from .config import DataConfig
from .examples import SPLITS, Examples, Source, class_key
from .groups import group_by_path, match
from .layouts import Layout
from .listing import EXTENSIONS, below
from .sheet import read_rows

Listed = dict[str, dict[str, list[str]]]  # paths by split and class


class NoImagesError(InputError):
    pass


def read_folders(root: Path, config: DataConfig, known: Collection[str] = ()) -> Source:
    """Lists the files without decoding them. `known` holds names that are known to be classes."""
    if not root.is_dir():
        raise NoImagesError(
            f"--data {root} must be a folder, a table of labels or one of CIFAR's tar archives"
        )
    layout, source = Layout(root, config.exclude or (), known=known), Source()
    if config.label_pattern:
        listed = _by_pattern(root, layout, config.label_pattern, source)
    else:
        listed = _by_folder(root, layout, source)
    if not listed:
        source.check()
        raise NoImagesError(
            f"--data {root} holds no data set. Expected CIFAR's batch files or archive, SVHN's "
            f"or Fashion-MNIST's files, or images as CLASS/x.jpg or train/CLASS/x.jpg "
            f"({' '.join(EXTENSIONS)}). For labels in a table, name the table itself, and for "
            "labels in the files' names, add --label_pattern. To download a data set there, add "
            "--dataset NAME" + "".join(f"\n{warning}" for warning in layout.report().warnings)
        )
    source.notes += layout.notes
    source.include(layout.report())
    _match_letter_case(listed, source)
    _check_held_out(listed, source)
    group_by_path(from_listed(listed, source), root, config, lenient=bool(known))
    return source


def from_listed(listed: Listed, source: Source) -> Source:
    if "test" not in listed and "valid" in listed:
        listed["test"], source.test_is_valid = listed.pop("valid"), True

    # All splits share one class list, so a class missing from one split shifts no labels.
    source.classes = names = sorted({name for classes in listed.values() for name in classes})
    if all(name.isdecimal() for name in names):
        names.sort(key=int)
    for split in filter(listed.__contains__, SPLITS):
        classes = listed[split]
        paths = [path for name in names for path in classes.get(name, ())]
        labels = [label for label, name in enumerate(names) for _ in classes.get(name, ())]
        source.splits[split] = Examples(torch.tensor(labels), paths)
    return source


def _by_pattern(root: Path, layout: Layout, pattern: str, source: Source) -> Listed:
    listed: Listed = {}
    unmatched, inner = [], layout.unwrapped(root)
    folders = [(split, path) for split, _, path in layout.classes_above_splits(inner)]
    for split, top in folders or layout.split_folders(inner).items():
        for path in layout.images_in(top):
            if name := match(pattern, unicodedata.normalize("NFC", below(path, root))):
                listed.setdefault(split, {}).setdefault(name, []).append(path)
            elif not holds_only_runs(Path(path).parent, [path]):
                unmatched.append(below(path, root))
    if unmatched:
        source.problems.append(
            f"--label_pattern {pattern} matches nothing in {some(unmatched)}; change it, or leave "
            "those out with --exclude"
        )
    return listed


def _by_folder(root: Path, layout: Layout, source: Source) -> Listed:
    listed: Listed = {}
    skipped: list[str] = []
    root = layout.unwrapped(root)
    folders = layout.classes_above_splits(root)
    for split, top in ({} if folders else layout.split_folders(root)).items():
        if annotated := _annotated(top, layout):
            listed[split] = annotated
        else:
            folders += [(split, path.name, path) for path in layout.subfolders(top)]
            skipped += layout.loose_images(top)
    files = layout.scan([folder for _, _, folder in folders])
    inner: dict[str, set[str]] = {}  # the classes that have each subfolder
    for (split, name, folder), (images, others) in zip(folders, files):
        if not holds_only_runs(folder, images):
            # macOS stores an accent as a separate character, and other systems do not.
            name = unicodedata.normalize("NFC", name)
            listed.setdefault(split, {}).setdefault(name, []).extend(images)
            skipped += others
            for parent in set(map(os.path.dirname, images)):
                for part in Path(parent).relative_to(folder).parts:
                    inner.setdefault(part, set()).add(name)
    _check_subfolders(inner, sorted({x for xs in listed.values() for x in xs}), layout, source)
    if skipped:
        layout.notes.append(f"skipped files that are not images in a class folder: {some(skipped)}")
    return {split: classes for split, classes in listed.items() if any(classes.values())}


def _check_subfolders(
    inner: dict[str, set[str]], tops: list[str], layout: Layout, source: Source
) -> None:
    """Reports layouts where either folder level may be the class, like fold_0/ill, fold_1/ill."""
    shared = sorted(name for name, having in inner.items() if len(having) > 1)
    sharing = {top for name in shared for top in inner[name]}
    if len(inner) == 2:  # one of two classes may be rare
        shared = sorted(inner)
    if len(shared) > 1 and 2 * len(sharing) > len(tops) and not set(tops) <= set(layout.known):
        below_flag, above_flag = (
            '--label_pattern "(?:^|/)({})/"'.format("|".join(map(re.escape, names)))
            if len(names) <= 12
            else f'--label_pattern "([^/]+){"/[^/]+" * levels_up}$"'
            for names, levels_up in ((shared, 1), (tops, 2))
        )
        source.problems.append(
            f"the folders {some(tops)} hold the same subfolders ({some(shared)}), so either level "
            f"may be the classes. Choose the subfolders with {below_flag}, or the outer folders "
            f"with {above_flag}"
        )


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
        layout.notes.append(
            f"skipped images that are not in {table.name}: {some(list(unused.values()))}"
        )
    return {name: sorted(paths) for name, paths in classes.items()}


def _match_letter_case(listed: Listed, source: Source) -> None:
    """Read test/Cat as train/cat, unless one split has both spellings."""
    counts = [Counter(map(class_key, classes)) for classes in listed.values()]
    ambiguous = {key for count in counts for key in count if count[key] > 1}
    spellings: dict[str, str] = {}
    for split in sorted(listed, key=lambda split: split != "train"):
        for name in list(listed[split]):
            key = class_key(name)
            if key not in ambiguous and (usual := spellings.setdefault(key, name)) != name:
                source.notes.append(f"{split} class {name} is read as {usual}")
                listed[split][usual] = listed[split].pop(name)
    names = {
        name for classes in listed.values() for name in classes if class_key(name) in ambiguous
    }
    shown = some([repr(name) for name in sorted(names, key=lambda x: (class_key(x), x))], 6)
    if names:
        source.warnings.append(
            f"these are separate classes, though only letter case or spaces differ: {shown}"
        )


def _check_held_out(listed: Listed, source: Source) -> None:
    train = listed.get("train", {})
    for split, classes in list(listed.items()):
        if not train or train.keys() & classes.keys():
            continue
        if len(classes) > 1:
            source.problems.append(
                f"the {split} classes ({some(list(classes))}) are none of the training classes "
                f"({some(list(train))}); give their folders the same names"
            )
        source.notes.append(f"skipped the unlabelled {split} images in {some([*classes])}")
        del listed[split]


def holds_only_runs(folder: Path, images: list[str]) -> bool:
    """Whether a folder holds only training output, which `--data .` finds beside the classes."""
    if any(os.path.basename(path) not in PICTURES for path in images):
        return False
    return folder.name == RUNS.name or any(folder.rglob(LOCK)) or any(folder.rglob(SPEC))
