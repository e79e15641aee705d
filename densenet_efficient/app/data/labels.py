"""Reads a table's labels: a column of classes, a column of lists, or a column per finding."""

import re
from collections import Counter
from collections.abc import Collection

import torch
from torch import Tensor

from ..._text import printable, some
from .columns import BLANK, UNCERTAIN, is_finding, is_fraction, is_missing, state, states
from .config import DataConfig
from .examples import UNKNOWN, class_key
from .sheet import LABEL_NAMES, Column, Sheet, name_key, plain_integer, plain_number

_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)")
_BRACKETS = re.compile(r"\[.*\]", re.DOTALL)
_VECTOR = re.compile(r"[\[(]?\s*[01](\.0*)?([\s,;|]+[01](\.0*)?)+\s*[\])]?")
_AS_WRITTEN = "--label_separator none takes each cell as one class"


def is_no_finding(name: str) -> bool:
    return name_key(name) in ("", "nofinding", "nofindings", "none")


class Labels:
    """A table's class or finding `names`, and the label `values` of each row.

    `known` holds names that are known to be classes, in their exact spelling. Classes are in
    table order, or in alphabetical order with `by_name`; numbers are always in numerical order.
    """

    def __init__(
        self,
        sheet: Sheet,
        columns: list[Column],
        config: DataConfig,
        known: Collection[str],
        by_name: bool = False,
    ) -> None:
        self.sheet, self.config, self.known, self.by_name = sheet, config, set(known), by_name
        self.lists = False  # whether labels are lists, so that an unlisted finding is absent
        self.in_table_order: list[str] = []  # the names of a column's classes, before sorting
        self.names, self.values = list[str](), torch.zeros(len(sheet.numbers)).long()
        if not columns:
            return
        column, meanings = columns[0], {config.blank, config.uncertain}
        # A single column with integers other than 0 and 1 holds classes, not a finding.
        odd = (cell for cell, value in states(column).items() if value is None)
        alone = is_finding(column) and not any(plain_integer(x).isdecimal() for x in odd)
        is_named = LABEL_NAMES.fullmatch(column.key) and column.name not in self.known
        if columns[1:] or (
            alone and (meanings & {"0", "1"} or not (is_named or "class" in meanings))
        ):
            self.names, self.values = [column.name for column in columns], self._findings(columns)
            return
        controls = (cell for cell in column.counts if printable(cell) != cell)
        sheet.fault(column, controls, ", with a control character")
        separator = config.label_separator or self._separator(column)
        self.lists = separator != "none"
        self.names, values = self._lists(column, separator) if self.lists else self._classes(column)
        places = {cell: place for place, cell in enumerate(column.counts)}
        self.values = values[[places[cell] for cell in column.cells]]

    def of_images(self, images: list[list[int]]) -> Tensor:
        """Each image's label. `images` holds, for each image, the rows that name it."""
        several = {index: rows for index, rows in enumerate(images) if rows[1:]}
        mixed = [x for x in several.values() if (self.values[x] != self.values[x[0]]).any()]
        if mixed and not self.config.merge_rows:
            numbers = [str(self.sheet.numbers[row]) for row in mixed[0]]
            self.sheet.problems.append(
                f"{self.sheet.path}: {len(mixed):,} of {len(images):,} images have rows with "
                f"different labels, as in rows {some(numbers)}. Correct those rows, or add "
                "--merge_rows to give an image every label that any of its rows has"
            )
        if mixed and self.values.dim() == 1:
            kept = {label: x for label, x in enumerate(self.names) if not is_no_finding(x)}
            self.values = (self.values[:, None] == torch.tensor([*kept])).char()
            self.names, self.lists, self.in_table_order = [*kept.values()], True, []
        labels = self.values[[rows[0] for rows in images]]
        for index, rows in several.items():
            labels[index] = self.values[rows].amax(0)
        if labels.is_floating_point():
            return labels.masked_fill_(labels == UNCERTAIN, UNKNOWN).char()
        return labels

    def _findings(self, columns: list[Column]) -> Tensor:
        sheet, values = self.sheet, []
        for column in columns:
            own = states(column)
            advice = "If that column is not a finding, name the label columns with --label_columns"
            odd = (cell for cell in own if own[cell] is None)
            sheet.fault(column, odd, f"; a finding must be 1, 0, -1 or blank. {advice}")
            values.append([BLANK if own[cell] is None else own[cell] for cell in column.cells])
        labels = torch.tensor(values, dtype=torch.half).T.contiguous()
        zeros = (labels == 0).sum(0)
        for flag, value, cells in (("blank", BLANK, "blanks"), ("uncertain", UNCERTAIN, "-1s")):
            meaning, where = getattr(self.config, flag), labels == value
            many = [x.name for x, more in zip(columns, where.sum(0) > zeros) if more]
            if meaning in ("0", "1"):
                labels[where] = int(meaning)
            elif many and meaning != "unknown":
                sheet.problems.append(
                    f"{sheet.path}: there are more {cells} than zeros in {some(many, 5)}. Say what "
                    f"they mean: --{flag} 0 for absent, --{flag} 1 for present, or --{flag} "
                    "unknown to leave them out of the loss and the scores"
                )
        note = f"findings from columns {some([column.name for column in columns], 30)}"
        unknown = int(((labels == BLANK) | (labels == UNCERTAIN)).sum())
        sheet.notes.append(note + (f"; {unknown:,} cells unknown" if unknown else ""))
        return labels

    def _separator(self, column: Column) -> str:
        """Infers the list separator. Only | and brackets are certain; others are reported."""
        cells = [cell for cell in column.counts if cell not in self.known and not is_missing(cell)]
        if cells and all(map(_VECTOR.fullmatch, cells)) and not all(map(_NUMBER.fullmatch, cells)):
            advice = f"Give each finding a column of its own; {_AS_WRITTEN}"
            several = (x for x in cells if x.count("1") != 1)  # one-hot vectors are classes
            self.sheet.fault(column, several, f", a multi-hot vector. {advice}")
            return "none"
        if cells and column.mostly(_BRACKETS.fullmatch):
            return "printed"
        if any("|" in cell for cell in cells):
            return "|"
        distinct = list({class_key(cell): cell for cell in cells}.values())
        for separator in (";", ",", "/", "+", "space"):
            if listed := _like_a_list(distinct, separator, self.known):
                advice = f'If it is one, add --label_separator "{separator}"; {_AS_WRITTEN}'
                self.sheet.fault(column, [listed], f", which looks like a list of labels. {advice}")
                return "none"
        keys = set(map(class_key, cells))
        marked = (x for x in cells if class_key(x) != class_key(x.strip(".,:*'\"")) in keys)
        advice = f"Correct it; {_AS_WRITTEN}"
        self.sheet.fault(
            column, marked, f", which differs from another class only in punctuation. {advice}"
        )
        # Tell classes from measurements: a class has several images, and numeric classes are
        # few, or consecutive, or in a column that is named like a label.
        numbered = column.mostly(_NUMBER.fullmatch)
        counted = LABEL_NAMES.search(column.key) and not column.key.startswith("target")
        counted = counted or {*cells} in ({str(n + x) for n in range(len(cells))} for x in (0, 1))
        rare = 2 * len(cells) > max(len(column.cells), 10) and (numbered or len(cells) > 20)
        if rare or (
            numbered and (sum(map(is_fraction, cells)) > 4 or (cells[10:] and not counted))
        ):
            self.sheet.problems.append(
                f"{self.sheet.path}: column {column.name} has {len(cells):,} values, such as "
                f"{some(cells)}, which look like measurements or names rather than classes. Put "
                f"them in bins, or choose other --label_columns; {_AS_WRITTEN}"
            )
        return "none"

    def _is_unknown(self, column: Column, cell: str) -> bool:
        """Whether a cell or list item means that the label is unknown."""
        flag = "blank" if is_missing(cell) else "uncertain" if state(cell) == UNCERTAIN else None
        if not flag or cell in self.known:
            return False
        meaning = getattr(self.config, flag)
        if meaning != "unknown" and not (cell and meaning == "class"):
            advice = f"--{flag} unknown leaves such rows out"
            advice += f", and --{flag} class makes it a class" if cell else ""
            whole = [cell] if cell in column.counts else (x for x in column.counts if cell in x)
            self.sheet.fault(column, whole, f", which may mean that the label is unknown. {advice}")
        return meaning != "class" or not cell

    def _classes(self, column: Column) -> tuple[list[str], Tensor]:
        """The classes, and a label for each distinct cell."""
        names, rows = self._number(
            [[] if self._is_unknown(column, x) else [x] for x in column.counts]
        )
        self.sheet.notes.append(f"classes from column {column.name}: {some(names, 12)}")
        return names, torch.tensor([row[0] if row else UNKNOWN for row in rows])

    def _lists(self, column: Column, separator: str) -> tuple[list[str], Tensor]:
        """The findings, and a row of labels for each distinct cell."""
        lists = [
            [x for x in items(cell, separator) if not is_no_finding(x)] for cell in column.counts
        ]
        odd = {x for x in {x for xs in lists for x in xs} if self._is_unknown(column, x)}
        names, rows = self._number([[x for x in xs if x not in odd] for xs in lists])
        # A blank means no finding, unless other rows write that explicitly, as [] or None.
        blanks = {x for x in column.counts if not x or (separator == "printed" and is_missing(x))}
        says_none = any(not own and x not in blanks for x, own in zip(column.counts, lists))
        meaning = self.config.blank or ("unknown" if separator == "printed" else None)
        if says_none and not meaning:
            advice = "--blank 0 means no finding, and --blank unknown means unlabelled"
            self.sheet.fault(
                column, blanks, f", but other rows state 'no finding' explicitly. {advice}"
            )
        labels = torch.zeros(len(lists), len(names), dtype=torch.int8)
        for label, row, own, cell in zip(labels.numpy(), rows, lists, column.counts):
            if odd.intersection(own) or (cell in blanks and meaning == "unknown"):
                label[:] = UNKNOWN
            label[row] = 1
        self.sheet.notes.append(f"findings from the lists in {column.name}: {some(names, 30)}")
        return names, labels

    def _number(self, lists: list[list[str]]) -> tuple[list[str], list[list[int]]]:
        """Returns the distinct names, one spelling of each, and the lists as indices into them."""
        spellings: dict[str, list[str]] = {}
        for name, key in self._keys([*dict.fromkeys(x for xs in lists for x in xs)]).items():
            spellings.setdefault(key, []).append(name)
        usual = {
            name: min(alike, key=lambda x: (not x.isascii(), len(x)))
            for alike in spellings.values()
            for name in alike
        }
        if merged := [f"{name!r} as {other!r}" for name, other in usual.items() if name != other]:
            self.sheet.notes.append(f"read {some(merged)}")
        names = list(dict.fromkeys(usual.values()))
        self.in_table_order = names.copy()
        if self.by_name:
            names.sort()
        if all(_NUMBER.fullmatch(plain_number(name)) for name in names):
            names.sort(key=lambda name: (float(plain_number(name).replace(",", ".")), name))
        elif set(map(state, names)) == {0, 1}:  # so that output 1 is yes
            names.sort(key=lambda name: state(name) == 1)
        places = {name: place for place, name in enumerate(names)}
        return names, [[places[usual[name]] for name in row] for row in lists]

    def _keys(self, names: list[str]) -> dict[str, str]:
        """Normalises names: 1.0 is class 1, but among codes like 401.1, 250.0 is not 250.00."""
        keys = {name: name if self.lists else plain_number(name) for name in names}
        padded = Counter(plain_integer(x) for x in set(keys.values()) if re.search("[.,]", x))
        codes = self.lists or any(map(is_fraction, keys.values())) or max([0, *padded.values()]) > 1
        keys = {name: class_key(x if codes else plain_integer(x)) for name, x in keys.items()}
        known_counts = Counter(key for name, key in keys.items() if name in self.known)
        return {name: name if known_counts[key] > 1 else key for name, key in keys.items()}


