"""A run's folder: its files, and choosing and locking it."""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

from filelock import FileLock, Timeout

from ..._files import write_atomically
from ...errors import InputError
from ..data import manifest
from ..files import CONFUSION, CURVES, LOCK, ROC, RUNS, SPEC, is_export
from ..text import warn
from . import upgrade
from .checkpoint import Checkpoint, DamagedFileError, read_checkpoint
from .config import Config
from .config_file import dump_config, read_keys
from .spec import ModelSpec


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.spec = path / SPEC
        self.model = path / "model.pt"
        self.results = path / "results.csv"
        self.manifest = path / "manifest.csv"
        self.curves = path / CURVES
        self.confusion, self.roc = path / CONFUSION, path / ROC
        self.checkpoint = path / "checkpoint.pt"
        self.previous = path / "checkpoint-previous.pt"
        self.tensorboard = path / "tensorboard"

    @classmethod
    def named(cls, path: Path) -> "RunFolder":
        """Open a run's folder, given its own path or that of its model.pt."""
        return cls(path.parent if path.name == "model.pt" else path)

    def existing(self) -> list[Path]:
        """The files that an earlier run left, with the checkpoints last."""
        pictures = (self.curves, self.confusion, self.roc)
        outputs = (self.model, self.results, *pictures, self.tensorboard, self.spec, self.config)
        return [path for path in (*outputs, self.previous, self.checkpoint) if path.exists()]

    def clear_all_but_checkpoint(self) -> None:
        """Delete an earlier run's files, including its exports, which hold the old model."""
        exports = [x for x in self.path.iterdir() if x.suffix in (".onnx", ".pt2") and x.is_file()]
        is_replaced = self.model.exists()
        exports = [x for x in exports if is_replaced and (x.stem == "model" or is_export(x))]
        listed = [self.manifest] if self.manifest.exists() else []
        # Delete the old checkpoint before the old outputs, so that it cannot be resumed.
        for path in (*exports, *listed, *reversed(self.existing())):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            elif path != self.checkpoint:
                path.unlink()

    def describe(self, config: Config, spec: ModelSpec) -> None:
        """Write config.yaml and model.json if they are missing or out of date."""
        texts = {
            self.config: dump_config(config),
            self.spec: json.dumps(asdict(spec), indent=2) + "\n",
        }
        for path, text in texts.items():
            if not (path.is_file() and path.read_bytes() == text.encode()):
                write_atomically(path, text)

    def read_config(self) -> Config:
        return Config(**upgrade.config_of_run(read_keys(self.config)))

    def read_manifest(self) -> bytes:
        """The manifest's bytes. Empty if the file is missing, or is a user's table of that name."""
        return self.manifest.read_bytes() if manifest.is_manifest(self.manifest) else b""

    def write_manifest(self, content: bytes) -> None:
        if content:
            write_atomically(self.manifest, content)

    def read_checkpoint(self) -> tuple[Checkpoint | None, list[str]]:
        """Return the newest intact checkpoint, and the errors from any newer ones."""
        damage: list[str] = []
        for path in (self.checkpoint, self.previous):
            try:
                return read_checkpoint(path), damage
            except FileNotFoundError:
                pass
            except DamagedFileError as error:
                damage.append(str(error))
        return None, damage

    def resume(self) -> Checkpoint | None:
        """The checkpoint to resume from, or None if the run stopped before it wrote one."""
        checkpoint, damage = self.read_checkpoint()
        if checkpoint is None and self.existing():
            raise InputError(
                f"cannot resume: {'; '.join(damage) or f'{self.checkpoint} is missing'}. "
                "Start again with another --save, or with --overwrite in place of --resume"
            )
        if checkpoint is None:
            warn(f"{self.path} has no checkpoint to resume; starting from the first epoch")
        elif damage:
            # Move the damaged file aside, or the next save would rotate it over the good
            # checkpoint.
            self.checkpoint.replace(self.path / "checkpoint-damaged.pt")
            warn(f"{damage[0]}; continuing from {self.previous}")
        return checkpoint


@contextmanager
def claim(save: str | None, name: str, resume: bool, overwrite: bool) -> Iterator[RunFolder]:
    """Lock the folder for one run. The system drops the lock when the process dies."""
    path = Path(save) if save else _numbered(name, latest=resume)
    fresh = save is None or not path.exists()
    lock = FileLock(path / LOCK)
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except Timeout:
        raise InputError(
            f"another run is using {path}; wait for it, or choose another --save"
        ) from None
    except OSError as error:
        raise InputError(f"--save {path} must be a writable folder: {error.strerror}") from None
    folder = RunFolder(path)
    try:
        if (found := folder.existing()) and not (resume or overwrite):
            raise InputError(
                f"{path} already holds a run ({found[0].name}); continue it with --resume, "
                "replace it with --overwrite, or choose another --save"
            )
        if folder.manifest.exists() and not folder.read_manifest():
            raise InputError(
                f"{folder.manifest} is not a run's manifest, and the run would replace it; rename "
                "it, or choose another --save"
            )
        yield folder
    finally:
        # Bad input leaves no empty folder behind.
        if fresh and not (folder.existing() or folder.manifest.exists()):
            with suppress(OSError):
                (path / LOCK).unlink()
                path.rmdir()
        lock.release()


def _numbered(name: str, latest: bool) -> Path:
    """Return runs/NAME-N with the highest existing N if `latest`, or else create the next one."""
    matches = (re.fullmatch(rf"{re.escape(name)}-(\d+)", path.name) for path in RUNS.glob("*"))
    number = max((int(match[1]) for match in matches if match), default=0)
    if latest and number:
        return RUNS / f"{name}-{number}"
    while True:
        number += 1
        path = RUNS / f"{name}-{number}"
        with suppress(FileExistsError):  # a run started at the same moment
            path.mkdir(parents=True)
            return path
        if not RUNS.is_dir():
            raise InputError(f"{RUNS} is not a folder; choose one with --save")
