"""A table's labels: a column of classes, one of lists, or a column for each finding."""

import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache

import torch
from torch import Tensor

from .._text import printable, some
from ..errors import InputError
from .config import DataConfig
from .examples import UNKNOWN, class_key
from .sheet import IMAGE_NAMES, LABEL_NAMES, Column, Sheet, name_key, plain_integer, plain_number

# Columns' names, as `name_key` spells them.
GROUP_NAMES = re.compile(r"(patient|subject|study|case|group|lesion)(id|number|no)?")
_ABOUT = re.compile(  # they describe an image, and are labels only if a flag says so
    r"id|index|(patient)?(sex|gender|age)|(is)?(fe)?male|k?fold|notes?|comments?|date"
    r"|is(valid|val|test|train)|followup#?|width|height"
)
# Of an image's rows the highest counts: 1 outranks uncertain, then 0, then blank.
_UNCERTAIN, _BLANK = 0.5, UNKNOWN
_NUMBERS = {1.0: 1, 0.0: 0, -1.0: _UNCERTAIN}
_STATES = {
    **dict.fromkeys(("true", "yes", "y"), 1),
    **dict.fromkeys(("false", "no", "n"), 0),
    **dict.fromkeys(("", "na", "n/a", "#n/a", "nan", "null"), _BLANK),
}
_MANY_UNKNOWN = 0.2  # of the findings' cells
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)")
_BRACKETS = re.compile(r"\[.*\]", re.DOTALL)


@lru_cache(4096)
def _state(cell: str) -> float | None:
    """What a cell says of a finding, if it says anything."""
    text = name_key(cell) if cell.isalpha() else plain_number(cell).lower()
    with suppress(ValueError):
        return _NUMBERS.get(float(text.replace(",", ".")), _STATES.get(text))
    return _STATES.get(text)


def _odd_cells(column: Column) -> list[str]:
    """Its distinct cells that a finding's column cannot hold."""
    return [cell for cell in column.counts if _state(cell) is None]


def is_finding(column: Column, strictly: bool = False) -> bool:
    return not _odd_cells(column) if strictly else column.mostly(lambda x: _state(x) is not None)


def is_missing(cell: str) -> bool:
    return _state(cell) == _BLANK or _is_error(cell)


def _is_error(cell: str) -> bool:
    return cell.startswith("#") and cell.isupper()  # as in #N/A and #REF!


def is_no_finding(name: str) -> bool:
    return name_key(name) in ("", "nofinding", "nofindings", "none")


def label_columns(sheet: Sheet) -> list[Column]:
    """The unused columns that hold the labels, where no other reading is likely."""
    rest = sheet.unused()
    possible = [
        column
        for column in rest
        if (any(column.counts) or LABEL_NAMES.fullmatch(column.key))
        and not any(kind.fullmatch(column.key) for kind in (_ABOUT, GROUP_NAMES, IMAGE_NAMES))
    ]
    named = [column for column in possible if LABEL_NAMES.fullmatch(column.key)]
    findings = [column for column in possible if is_finding(column, strictly=bool(named))]
    if len(named) == 1 and set(findings) <= set(named):
        found = named
    elif not named and len(findings) > 1:
        found = findings
    elif len(possible) == 1 and _repeats(possible[0]):
        found = possible
    else:
        names = some([column.name for column in possible or rest], 30) or "it has no other columns"
        raise InputError(
            f"{sheet.path}: cannot tell which columns hold the labels ({names}). Name one column "
            "of classes or of a|b lists, or several of findings, with --label_columns A,B"
        )
    texts, found = [], [*map(sheet.use, found)]
    for column in (column for column in possible if column not in sheet.used):
        odd = _odd_cells(column)
        few = sum(column.counts[cell] for cell in odd) < 3
        if is_finding(column) or (few and {0, 1} & set(map(_state, column.counts))):
            sheet.warnings.append(
                f"column {column.name} is not used as a finding, since row "
                f"{sheet.numbers[column.cells.index(odd[0])]} has {odd[0][:80]!r}. Correct that, "
                "or name the labels with --label_columns"
            )
        elif not named and _repeats(column) and not all(map(_NUMBER.fullmatch, odd)):
            texts.append(column.name)
    if texts:
        sheet.warnings.append(
            f"the yes/no columns are learnt, and not the classes in {some(texts, 6)}; "
            "--label_columns chooses"
        )
    return found


def _repeats(column: Column) -> bool:
    """Whether its values repeat as classes do, unlike measurements or names."""
    names = {name for cell in column.counts for name in cell.split("|")}
    total = sum(count * (1 + cell.count("|")) for cell, count in column.counts.items())
    repeats = 2 * len(names) <= total and not any(map(_is_fraction, names))
    return repeats or is_finding(column, strictly=True)


def _is_fraction(name: str) -> bool:
    return bool(re.fullmatch(r"-?\d*[.,]\d+", plain_integer(name)))


