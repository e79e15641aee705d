"""Scoring a trained run: on which images, and whether it has seen them."""

import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from .._text import some, warn
from ..data.config import DATASETS, DataConfig
from ..data.examples import Examples
from ..data.listing import visible_entries
from ..data.prepare import Data, load_data
from ..data.sources import for_other_data, open_source, relabel
from ..errors import InputError
from ..training.config import Settings
from ..training.metrics import Scores
from .trained import TrainedModel


@dataclass(frozen=True)
class Evaluation:
    what: str
    classes: list[str]
    scores: Scores
    files: list[str]
    groups: list[str]  # of each image; one without a group is its own
    thresholds: list[float | None] | None
    is_validation: bool  # the images are those on which the thresholds were chosen


def evaluate(trained: TrainedModel, given: Settings, outputs: list[Path]) -> Evaluation:
    """`given` has keys that name and describe other data. None of `outputs` may be a table."""
    spec, run, own = trained.spec, _RunData(trained), not given.keys() - {"skip_missing"}
    config = replace(run.config, **given) if own else run.other_config(given)
    data = config.data
    for table in filter(None, (data, config.test_data)):
        if Path(table).resolve() in outputs:
            raise InputError(f"the results would replace the table {table}; choose a new name")
    if own and data is not None and not Path(data).exists():
        raise InputError(f"the run's data is no longer in {data}; name it with --data")
    if config.dataset is None and data and Path(data).is_dir() and not visible_entries(data):
        raise InputError(f"--data {data} is empty; name a folder that holds images")

    inherits_groups = not (own or given.keys() & {"group_column", "group_pattern"})
    name, source = open_source(config, spec.classes, inherits_groups)
    split, examples = source.held_out()
    if own and split != "test" and (config.folds or not source.valid):
        split, examples = "validation", run.validation()
    skips = [x for x in (*source.notes, *source.warnings) if x.startswith("skipped")]
    for message in dict.fromkeys(skips + ([] if own else source.warnings)):  # training said its own
        warn(message)
    examples = relabel(examples, source, spec.classes, spec.multi_label)
    scores, files, marks = trained.score(examples, config.skip_missing)

    seen = torch.isin(marks, run.trained_on()).tolist()
    if repeated := [file for file, is_seen in zip(files, seen) if is_seen]:
        warn(
            f"{len(repeated):,} of these {len(files):,} images equal training images, so they may "
            f"have been trained on and the scores be too good: {some(repeated)}"
        )
    is_validation, thresholds = split == "validation", spec.thresholds
    if not own:  # --data may name the run's own
        is_validation = run.validated_in(data) and (
            is_validation or bool(source.test_is_valid and run.config.test_data)
        )
    if thresholds is None and (spec.multi_label or len(spec.classes) == 2):
        thresholds = scores.thresholds() if is_validation else run.thresholds()
    where = config.test_data or data
    what = f"{split} images" + (f", {DATASETS[name]}" if where == data else "")
    what += f" in {where}" if where else ""
    groups = [source.groups.get(file, file) for file in files]
    return Evaluation(what, spec.classes, scores, files, groups, thresholds, is_validation)


class _RunData:
    """What a run's folder tells of its data. What it does not store is worked out again."""

    def __init__(self, trained: TrainedModel) -> None:
        self.trained, self.folder = trained, trained.folder
        self.checkpoint = self.folder.read_checkpoint()[0]

    @cached_property
    def config(self) -> DataConfig:
        return self.folder.read_config()

    def other_config(self, given: Settings) -> DataConfig:
        if not given.keys() & {"data", "dataset"}:
            raise InputError(f"--{next(iter(given))} describes other data; name that with --data")
        if "data" not in given or not self.folder.config.exists():
            return DataConfig(**given)
        inherited = for_other_data(replace(self.config, legacy_reading=False), given["data"])
        if given.keys() & {"group_column", "group_pattern"}:
            inherited = replace(inherited, group_column=None, group_pattern=None)
        return replace(inherited, **given)

    def validated_in(self, data: str | None) -> bool:
        if not (data and self.folder.config.exists() and self.config.data) or self.config.folds:
            return False
        return Path(data).resolve() == Path(self.config.data).resolve()

    def validation(self) -> Examples:
        """It is drawn again, and from other images the draw would take in training ones."""
        data = self._loaded
        if data.valid is None:
            raise InputError("this run has no test or validation images; name some with --data")
        if self.checkpoint is None:
            warn(f"no checkpoint confirms that {self.config.data} is as it was during training")
        elif self.checkpoint.data_fingerprint != data.fingerprint:
            raise InputError(
                f"the images in {self.config.data} have changed since training, so the run's "
                "validation split is lost; name images that it has not seen with --data"
            )
        return data.valid

    def trained_on(self) -> Tensor:
        if self.checkpoint and self.checkpoint.trained_on is not None:
            return self.checkpoint.trained_on
        if self._unchanged:
            return self._unchanged.trained_on
        warn(
            "the run's data is gone or has changed, and no checkpoint lists its images, so these "
            "may have been trained on"
        )
        return torch.zeros(0, dtype=torch.int64)

    def thresholds(self) -> list[float | None] | None:
        """Runs before checkpoint format 3 stored none."""
        data = self._unchanged if self.trained.spec.reading_version < 3 else None
        if not (data and data.valid):
            warn("there are no validation images to choose thresholds on, and so no sensitivity")
            return None
        return self.trained.score(data.valid)[0].thresholds()

    @cached_property
    def _loaded(self) -> Data:
        return load_data(self.config)[1]

    @cached_property
    def _unchanged(self) -> Data | None:
        try:
            if self.config.data and not os.path.exists(self.config.data):
                return None  # rather than download it
            data = self._loaded
        except (InputError, OSError):
            return None
        same = not self.checkpoint or self.checkpoint.data_fingerprint == data.fingerprint
        return data if same else None