def _like_a_list(cells: list[str], separator: str, known: Collection[str]) -> str | None:
    """Finds a cell that looks like a label list, not a class of two words such as grey cat."""
    lists = {
        x: frozenset(items(x, separator)) for x in (*cells, *known) if not _NUMBER.fullmatch(x)
    }
    lists |= {x: frozenset([x]) for x in cells if x not in lists}
    uses = Counter(item for own in lists.values() for item in own)
    several = [x for x in cells if len(lists[x]) > 1]
    recurring = [x for x in several if separator == ";" or min(map(uses.__getitem__, lists[x])) > 1]
    sets = Counter(lists.values())
    for cell in recurring:
        own = lists[cell]
        if separator == ";" or sets[own] > 1 or any(own - {item} in sets for item in own):
            return cell
    # Lists of equal length are recognised by an item that is first in one and last in another.
    firsts, lasts = ({items(x, separator)[end] for x in several} for end in (0, -1))
    return recurring[0] if 2 * len(recurring) > len(cells) and firsts & lasts else None


def items(cell: str, separator: str) -> list[str]:
    """Splits a cell into labels. The separator "printed" reads a Python, NumPy or JSON list."""
    if separator != "printed":
        parts = cell.strip("[]").split(None if separator == "space" else separator)
        parts = cell.split("|") if separator == "|" else [x.strip(" '\"") for x in parts]
    elif is_missing(cell):
        parts = []
    else:
        inside = cell[1:-1] if _BRACKETS.fullmatch(cell) else cell
        parts = [x for _, x in re.findall(r"""(?:^|(?<=[\s,(\[]))(['"])(.*?)\1""", inside)]
        parts = parts or inside.split(None if re.fullmatch(r"[\d\s.]+", inside) else ",")
    return [part.strip() for part in parts if part.strip()]
