"""Writes a file so that a crash or a full disk never leaves it half written."""

import contextlib
import os
from pathlib import Path

from .errors import RunError


class NotPermittedError(RunError):
    """The file is read-only or, on Windows, open in another program."""


def write_atomically(path: Path, content: bytes | str, keep_as: Path | None = None) -> None:
    """Overwrite `path` only once all of `content` is on disk. The old file moves to `keep_as`."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        if keep_as is not None and path.exists():
            path.replace(keep_as)
        partial.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        kind = NotPermittedError if isinstance(error, PermissionError) else RunError
        cause = f"{error.strerror}. What was saved before is intact"
        if not os.path.isdir(path.parent):
            cause = "its folder is gone, with all that was saved in it"
        raise kind(f"cannot write {path}: {cause}") from None
    # Makes the rename survive a power cut. Windows and some network file systems refuse it.
    with contextlib.suppress(OSError):
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