class Labels:
    """The `names` of the outputs, and the `values` of each row.

    `known` has names that are certainly classes, and are spelled so.
    """

    def __init__(
        self, sheet: Sheet, columns: list[Column], config: DataConfig, known: Collection[str]
    ) -> None:
        self.sheet, self.config, self.known = sheet, config, set(known)
        self.old = config.reading_version < 3
        self.lists = False  # whether a row lists what is present, so that all else is absent
        self.first_seen: list[int] = []  # the outputs in the table's order
        column, fills = columns[0], config.blank or config.uncertain
        # Alone, a column with a third number may as well hold classes.
        alone = is_finding(column) and not any(
            plain_integer(x).isdecimal() for x in _odd_cells(column)
        )
        if len(columns) > 1 or (alone and (fills or not LABEL_NAMES.fullmatch(column.key))):
            self.names, self.values = [column.name for column in columns], self._findings(columns)
            return
        if fills:
            sheet.warnings.append("blank and uncertain are not used: no column holds one finding")
        for cell in column.counts:
            if printable(cell) != cell:
                raise sheet.cell_error(column, cell, ", with a control character")
        printed = not self.old and column.mostly(_BRACKETS.fullmatch) and not self._one_hot(column)
        self.lists = printed or any("|" in cell for cell in column.counts)
        self.names, values = self._lists(column, printed) if self.lists else self._classes(column)
        places = {cell: place for place, cell in enumerate(column.counts)}
        self.values = values[[places[cell] for cell in column.cells]]
        self._warn_of_names(column)

    def of_images(self, images: list[list[int]]) -> Tensor:
        """The labels of images, from the rows that name each."""
        several = {index: rows for index, rows in enumerate(images) if rows[1:]}
        if self.values.dim() == 1:
            classes = self.values.tolist()
            if mixed := [rows for rows in several.values() if len({classes[x] for x in rows}) > 1]:
                self._classes_to_findings(mixed)
        labels = self.values[[rows[0] for rows in images]]
        for index, rows in several.items():
            labels[index] = self.values[rows].amax(0)
        if labels.is_floating_point():
            return labels.masked_fill_(labels == _UNCERTAIN, UNKNOWN).char()
        return labels

    def _classes_to_findings(self, mixed: list[list[int]]) -> None:
        numbers = [str(self.sheet.numbers[row]) for row in mixed[0]]
        self.sheet.warnings.append(
            f"{len(mixed):,} images have rows with different labels, as rows {some(numbers)} do, "
            "so each label is learnt as a finding. If an image has one class, correct those rows"
        )
        kept = {label: name for label, name in enumerate(self.names) if not is_no_finding(name)}
        self.values = (self.values[:, None] == torch.tensor([*kept])).char()
        self.names, self.lists, self.first_seen = [*kept.values()], True, []

    def _one_hot(self, column: Column) -> bool:
        """Cells such as [0, 1, 0] are classes."""
        rows = {cell: [*map(_state, _items(cell))] for cell in column.counts if _items(cell)}
        widths = {len(row) if set(row) <= {0, 1} else 0 for row in rows.values()}
        if len(widths) != 1 or min(widths) < 2:
            return False
        if several := [cell for cell, row in rows.items() if row.count(1) != 1]:
            self.sheet.warnings.append(
                f"{several[0]} in column {column.name} is read as one class. If it marks findings, "
                "give each a column of its own"
            )
        return True

    def _findings(self, columns: list[Column]) -> Tensor:
        sheet = self.sheet
        for column in columns:
            for cell in _odd_cells(column):
                raise sheet.cell_error(
                    column,
                    cell,
                    "; a finding must be 1, 0, -1 or blank. If that column is no finding, name "
                    "those that are with --label_columns",
                )
        labels = torch.tensor([[*map(_state, x.cells)] for x in columns], dtype=torch.half).T
        for flag, state, cells in (("blank", _BLANK, "blank"), ("uncertain", _UNCERTAIN, "-1")):
            meaning, where = getattr(self.config, flag), labels == state
            if meaning in ("0", "1"):
                labels[where] = int(meaning)
            elif meaning is None and (share := int(where.sum()) / where.numel()) >= _MANY_UNKNOWN:
                sheet.warnings.append(
                    f"{share:.0%} of the findings' cells are {cells}, and are skipped as unknown. "
                    f"If that means absent, add --{flag} 0; --{flag} unknown keeps it so"
                )
        note = f"findings from columns {some([column.name for column in columns], 30)}"
        unknown = int(((labels == _BLANK) | (labels == _UNCERTAIN)).sum())
        sheet.notes.append(note + (f"; {unknown:,} cells unknown" if unknown else ""))
        return labels.contiguous()

    def _classes(self, column: Column) -> tuple[list[str], Tensor]:
        """The classes, and a label for each distinct cell."""
        for cell in column.counts:
            if not cell or _is_error(cell):
                raise self.sheet.cell_error(column, cell, "; every image needs a class")
        names, rows = self._number([[name] for name in self._without_decimals(column)])
        self.sheet.notes.append(f"classes from column {column.name}: {some(names, 12)}")
        return names, torch.tensor(rows).flatten()

    def _without_decimals(self, column: Column) -> list[str]:
        """Class 1.0 is class 1, but among codes such as 401.1, 250.0 is not 250.00."""
        cells = list(column.counts)
        if self.old:
            return [plain_integer(cell) for cell in cells]
        cells = [cell if cell in self.known else plain_number(cell) for cell in cells]
        padded = Counter(plain_integer(cell) for cell in set(cells) if re.search("[.,]", cell))
        codes = any(map(_is_fraction, cells)) or max(padded.values(), default=0) > 1
        spellings = Counter(map(plain_integer, cells))
        if alike := sorted(cell for cell in cells if spellings[plain_integer(cell)] > 1):
            self.sheet.warnings.append(
                f"in column {column.name}, equal numbers are spelled in several ways, and are "
                f"{'separate classes' if codes else 'one class'}: {some(alike, 6)}"
            )
        return [cell if codes or cell in self.known else plain_integer(cell) for cell in cells]

    def _lists(self, column: Column, printed: bool) -> tuple[list[str], Tensor]:
        """The findings, and a row of labels for each distinct cell."""
        cells = list(column.counts)
        items = [_items(cell) if printed else cell.split("|") for cell in cells]
        names, rows = self._number(
            [[x.strip() for x in xs if not is_no_finding(x)] for xs in items]
        )
        labels = torch.zeros(len(cells), len(names), dtype=torch.int8)
        for label, row in zip(labels.numpy(), rows):
            label[row] = 1
        if printed:  # there, no finding is written []
            labels[[_state(cell) == _BLANK for cell in cells]] = UNKNOWN
        self.sheet.notes.append(
            f"findings from the lists in column {column.name}: {some(names, 30)}"
        )
        return names, labels

    def _number(self, lists: list[list[str]]) -> tuple[list[str], list[list[int]]]:
        """The names, whatever their letter case and spaces, and the lists as places among them."""
        key = str.casefold if self.old else class_key
        first: dict[str, str] = {}
        usual = {
            name: first.setdefault(key(name), name if self.old else " ".join(name.split()))
            for row in lists
            for name in row
        }
        if merged := [f"{name!r} as {other!r}" for name, other in usual.items() if name != other]:
            self.sheet.notes.append(f"read {some(merged)}")
        names = list(first.values())
        if not self.old and all(map(_NUMBER.fullmatch, names)):
            names.sort(key=lambda name: (float(name.replace(",", ".")), name))
        elif not self.old and set(map(_state, names)) == {0, 1}:  # so that output 1 is yes
            names.sort(key=lambda name: _state(name) == 1)
        places = {name: place for place, name in enumerate(names)}
        self.first_seen = [places[name] for name in first.values()]
        return names, [[places[usual[name]] for name in row] for row in lists]

    def _warn_of_names(self, column: Column) -> None:
        """Some names hint at a mistake. Each may be a real class, so none is refused."""
        names = self.names
        parts = {name: {x.strip(" []'\"") for x in re.split("[;,]", name)} for name in names}
        single = {part for own in parts.values() if len(own) == 1 for part in own}
        # Classes are few, or are called so and count up from 0 or 1, and each has several images.
        counted = LABEL_NAMES.search(column.key) and names in (
            [str(n + first) for n in range(len(names))] for first in (0, 1)
        )
        sparse = (len(names) > 10 and not counted) or 2 * len(names) > max(len(column.cells), 10)
        measured = (sparse or sum(map(_is_fraction, names)) > 4) and not self.lists
        kinds = {
            "If they mean unknown, remove their rows": [
                name for name in names if _state(name) in (_UNCERTAIN, _BLANK)
            ],
            "If they list several findings, write them as a|b": [
                name for name, own in parts.items() if len(own) > 1 and own <= single
            ],
            "They look like measurements, which the trainer cannot regress; put them in bins": (
                names if measured and column.mostly(_NUMBER.fullmatch) else []
            ),
        }
        self.sheet.warnings += [
            f"in column {column.name}, these are learnt as labels of their own: {some(xs)}. {why}"
            for why, xs in kinds.items()
            if xs
        ]


def _items(cell: str) -> list[str]:
    """The items of a list as Python, NumPy or JSON prints it."""
    if _state(cell) == _BLANK:
        return []
    inside = cell[1:-1] if _BRACKETS.fullmatch(cell) else cell
    if quoted := re.findall(r"""(?:^|(?<=[\s,(\[]))(['"])(.*?)\1""", inside):
        return [item for _, item in quoted]
    return [
        item.strip() for item in inside.split(None if re.fullmatch(r"[\d\s.]+", inside) else ",")
    ]
