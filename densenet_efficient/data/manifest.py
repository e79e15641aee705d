"""A run's manifest.csv: a label table of exactly its images, in the order that it takes them."""

import csv
import hashlib
import io
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from .._text import as_cell, from_cell
from ..errors import reading
from .columns import is_finding
from .config import DataConfig
from .examples import SPLITS, UNKNOWN, Examples, Source
from .sheet import Column, Sheet

_HEADER = ["file", "split", "group", "id", "digest"]  # and then `label`, or the findings


def is_header(names: Sequence[str]) -> bool:
    return list(names[: len(_HEADER)]) == _HEADER and len(names) > len(_HEADER)


def fingerprint(source: Source) -> str:
    """Of the pixels, labels, splits and order, but not of the files' names or place."""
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
    """Exactly what `to_bytes` was given, with nothing inferred and no file opened."""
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
    """The keys that read a manifest under --data without guessing, and its class names."""
    for at, column in enumerate(sheet.columns):
        plain = {cell: from_cell(cell) for cell in column.counts}
        sheet.columns[at] = Column(from_cell(column.name), [plain[x] for x in column.cells])
    sheet.index_columns()
    sheet.used.update(sheet.columns[2:5])
    first, *rest = sheet.columns[len(_HEADER) :]  # the user may have added notes
    labels = [first] if first.name == "label" else [first, *filter(is_finding, rest)]
    keys: dict[str, Any] = {
        "image_column": "file",
        "split_column": "split",
        "label_separator": "none",
    }
    keys["group_column"] = None if config.group_pattern else "group"
    keys["label_columns"] = [column.name for column in labels]
    keys["blank"] = None if keys["label_columns"] == ["label"] else "unknown"
    given = {name: value for name in keys if (value := getattr(config, name))}
    return replace(config, **keys | given), [*filter(None, labels[0].counts)]
