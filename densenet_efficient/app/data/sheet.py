"""A CSV or Excel file as named columns of text, and the image files that its cells name."""

import csv
import gzip
import io
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import Decimal
from functools import cache
from pathlib import Path

from ..._text import some
from ...errors import InputError, reading, require, suggest
from ..text import bullets, decode
from .examples import Report
from .listing import EXTENSIONS, Lister
from .locator import Find, finders

TABLE_EXTENSIONS = (".csv", ".csv.gz", ".tsv", ".txt", ".xlsx", ".xlsm", ".xls", ".ods")
MAX_BYTES = 2**29
_IMAGE_ON_A_NEW_LINE = re.compile(rf"\n.*({'|'.join(map(re.escape, EXTENSIONS))})", re.IGNORECASE)
# These patterns match column names that `name_key` has normalised.
IMAGE_NAMES = re.compile(r"(image|img|file|path)(name|path|id|index|file)?s?")
LABEL_NAMES = re.compile(
    r"(finding|class)?(labels?|class(es|name)?|category|target|diagnosis)|dx|findings?|tags"
)

_NO_HEADER = (
    "the table lacks a header. The row above the first image must name the columns, at least two, "
    "such as file,label"
)

Row = tuple[int, tuple[str, ...]]  # its number, as a spreadsheet shows it, and its cells


