"""A run's manifest.csv: a label table of exactly the run's images, in the run's order."""

import csv
import hashlib
import io
import re
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

from ...errors import reading
from ..text import as_cell, decode, from_cell
from .columns import is_finding
from .config import DataConfig
from .examples import SPLITS, UNKNOWN, Examples, Source
from .sheet import Column, Sheet, name_key, plain_integer

_HEADER = ["file", "split", "group", "id", "digest"]  # and then `label`, or the findings


def is_manifest(path: Path) -> bool:
    """Recognises a manifest by its header, even if a spreadsheet changed separators or quotes."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return re.findall(r"\w+", decode(file.read(256)))[: len(_HEADER)] == _HEADER


def has_its_columns(sheet: Sheet) -> bool:
    """Recognises an edited manifest, which may have a title, or its columns in another order."""
    return all(map(sheet.present, _HEADER))


def fingerprint(source: Source) -> str:
    """A hash of the pixels, labels, splits and order, but not of the file paths."""
    digest = hashlib.sha256()
    for name in filter(source.splits.__contains__, SPLITS):
        own = source.splits[name]
        digest.update(name.encode() + torch.cat([own.labels.flatten(), own.digests]).numpy().data)
    return digest.hexdigest()


def to_bytes(source: Source) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    names = [as_cell(name) for name in source.classes]
    writer.writerow(_HEADER + (names if source.multi_label else ["label"]))
    for split in filter(source.splits.__contains__, SPLITS):
        own = source.splits[split]
        for path, label, digest in zip(own.paths, own.labels.tolist(), own.digests.tolist()):
            cells = [as_cell(known.get(path, "")) for known in (source.groups, source.ids)]
            labels = [names[label]] if isinstance(label, int) else label
            labels = ["" if x == UNKNOWN else x for x in labels]
            # The letter keeps a spreadsheet from taking the digest for a number.
            writer.writerow([path, split, *cells, f"h{digest % 2**64:016x}", *labels])
    return text.getvalue().encode("utf-8-sig", "surrogateescape")


def from_bytes(content: bytes, classes: list[str], multi_label: bool, origin: object) -> Source:
    """The exact inverse of `to_bytes`. It infers nothing and opens no file."""
    source, places = Source(classes), {as_cell(name): at for at, name in enumerate(classes)}
    text = content.decode("utf-8-sig", "surrogateescape")
    with reading(origin, "is not as the run wrote it ({!r}); pass an edited copy to --data"):
        header, *rows = filter(None, csv.reader(io.StringIO(text, newline="")))
        if header != _HEADER + ([*places] if multi_label else ["label"]):
            raise ValueError("its header differs")
        for split in sorted({row[1] for row in rows}, key=SPLITS.index):
            paths, _, groups, ids, digests, *cells = zip(*(x for x in rows if x[1] == split))
            if multi_label:
                states = {"": UNKNOWN, "0": 0, "1": 1}
                labels = torch.tensor([[states[x] for x in xs] for xs in cells]).char().T
            else:
                labels = torch.tensor([places[name] for name in cells[0]])
            numbers = [(int(x[1:], 16) + 2**63) % 2**64 - 2**63 for x in digests]
            source.splits[split] = Examples(labels, [*paths], digests=torch.tensor(numbers))
            source.groups |= {path: from_cell(x) for path, x in zip(paths, groups) if x}
            source.ids |= {path: from_cell(x) for path, x in zip(paths, ids) if x}
    return source


def as_table(sheet: Sheet, config: DataConfig) -> tuple[DataConfig, list[str]]:
    """Returns the config that reads a manifest passed to --data, and the manifest's class names.

    `config` may be the run's own, in which case it names the columns of the original table.
    """
    own = [sheet.by_key[name][0] for name in _HEADER]
    sheet.columns = own + [column for column in sheet.columns if column not in own]
    outputs = {name_key(from_cell(x.name)) for x in sheet.columns[len(_HEADER) :]}
    # A finding may be called `file` or `group` too, and keeps that name.
    fixed = {name: f"manifest's {name}" if name in outputs else name for name in _HEADER}
    for at, column in enumerate(sheet.columns):
        name = fixed[_HEADER[at]] if at < len(_HEADER) else from_cell(column.name)
        sheet.columns[at] = Column(name, [*map(cache(from_cell), column.cells)])
    sheet.index_columns()
    sheet.used.update(sheet.columns[2:5])
    first, *rest = sheet.columns[len(_HEADER) :] or [sheet.column("label", "--data")]
    # The user may have added columns of notes, which must not be taken for findings.
    findings = [*filter(is_finding, rest)]
    asked = tuple(filter(sheet.present, config.label_columns or ()))
    if first.key == "label":  # either the class column, or the first of several findings
        is_binary = all(map(_is_finding_value, first.counts))
        findings = [x for x in findings if is_binary and x.mostly(_is_finding_value)]
        if findings and not asked:
            both = ",".join(x.name for x in (first, *findings))
            sheet.problems.append(
                f"{sheet.path}: label and {findings[0].name} both hold 0 and 1. Add "
                f'--label_columns label if label is the class, or --label_columns "{both}" if '
                "they are all findings"
            )
        findings = [x for x in findings if not asked or x.key in map(name_key, asked)]
    names = [x.name for x in (first, *findings)]
    are_classes = first.key == "label" and not findings and "" not in first.counts

    def column_name(asked: str | None, usual: str) -> str:
        name = asked if asked and (asked == "none" or sheet.present(asked)) else usual
        return fixed.get(name_key(name), name)

    group_pattern = None if any(sheet.columns[2].counts) else config.group_pattern
    groups_from_paths = group_pattern and not config.group_column
    config = replace(
        config,
        image_column=column_name(config.image_column, "file"),
        split_column=column_name(config.split_column, "split"),
        group_column=None if groups_from_paths else column_name(config.group_column, "group"),
        group_pattern=group_pattern,
        label_columns=asked or tuple(names),
        label_separator="none",
        blank=None if are_classes else "unknown",
        uncertain=None,
    )
    return config, [*first.counts] if are_classes else names


def _is_finding_value(cell: str) -> bool:
    return plain_integer(cell) in ("1", "0", "-1", "")
