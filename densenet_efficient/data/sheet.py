"""A CSV or Excel file as named columns of text, and the image files that its cells name."""

import csv
import io
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from .._text import decode, some, with_progress
from ..errors import InputError, require, suggest
from .listing import EXTENSIONS, Lister

TABLE_EXTENSIONS = (".csv", ".tsv", ".txt", ".xlsx", ".xlsm", ".xls", ".ods")
MAX_BYTES = 2**29
_IMAGE_ON_A_NEW_LINE = re.compile(rf"\n.*({'|'.join(map(re.escape, EXTENSIONS))})", re.IGNORECASE)
IMAGE_NAMES = re.compile(r"(image|img|file|path)(name|path|id|index|file)?s?")  # folded

Row = tuple[int, list[str]]  # its number, as a spreadsheet shows it, and its cells


def fold(name: str) -> str:
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", name).casefold())


@dataclass(frozen=True, eq=False)
class Column:
    name: str
    cells: list[str]


class Locator:
    """Finds a file by its path from the table's folder, or by its name anywhere below."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.lister = folder, Lister()

    def matches(self, cell: str) -> list[str]:
        written = cell.replace("\\", "/")
        if os.path.isfile(path := os.path.join(self.folder, written)):
            return [os.path.normpath(path)]
        parts = [part for part in _comparable(written).split("/") if part not in ("", ".")]
        found = []
        for path in self._by_name.get(parts[-1], ()) if parts else ():
            # Its folders must agree with the cell's as far as both go.
            folders = _comparable(path[len(str(self.folder)) :]).split("/")[1:-1]
            folders = folders or [_comparable(self.folder.name)]
            if all(a == b for a, b in zip(reversed(folders), reversed(parts[:-1]))):
                found.append(path)
        return found

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        index: dict[str, list[str]] = {}
        for path in with_progress(self.lister.walk(self.folder), "listing"):
            if self.lister.is_image(path):
                name = _comparable(os.path.basename(path))
                stem = name.rpartition(".")[0] if name.endswith(EXTENSIONS) else name
                for key in {name, stem}:
                    index.setdefault(key, []).append(path)
        return index


def _comparable(path: str) -> str:
    return unicodedata.normalize("NFC", path.replace("\\", "/")).casefold()


class Sheet:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.locator = Locator(Path(os.path.abspath(path)).parent)
        rows = [
            (number, cells)
            for number, cells in _read_rows(path)
            if any(cells) and cells[0][:3] != "```"
        ]
        start = self._header_index(rows)
        (self.header_row, header), body = rows[start], rows[start + 1 :]
        self.numbers = [number for number, _ in body]
        width = max(index for index, name in enumerate(header) if name) + 1
        for index, (_, cells) in enumerate(body):
            if extra := next(filter(None, cells[width:]), None):
                raise self.error(
                    index, f"{extra[:80]!r} is in a column with no name; name it, or quote the cell"
                )
        self.columns = [
            Column(name, [cells[index] if index < len(cells) else "" for _, cells in body])
            for index, name in enumerate(header)
            if name
        ]

    def error(self, index: int, message: str) -> InputError:
        return InputError(f"{self.path}, row {self.numbers[index]}: {message}")

    def column(self, name: str, flag: str) -> Column:
        found = [column for column in self.columns if fold(column.name) == fold(name)]
        if not found:
            names = [column.name for column in self.columns]
            raise InputError(f"{flag}: {self.path} has no column {name!r}; {suggest(name, names)}")
        return self.checked(found[0])

    def checked(self, column: Column) -> Column:
        """For one that is used. The others may hold anything."""
        if sum(fold(other.name) == fold(column.name) for other in self.columns) > 1:
            raise InputError(
                f"{self.path}, row {self.header_row}: two columns are named {column.name!r}"
            )
        for number, text in zip((self.header_row, *self.numbers), (column.name, *column.cells)):
            if "\ufffd" in text:
                raise InputError(
                    f"{self.path}, row {number}: {text[:80]!r} is in an unknown encoding; save "
                    "the table as 'CSV UTF-8' or as .xlsx"
                )
        return column

    def _header_index(self, rows: list[Row]) -> int:
        """Titles may stand above the header, so it is found from the first row of an image."""
        for index, (_, cells) in enumerate(rows):
            if any(cell.lower().endswith(EXTENSIONS) for cell in cells):
                return self._above(rows, index, _past_values(rows, index))
            if index == 100:
                break
        for index, (_, cells) in enumerate(rows[:100]):
            if any(map(self.locator.matches, filter(None, cells))):
                # The rows above may name missing files, so take the first that is as full.
                filled = [sum(map(bool, cells)) for _, cells in rows[:index]]
                return self._above(rows, index, filled.index(max(filled)) if filled else -1)
        raise InputError(
            f"{self.path} names no image file. It needs a header and then a row for each image, "
            f"with its path from {self.locator.folder} or the name of a file below that"
        )

    def _above(self, rows: list[Row], first: int, header: int) -> int:
        for index, (_, cells) in enumerate(rows[:first]):  # a row of units may lie between
            if sum(map(bool, cells)) > 1 and any(IMAGE_NAMES.fullmatch(fold(x)) for x in cells):
                header = index
        if header < 0 or sum(map(bool, rows[header][1])) < 2:
            raise InputError(
                f"{self.path}, row {rows[first][0]}: the row above the first image must name "
                "the columns, at least two, such as file,label"
            )
        return header


def _past_values(rows: list[Row], first: int) -> int:
    """The nearest row above `first` that shares no cell with its columns, as a header does not.

    A row whose file lacks its extension, or has it mistyped, must not be taken for the header.
    """
    values = {pair for _, cells in rows[first:][:1000] for pair in enumerate(cells) if pair[1]}
    index = first - 1
    while index > 0 and not values.isdisjoint(enumerate(rows[index][1])):
        index -= 1
    return index


def _read_rows(path: Path) -> list[Row]:
    if path.suffix.lower() in (".xls", ".ods"):
        raise InputError(f"{path} is in a format that is not read; save it as CSV or .xlsx")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is too large for a table; the limit is 512 MiB")
    is_workbook = path.suffix.lower() in (".xlsx", ".xlsm")
    rows = _workbook(path) if is_workbook else _delimited(path)
    return [(number, [*map(_clean, cells)]) for number, cells in enumerate(rows, 1)]


def _clean(cell: str) -> str:
    if cell.isascii():
        return cell.strip("\0\x1a").strip()
    return unicodedata.normalize("NFC", re.sub("[\0\x1a\ufeff\u200b]", "", cell)).strip()


def _delimited(path: Path) -> list[list[str]]:
    text = decode(path.read_bytes())

    def reader(text: str, separator: str) -> Iterator[list[str]]:
        return csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)

    def regularity(separator: str) -> tuple[int, bool, int]:
        """Lines that it cuts into equally many cells. The header decides against `a|b` lists."""
        widths = Counter(len(row) for row in reader(text[:65536], separator) if len(row) > 1)
        width, count = (widths.most_common(1) or [(0, 0)])[0]
        return widths.total() + count, separator != "|", width

    rows: list[list[str]] = []
    try:
        lines = reader(text, max(",;\t|", key=regularity))
        for row in lines:
            # Without its closing quote, a cell swallows the rows after it.
            if any(cell.count("\n") and _IMAGE_ON_A_NEW_LINE.search(cell) for cell in row):
                raise csv.Error("a quote is not closed")
            rows.append(row)
    except csv.Error as error:
        raise InputError(f"{path}, row {len(rows) + 1}: not valid CSV ({error})") from None
    return rows


def _workbook(path: Path) -> list[list[str]]:
    require(str(path), "openpyxl")
    from openpyxl import load_workbook

    try:
        with path.open("rb") as file:
            book = load_workbook(file, read_only=True, data_only=True)
            sheets = {}
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # some programs write them wrongly
                rows = [["" if x is None else str(x) for x in row] for row in sheet.values]
                if any(map(any, rows)):
                    sheets[sheet.title] = rows
    except MemoryError:
        raise
    except Exception as error:  # a damaged workbook can fail in any way
        raise InputError(f"{path} is not a whole Excel workbook ({error})") from None
    if len(sheets) > 1:
        raise InputError(f"{path} has several sheets ({some(list(sheets))}); save one as CSV")
    return next(iter(sheets.values()), [])
