"""Finding the image files that a table's cells name."""

import os
import re
import unicodedata
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from .._text import with_progress
from .listing import EXTENSIONS, Lister

Parts = tuple[str, ...]  # of a path


class Locator:
    """Looks for a path from the table's folder, and then for the end of a path below it."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.lister = folder, Lister()

    def files(self, cell: str) -> list[str]:
        """The files that it could name. Only the first two of many are given."""
        if os.path.isfile(path := self._path(cell)):
            return [path]
        return self._files.find(cell) if cell else []

    def folders(self, cell: str) -> list[str]:
        """Likewise, of folders."""
        if _parts(cell) and os.path.isdir(path := self._path(cell)):
            return [path]
        return self._folders.find(cell) if cell else []

    def images_in(self, folder: str | Path) -> list[str]:
        paths = with_progress(self.lister.walk(folder), "listing")
        return list(filter(self.lister.is_image, paths))

    def _path(self, cell: str) -> str:
        return os.path.normpath(os.path.join(self.folder, cell.replace("\\", "/")))

    @cached_property
    def _files(self) -> "_Index":
        return _Index(self.folder, self.images_in(self.folder), _WITHOUT_EXTENSION)

    @cached_property
    def _folders(self) -> "_Index":
        folders: dict[str, None] = {}
        for path in self._files.paths:
            while len(path := os.path.dirname(path)) > len(str(self.folder)):
                folders[path] = None
        return _Index(self.folder, folders, _WITHOUT_LETTER)


_WITHOUT_EXTENSION = re.compile(rf"(.+)(?:{'|'.join(map(re.escape, EXTENSIONS))})", re.DOTALL)
_WITHOUT_LETTER = re.compile(r"[a-z](\d+)")  # MIMIC keeps study 50414267 in s50414267


class _Index:
    """Paths by their last parts, so that a lookup takes no longer when many share a name."""

    def __init__(self, root: Path, paths: Iterable[str], short_name: re.Pattern[str]) -> None:
        self.root, self.paths, self.short_name = root, list(paths), short_name
        self.by_length: dict[int, dict[Parts, tuple[str, ...]]] = {}

    def find(self, cell: str) -> list[str]:
        """Those whose folders agree with the cell's as far as both go."""
        parts = _parts(cell)
        ends = self._ends(len(parts)) if parts else {}
        return [path for at in range(len(parts)) for path in ends.get(parts[at:], ())][:2]

    def _ends(self, length: int) -> dict[Parts, tuple[str, ...]]:
        length = min(length, self._deepest)
        if length not in self.by_length:
            ends = self.by_length[length] = {}
            for path, parts in zip(self.paths, self._parts):
                end, short = parts[-length:], self.short_name.fullmatch(parts[-1])
                for key in (end, (*end[:-1], short[1])) if short else (end,):
                    ends[key] = (*ends.get(key, ())[:1], path)
        return self.by_length[length]

    @cached_property
    def _parts(self) -> list[Parts]:
        """From the root, whose own name stands in for the folder of what lies directly in it."""
        start, name = len(str(self.root)), _parts(self.root.name)
        return [x if x[1:] else name + x for x in (_parts(path[start:]) for path in self.paths)]

    @cached_property
    def _deepest(self) -> int:
        return max(map(len, self._parts), default=1)


def _parts(path: str) -> Parts:
    comparable = unicodedata.normalize("NFC", path.replace("\\", "/")).casefold()
    return tuple([part for part in comparable.split("/") if part not in ("", ".")])