def name_key(name: str) -> str:
    """Normalises a column name: ignores letter case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", name).casefold())


def plain_integer(cell: str) -> str:
    """Turns 1.0 or 1,0 into 1. Programs often write an integer column with blanks as floats."""
    return found[1] if (found := re.fullmatch(r"\+?(-?\d+)(?:[.,]0{1,2})?", cell)) else cell


def plain_number(cell: str) -> str:
    """Rewrites a number with ASCII digits and sign, and no exponent. Other text is unchanged."""
    text = unicodedata.normalize("NFKC", cell).replace("\u2212", "-")
    # The exponent must have a sign, since 1e5 could be a name.
    if re.fullmatch(r"-?\d(\.\d+)?[eE][+-]\d\d?", text):
        return f"{Decimal(text).normalize():f}"
    return text if re.fullmatch(r"[+-]?[\d.,]+", text) else cell


class Column:
    def __init__(self, name: str, cells: list[str]) -> None:
        self.name, self.key, self.cells = name, name_key(name), cells
        self.counts = Counter(cells)  # in order of appearance

    def mostly(self, fits: Callable[[str], object]) -> bool:
        """Whether most non-blank cells satisfy `fits`, so that a few typos do not hide a column."""
        filled = len(self.cells) - self.counts[""]
        return 2 * sum(n for cell, n in self.counts.items() if cell and fits(cell)) > filled


class Sheet(Report):
    """A table's columns. A list of files, with or without a header, is read as one column."""

    def __init__(self, path: Path, root: str | None = None, exclude: Sequence[str] = ()) -> None:
        if not path.is_file():
            raise InputError(f"{path} must be a table: a CSV or Excel file")
        if root and not os.path.isdir(root):
            raise InputError(f"the image root {root} of {path} must be a folder")
        super().__init__()
        self.path, self.folder = path, Path(os.path.abspath(root or path.parent))
        self.lister = Lister(self.folder, exclude)
        self._files, self._folders = map(_by_cell, finders(self.folder, self.lister, bool(root)))
        rows = read_rows(path)
        start = self._header_index(rows)
        self.header_row, header = rows[start] if start >= 0 else (0, ("file",))
        body = rows[start + 1 :]
        self.numbers = [number for number, _ in body]
        width = max(index for index, name in enumerate(header) if name) + 1
        for number, cells in body:
            # A row longer than the header has an unquoted separator. A note beside the table does
            # not count, because spreadsheets pad the header to the same width.
            if len(cells) > len(header) and (extra := next(filter(None, cells[width:]), None)):
                raise InputError(
                    f"{path}, row {number}: {extra[:80]!r} is in a column with no name; name it, "
                    "or quote the cell"
                )
        padded = (cells + ("",) * (width - len(cells)) for _, cells in body)
        self.columns = [Column(name, [*cells]) for name, cells in zip(header, zip(*padded)) if name]
        self.used: set[Column] = set()
        self.index_columns()
        repeated = any(column.counts[column.name] > 1 for column in self.columns[1:])
        if repeated and not any(IMAGE_NAMES.search(key) for key in self.by_key):
            raise InputError(f"{path}, row {self.header_row}: {_NO_HEADER}")

    def index_columns(self) -> None:
        self.by_key: dict[str, list[Column]] = {}
        for column in self.columns:
            self.by_key.setdefault(column.key, []).append(column)

    def fault(self, column: Column, cells: Iterable[str], problem: str) -> None:
        """Record a problem with the first of these cells, if there is any."""
        if (cell := next(iter(cells), None)) is not None:
            row = self.numbers[column.cells.index(cell)]
            self.problems.append(f"{self.path}, row {row}: {column.name} is {cell[:80]!r}{problem}")

    def column(self, name: str, flag: str) -> Column:
        if not (found := self.by_key.get(name_key(name))):
            names = [column.name for column in self.columns]
            raise InputError(f"{flag}: {self.path} has no column {name!r}; {suggest(name, names)}")
        return self.use(found[0])

    def present(self, name: str | None) -> str | None:
        """Returns `name` if the table has such a column, and otherwise None."""
        return name if name_key(name or "") in self.by_key else None

    def unused(self) -> list[Column]:
        return [column for column in self.columns if column not in self.used]

    def use(self, column: Column) -> Column:
        """Marks a column as used, and checks its name and encoding. Others are not checked."""
        self.used.add(column)
        if len(self.by_key[column.key]) > 1:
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

    def image_column(self, name: str | None) -> Column:
        if name:
            return self.column(name, "--image_column")
        found = [c for c in self.columns if any(map(_has_extension, c.cells[:100]))]
        plain = bool(found)
        found = found or [c for c in self.columns if any(map(self._files, c.counts))]
        named = [column for column in found if IMAGE_NAMES.fullmatch(column.key)]
        found = named or found
        if not (plain or named):
            # A label may match a file or a folder too, and a patient's folder holds studies.
            counts = {
                column: sum(bool(self._files(x) or self._folders(x)) for x in column.counts)
                for column in self.columns
                if not LABEL_NAMES.fullmatch(column.key)
            }
            most = max([1, *counts.values()])
            found = [column for column, count in counts.items() if count == most]
        if len(found) != 1:
            names = some([column.name for column in found or self.columns], 12)
            raise InputError(f"{self.path}: name the image column with --image_column ({names})")
        return self.use(found[0])

    def images(self, column: Column, skip_missing: bool) -> list[list[str]]:
        """Each row's file, or all the images in its folder."""
        images, missing, unclear, excludes = [], [], [], self.lister.excludes
        for number, cell in zip(self.numbers, column.cells):
            paths = found = self._files(cell)
            if not found and len(found := self._folders(cell)) == 1:
                paths = self.lister.images_in(found[0])
            images.append([path for path in paths if not excludes(path)] if not found[1:] else [])
            if found[1:]:
                unclear.append(f"row {number}: {cell} could be {found[0]} or {found[1]}")
            elif not (paths or excludes(cell)):
                missing.append(f"row {number}: " + (f"no file {cell}" if cell else "no name"))
        self.include(self.lister.report())
        if unclear:
            self.problems.append(
                f"{self.path}: {len(unclear):,} names match files in several folders; name the "
                f"right folder with --image_root, or the wrong one with --exclude:"
                + bullets(unclear, 3)
            )
        text = f"{len(missing):,} of {len(images):,} rows of {self.path}"
        if missing and skip_missing and any(images):
            self.warnings.append(f"skipped {text}, whose images are missing: {some(missing)}")
        elif missing:
            self.problems.append(
                f"cannot find the images of {text} in or below {self.folder} (--image_root looks "
                f"elsewhere, and --skip_missing skips them):{bullets(missing, 10)}"
                + bullets(self.lister.report().warnings)
            )
        return images

    def _header_index(self, rows: list[Row]) -> int:
        """Finds the header from the first row that names an image, since titles may precede it."""
        for names_image, among in (_has_extension, 101), (self._files, None), (self._folders, None):
            for first, (_, cells) in enumerate(rows[:among]):
                if names_image is self._folders and first == 0 and len(cells) > 1:
                    # A header's word may be a folder's name too, but not a path or a number.
                    cells = tuple(x for x in cells if re.search(r"[\d/\\]", x))
                if any(map(names_image, cells)):
                    return self._header_above(rows, first, names_image is _has_extension)
        raise InputError(
            f"{self.path} names no image file. It needs a header and then a row for each image, "
            f"with its path from {self.folder} or the name of a file below that; "
            "--image_root names another folder" + bullets(self.lister.report().warnings)
        )

    def _header_above(self, rows: list[Row], first: int, by_extension: bool) -> int:
        """The header's index, or -1 for a bare list of files."""
        above = [cells for _, cells in rows[: min(first, 100)]]
        if named := [index for index, cells in enumerate(above) if _names_image_column(cells)]:
            return named[-1]  # a row of units may follow the header
        is_table = any(any(cells[1:]) for _, cells in rows)
        if by_extension:
            # Rows above may name their files without the extension. A table's top row cannot.
            at = [*map(_has_extension, rows[first][1])].index(True)
            for index in range(is_table, len(above)):
                name = "".join(above[index][at : at + 1])
                # pandas writes 0 as the header of an unnamed column.
                is_header = IMAGE_NAMES.fullmatch(name_key(name)) or (index, name) == (0, "0")
                if not is_header and self._files(name):
                    first = index
                    break
            # Skip rows with a mistyped file name. Unlike a header, they share cells with others.
            values = {x for _, cells in rows[first:][:1000] for x in enumerate(cells) if x[1]}
            header = first - 1
            while header > 0 and not values.isdisjoint(enumerate(rows[header][1])):
                header -= 1
        else:  # the rows above may name missing files, so take the first with the most cells
            header = max(range(len(above)), key=lambda at: _filled(above[at][1:]), default=-1)
        if (header < 0 or _filled(rows[header][1]) < 2) and is_table:
            raise InputError(f"{self.path}, row {rows[first][0]}: {_NO_HEADER}")
        return header


