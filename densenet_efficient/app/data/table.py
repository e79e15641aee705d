"""A table as a data set: its images, with their labels, splits and groups."""

import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from ..._text import some
from . import manifest
from .columns import label_columns, splits_of_rows
from .config import DataConfig
from .examples import SPLITS, UNKNOWN, Examples, Source
from .groups import group_table
from .labels import Labels
from .sheet import Sheet


def read_table(path: Path, config: DataConfig, known: Collection[str] = ()) -> Source:
    """`known` holds names that are known to be classes: those of a model, or of other data."""
    sheet, lenient = Sheet(path, config.image_root, config.exclude or ()), bool(known)
    if is_manifest := manifest.has_its_columns(sheet):
        config, known = manifest.as_table(sheet, config)
    files = sheet.image_column(config.image_column)
    sheet.notes.append(f"images from column {files.name}")
    if config.group_column not in (None, "none"):
        sheet.column(config.group_column or "", "--group_column")
    asked = [sheet.column(name, "--label_columns") for name in config.label_columns or ()]
    splits = splits_of_rows(sheet, config.split_column)
    columns = list(dict.fromkeys(asked)) or label_columns(sheet)
    # A manifest's rows are shuffled, so their order says nothing about the order of classes.
    labels = Labels(sheet, columns, config, known, by_name=is_manifest)
    found = sheet.images(files, config.skip_missing)
    if labels.values.dim() == 1 and (unlabelled := (labels.values == UNKNOWN).nonzero()).numel():
        sheet.notes.append(f"skipped {len(unlabelled):,} rows whose class is unknown")
        for row in unlabelled[:, 0].tolist():
            found[row] = []

    rows = rows_by_image(found, splits)
    if (count := sum(map(len, rows.values()))) > len(rows):
        sheet.notes.append(f"{count:,} rows name {len(rows):,} images")
    if torn := [path for path, own in rows.items() if splits[own[0]] != splits[own[-1]]]:
        sheet.notes.append(f"{len(torn):,} images have rows in two splits, and are held out")
    examples = Examples(labels.of_images(list(rows.values())), list(rows))
    source = Source(labels.names, lists=labels.lists)
    first = {path: own[0] for path, own in rows.items()}
    for name in SPLITS:
        if own := examples.where([splits[row] == name for row in first.values()]):
            source.splits[name] = own
    ids = sheet.columns[3] if is_manifest else files
    source.ids = {path: ids.cells[row] for path, row in first.items() if ids.cells[row]}
    for paths in filter(lambda paths: paths[1:], found):  # the images of a study stay together
        source.groups |= dict.fromkeys(paths, os.path.commonpath(paths))
    group_table(source, sheet, first, config, lenient)
    if unused := [column.name for column in sheet.unused()]:
        sheet.notes.append(f"columns not used: {some(unused, 12)}")
    sheet.include(source)
    return replace(source, notes=sheet.notes, warnings=sheet.warnings, problems=sheet.problems)


def rows_by_image(found: list[list[str]], splits: list[str]) -> dict[str, list[int]]:
    """The rows that name each image. The first row listed decides the image's split."""
    rows: dict[str, list[int]] = {}
    for row, paths in enumerate(found):
        for path in paths:
            rows.setdefault(path, []).append(row)
    for own in filter(lambda own: own[1:], rows.values()):
        own.sort(key=lambda row: -SPLITS.index(splits[row]))
    return rows
