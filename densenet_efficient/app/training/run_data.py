"""Recovers a run's data from its folder: the splits, and the images that it was trained on."""

import os
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from ..._text import some
from ...errors import InputError, RunError
from ..data import audit, manifest
from ..data.config import PATH_KEYS, DataConfig
from ..data.examples import Source
from ..data.prepare import Data, load_data, load_listed
from ..data.seen import Seen
from ..data.sources import open_source, relabel
from ..text import warn
from . import upgrade
from .checkpoint import Checkpoint
from .config import Config
from .config_file import read_keys
from .run_folder import RunFolder
from .spec import ModelSpec


class RunData:
    def __init__(self, folder: RunFolder, spec: ModelSpec) -> None:
        self.folder, self.spec, self.checkpoint = folder, spec, folder.read_checkpoint()[0]

    @cached_property
    def config(self) -> Config:
        return self.folder.read_config()

    @cached_property
    def source(self) -> Source:
        """The run's data. It has only the test split if the training images cannot be confirmed."""
        spec, checkpoint = self.spec, self.checkpoint
        if content := self.folder.read_manifest() or (checkpoint and checkpoint.manifest):
            return manifest.from_bytes(
                content, spec.classes, spec.multi_label, self.folder.manifest
            )
        config = self.config
        if config.data and not os.path.exists(config.data):  # do not download it again
            raise InputError(f"the run's data is no longer in {config.data}; name it with --data")
        if origin := upgrade.origin_of(read_keys(self.folder.config)):
            source, fingerprint = upgrade.rebuild(config, origin, spec.classes, spec.reader)
            audit.read_images(source, spec.reader, keep=False, may_skip=True)  # for the digests
        else:
            source = load_data(config, checkpoint.inherited if checkpoint else None)[1]
            fingerprint = source.fingerprint
        if checkpoint is None:
            warn(f"no checkpoint confirms that {config.data} is as it was during training")
        elif checkpoint.data_fingerprint != fingerprint:
            if not source.test:
                raise InputError(
                    f"the images in {config.data} have changed since training, so the run's "
                    "validation split is lost; name images that it has not seen with --data"
                )
            return replace(source, splits={"test": source.test})
        elif source.has_files and not self.folder.manifest.exists():
            with suppress(RunError):  # the folder may be read-only
                self.folder.write_manifest(manifest.to_bytes(source))
        return source

    @cached_property
    def whole(self) -> Source | None:
        """`source`, if all its splits are known."""
        with suppress(InputError, OSError):
            return self.source if "train" in self.source.splits else None
        return None

    def seen(self) -> Seen:
        checkpoint = self.checkpoint
        if checkpoint and not checkpoint.origin:
            return checkpoint.trained_on | checkpoint.inherited
        if self.whole:
            return Seen.in_training(self.whole)
        if checkpoint and len(checkpoint.trained_on.digests):
            return upgrade.SeenAtScale(checkpoint.trained_on.digests, reader=self.spec.reader)
        warn(
            f"the data of {self.folder.path} is gone or has changed, and it has no list of its "
            "images, so these may have been trained on"
        )
        return Seen()


def resumed_data(checkpoint: Checkpoint, config: Config) -> Data:
    """Load the run's own images, with their splits and order, from the paths in `config`."""
    spec = ModelSpec(**checkpoint.spec)
    try:
        if checkpoint.origin:
            source, fingerprint = upgrade.rebuild(
                config, checkpoint.origin, spec.classes, spec.reader
            )
            data = load_listed(source, spec.reader)
        else:
            if checkpoint.manifest:
                source = manifest.from_bytes(
                    checkpoint.manifest, spec.classes, spec.multi_label, "it"
                )
                source = _moved(source, Config(**checkpoint.config), config)
                if config.dataset == "table" and config.data != checkpoint.config["data"]:
                    _check_table(source, config)
                data = load_listed(source, spec.reader)
            else:
                data = load_data(config, checkpoint.inherited)[1]
            fingerprint = data.fingerprint
        reason = ""
    except InputError as error:
        fingerprint, reason = "", f"\n{error}"
    if fingerprint != checkpoint.data_fingerprint:
        raise InputError(
            f"cannot resume {config.save}: the images or labels in {config.data or config.dataset} "
            "are not the ones it was trained on. Point --data at those, or start a new run from "
            f"this one with --weights.{reason}"
        )
    return replace(data, inherited=checkpoint.inherited)


def _check_table(source: Source, config: Config) -> None:
    """Raise if the table lists other images or labels, and so is not the run's table moved."""
    listed, labels = open_source(config, source.classes)[1], dict[str, object]()
    for own in listed.splits.values():
        own = relabel(own, listed, source.classes, source.multi_label)
        labels |= dict(zip(own.paths, own.labels.tolist()))
    if others := [path for path, label in source.labelled_files() if labels.get(path) != label]:
        raise InputError(f"It lacks, or has other labels for, {some(others)}")


def _moved(source: Source, old: DataConfig, new: DataConfig) -> Source:
    """Return `source` with its paths moved from the folders of `old` to those of `new`."""
    moves = {}
    for key in PATH_KEYS:
        if (before := getattr(old, key)) and (after := getattr(new, key)):
            ends = (
                map(os.path.dirname, (before, after)) if os.path.isfile(after) else (before, after)
            )
            start, end = (os.path.join(folder, "") for folder in ends)
            moves[start] = end
    innermost_first = sorted(moves, key=len, reverse=True)

    def move(path: str) -> str:
        start = next(filter(path.startswith, innermost_first), "")
        return moves.get(start, "") + path[len(start) :]

    splits = {name: replace(x, paths=[*map(move, x.paths)]) for name, x in source.splits.items()}
    groups, ids = (
        {move(path): x for path, x in own.items()} for own in (source.groups, source.ids)
    )
    return Source(source.classes, splits, groups, ids)
