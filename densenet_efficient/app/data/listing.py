"""Finding image files under a folder."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from ..._text import some
from ..text import progress_bar
from .examples import Report

PICTURE_EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif"),
    *(".tif", ".tiff", ".webp", ".ppm", ".pgm", ".pbm", ".pnm"),
)
EXTENSIONS = (*PICTURE_EXTENSIONS, ".dcm", ".dicom")
VOLUME_EXTENSIONS = (".nii", ".nii.gz", ".nrrd", ".mha", ".mhd", ".mgz")
ONLY_2D = (
    "the trainer is 2D. Save slices as images, or train in 3D with densenet_efficient.convert in "
    "a MONAI loop, as in docs/data.md under Volumes"
)
_CLUTTER = ("__macosx", "@eadir", "thumbs.db", "desktop.ini", "__pycache__", "dicomdir")


def visible_entries(folder: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        kept = [e for e in entries if not e.name.startswith(".") and e.name.lower() not in _CLUTTER]
    return sorted(kept, key=lambda entry: entry.name)


def below(path: str, root: str | Path) -> str:
    """The path relative to `root`, with forward slashes. A path outside `root` is kept in full."""
    return path.removeprefix(os.path.join(root, "")).replace(os.sep, "/")


def is_dicom(path: str) -> bool:
    """Checks the content, since scanners often write files without an extension."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as file:
        return file.read(132)[128:] == b"DICM"


@dataclass
class Lister:
    """Lists files, following symbolic links, and records what it skips."""

    root: str | Path = ""
    exclude: Sequence[str] = ()  # globs, matched against whole path components below `root`
    excluded: set[str] = field(default_factory=set)
    dangling: set[str] = field(default_factory=set)
    upward: set[str] = field(default_factory=set)
    volumes: set[str] = field(default_factory=set)

    def entries(self, folder: str | Path) -> list[os.DirEntry[str]]:
        found = (e for e in visible_entries(folder) if not self.excludes(e.path))
        return [entry for entry in found if not entry.is_symlink() or self._follows(entry.path)]

    def excludes(self, path: str) -> bool:
        if not self.exclude:
            return False
        parts = f"/{below(path, self.root)}/".lower()
        globs = (glob.replace("\\", "/").strip("/").lower() for glob in self.exclude)
        if any(fnmatchcase(parts, f"*/{glob}/*") for glob in globs):
            self.excluded.add(path)
        return path in self.excluded

    def subfolders(self, folder: str | Path) -> list[Path]:
        return [Path(entry.path) for entry in self.entries(folder) if entry.is_dir()]

    def walk(self, folder: str | Path, chain: tuple[str, ...] = ()) -> Iterator[str]:
        """Yields visible files recursively, in order. `chain` holds the ancestors' real paths."""
        chain = chain or (os.path.realpath(folder),)
        for entry in self.entries(folder):
            if not (os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir()):
                yield entry.path
                continue
            real = chain[-1] + os.sep + entry.name
            if (real := os.path.realpath(real) if entry.is_symlink() else real) not in chain:
                yield from self.walk(entry.path, (*chain, real))

    def scan(self, folders: Sequence[str | Path]) -> list[tuple[list[str], list[str]]]:
        """The images below each folder, and its other files."""
        found = [(list[str](), list[str]()) for _ in folders]
        walked = ((lists, x) for lists, folder in zip(found, folders) for x in self.walk(folder))
        for (images, others), path in progress_bar(walked, "listing", unit=" files"):
            (images if self.is_image(path) else others).append(path)
        return found

    def images_in(self, folder: str | Path) -> list[str]:
        return self.scan([folder])[0][0]

    def loose_images(self, folder: Path) -> list[str]:
        return [e.path for e in self.entries(folder) if not e.is_dir() and self.is_image(e.path)]

    def is_image(self, path: str) -> bool:
        if path.lower().endswith(VOLUME_EXTENSIONS):
            self.volumes.add(path)
        return path.lower().endswith(EXTENSIONS) or is_dicom(path)

    def report(self) -> Report:
        kinds = {
            "skipped broken links: {}": self.dangling,
            "skipped links to their own parent folders: {}": self.upward,
            "skipped 3D volumes: {}; " + ONLY_2D: self.volumes,
        }
        warnings = [text.format(some(sorted(paths))) for text, paths in kinds.items() if paths]
        note = f"--exclude leaves out {some(sorted(self.excluded)) or 'nothing'}"
        return Report(notes=[note] if self.exclude else [], warnings=warnings)

    def _follows(self, link: str) -> bool:
        if not os.path.exists(link):
            if link.lower().endswith(EXTENSIONS):
                return True  # it will be reported as an unreadable image
            self.dangling.add(link)
            return False
        if not os.path.isdir(link):
            return True
        target = Path(link).resolve()
        above = Path(os.path.abspath(link)).parents
        if any(parent.resolve().is_relative_to(target) for parent in above):
            self.upward.add(link)
            return False
        return True
