"""A table as a data set: its images, with their labels, splits and groups."""

import re
from collections.abc import Collection
from pathlib import Path

import torch

from .._text import some
from ..errors import InputError
from .config import DataConfig
from .examples import SPLITS, Examples, Source
from .groups import groups_of_rows, only_warning
from .labels import GROUP_NAMES, Labels, is_finding, label_columns
from .layouts import MORE_SPLIT_NAMES
from .sheet import LABEL_NAMES, Column, Sheet, name_key

_SPLIT_FLAG = re.compile(r"(is|in)?(train(ing)?|val(id(ation)?)?|test(ing)?)(set)?")

Image = tuple[str, list[int]]  # its path, and the rows that name it


def read_table(
    path: Path, config: DataConfig, known: Collection[str] = (), other: bool = False
) -> Source:
    """`known` has names that are certainly classes. With `other`, faulty groups only warn."""
    sheet = Sheet(path)
    notes, warnings = sheet.notes, sheet.warnings
    files = sheet.image_column(config.image_column)
    group = sheet.column(config.group_column, "--group_column") if config.group_column else None
    asked = [sheet.column(name, "--label_columns") for name in config.label_columns or ()]
    split = _split_column(sheet, config.split_column)
    rest = sheet.unused()
    columns = list(dict.fromkeys(asked)) or label_columns(sheet)

    notes.append(f"images from column {files.name}")
    found = sheet.images(files, config.skip_missing)
    labels = Labels(sheet, columns, config, known)
    splits = _splits(sheet, split) if split else ["train"] * len(found)
    images = [(path, [row]) for row, paths in enumerate(found) for path in paths]
    if config.reading_version > 2:
        images = _one_for_each_file(sheet, images, splits)
    examples = Examples(labels.of_images([rows for _, rows in images]), [x for x, _ in images])
    source = Source(labels.names, notes=notes, warnings=warnings)
    source.lists, source.first_seen = labels.lists, labels.first_seen
    for name in SPLITS:
        if own := [index for index, (_, rows) in enumerate(images) if splits[rows[0]] == name]:
            source.splits[name] = examples.take(torch.tensor(own))

    if group:
        with only_warning(source, other):
            groups = groups_of_rows(sheet, group, config)
            source.groups = {path: groups[rows[0]] for path, rows in images}
            notes.append(f"{len(set(groups)):,} groups from column {group.name}")
            _check_groups(sheet, group, groups, splits)
    elif any(paths[1:] for paths in found):  # the images of a study stay together
        source.groups = {path: files.cells[rows[0]] for path, rows in images}
    unused = sheet.unused()
    notes += [f"splits from column {split.name}"] if split else []
    notes += [f"columns not used: {some([c.name for c in unused], 12)}"] if unused else []
    if "train" in source.splits and not source.multi_label:
        seen = set(source.train.labels.tolist())
        absent = [name for label, name in enumerate(source.classes) if label not in seen]
        notes += [f"no train images of {some(absent)}"] if absent else []
    warnings += sheet.lister.warnings() + [
        f"column {c.name} repeats, so one {c.name} may be in training and in validation; "
        f'--group_column "{c.name}" prevents that'
        for c in unused
        if not (group or config.group_pattern)
        and GROUP_NAMES.fullmatch(c.key)
        and len({c.cells[rows[0]] for _, rows in images}) < len({x[0] for _, x in images})
    ]
    warnings += [
        f"column {c.name} looks like a split, but is "
        + ("learnt as a finding" if c in columns else "not used")
        + "; a split column holds the words train, val and test"
        for c in rest
        if not split and _SPLIT_FLAG.fullmatch(c.key) and is_finding(c, strictly=True)
    ]
    return source


def _one_for_each_file(sheet: Sheet, images: list[Image], splits: list[str]) -> list[Image]:
    """An image's first row is the one whose split it takes."""
    by_path: dict[str, list[int]] = {}
    for path, rows in images:
        by_path.setdefault(path, []).extend(rows)
    if len(by_path) < len(images):
        sheet.notes.append(f"{len(images):,} rows name {len(by_path):,} images")
    if torn := [path for path, rows in by_path.items() if len({splits[row] for row in rows}) > 1]:
        sheet.warnings.append(f"these have rows in two splits, and are held out: {some(torn)}")
    for path in torn:
        by_path[path].sort(key=lambda row: -SPLITS.index(splits[row]))
    return list(by_path.items())


def _split_column(sheet: Sheet, name: str | None) -> Column | None:
    if name:
        return sheet.column(name, "--split_column")
    found = [c for c in sheet.unused() if c.key == "split" and any(c.counts)] or [
        column
        for column in sheet.unused()
        if not LABEL_NAMES.fullmatch(column.key)  # "train" may be a class
        and column.mostly(lambda cell: len(cell) < 20 and name_key(cell) in MORE_SPLIT_NAMES)
    ]
    if len(found) > 1:
        names = some([column.name for column in found])
        raise InputError(f"{sheet.path}: choose the splits' column with --split_column ({names})")
    return sheet.use(found[0]) if found else None


def _splits(sheet: Sheet, column: Column) -> list[str]:
    for cell in column.counts:
        if name_key(cell) not in MORE_SPLIT_NAMES:
            raise sheet.cell_error(column, cell, "; it must be train, val or test")
    return [MORE_SPLIT_NAMES[name_key(cell)] for cell in column.cells]


def _check_groups(sheet: Sheet, column: Column, groups: list[str], splits: list[str]) -> None:
    first: dict[str, int] = {}
    for index, (group, split) in enumerate(zip(groups, splits)):
        if splits[other := first.setdefault(group, index)] != split:
            raise sheet.error(
                index,
                f"{column.name} {column.cells[index]} is in the {split} split, and on row "
                f"{sheet.numbers[other]} in the {splits[other]} split; keep it in one",
            )