def _by_cell(find: Find) -> Find:
    """Wraps `find` to cache its results, and to try 17 when 17.0 is not found."""
    return cache(
        lambda cell: find(cell) or (find(name) if (name := plain_integer(cell)) != cell else [])
    )


def _has_extension(cell: str) -> bool:
    return cell.lower().endswith(EXTENSIONS)


def _filled(cells: tuple[str, ...]) -> int:
    return sum(map(bool, cells))


def _names_image_column(cells: tuple[str, ...]) -> bool:
    return _filled(cells) > 1 and any(IMAGE_NAMES.fullmatch(name_key(cell)) for cell in cells)


def read_rows(path: Path) -> list[Row]:
    """The rows that are not empty, with their cells trimmed."""
    if path.suffix.lower() in (".xls", ".ods"):
        raise InputError(f"{path} is in an unsupported format; save it as CSV or .xlsx")
    if path.stat().st_size > MAX_BYTES or len(raw := _content(path)) > MAX_BYTES:
        raise InputError(f"{path} is too large for a table; the limit is 512 MiB")
    is_workbook = path.suffix.lower() in (".xlsx", ".xlsm")
    rows = _workbook(path, raw) if is_workbook else _delimited(path, decode(raw))
    clean = cache(_clean)  # most cells repeat
    cleaned = enumerate((tuple(map(clean, cells)) for cells in rows), 1)
    return [(number, cells) for number, cells in cleaned if any(cells) and cells[0][:3] != "```"]


def _content(path: Path) -> bytes:
    if path.suffix.lower() != ".gz":
        return path.read_bytes()
    with reading(path, "is not an intact gzip file ({})"), gzip.open(path) as file:
        return file.read(MAX_BYTES + 1)


def _clean(cell: str) -> str:
    if cell.isascii():
        return cell.strip("\0\x1a").strip()
    return unicodedata.normalize("NFC", re.sub("[\0\x1a\ufeff\u200b]", "", cell)).strip()


def _delimited(path: Path, text: str) -> Iterator[list[str]]:
    def reader(text: str, separator: str) -> Iterator[list[str]]:
        return csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)

    def regularity(separator: str) -> tuple[int, bool, int]:
        """Scores a separator by how evenly it splits the lines. `|` loses ties, as in `a|b`."""
        widths = Counter(len(row) for row in reader(text[:65536], separator) if len(row) > 1)
        width, count = (widths.most_common(1) or [(0, 0)])[0]
        return widths.total() + count, separator != "|", width

    number = 1
    try:
        for row in reader(text, max(",;\t|", key=regularity)):
            # Without its closing quote, a cell swallows the rows after it.
            if "\n" in "".join(row) and any(map(_IMAGE_ON_A_NEW_LINE.search, row)):
                raise csv.Error("a quote is not closed")
            yield row
            number += 1
    except csv.Error as error:
        raise InputError(f"{path}, row {number}: not valid CSV ({error})") from None


def _workbook(path: Path, raw: bytes) -> list[list[str]]:
    require(str(path), "openpyxl")
    from openpyxl import load_workbook

    sheets = {}
    with reading(path, "is not an intact Excel workbook ({})"):
        for sheet in load_workbook(io.BytesIO(raw), read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()  # some programs write them wrongly
            rows = [["" if x is None else str(x) for x in row] for row in sheet.values]
            if any(map(any, rows)):
                width = max(map(len, rows))
                sheets[sheet.title] = [row + [""] * (width - len(row)) for row in rows]
    if len(sheets) > 1:
        raise InputError(f"{path} has several sheets ({some(list(sheets))}); save one as CSV")
    return next(iter(sheets.values()), [])
