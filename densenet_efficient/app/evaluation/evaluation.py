"""Chooses the images on which a run is scored, leaving out those that it was trained on."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ...errors import InputError
from ..data.audit import check_masks
from ..data.config import DATASETS, DataConfig
from ..data.examples import Source
from ..data.listing import visible_entries
from ..data.seen import Seen
from ..data.sources import for_other_data, open_source, relabel
from ..text import warn
from ..training.config import Settings
from ..training.metrics import Scores
from ..training.run_data import RunData
from .trained import TrainedModel


@dataclass(frozen=True)
class Evaluation:
    what: str
    classes: list[str]
    scores: Scores
    files: list[str]
    ids: dict[str, str]  # for a table, the cell that names each file
    groups: list[str]  # each image's group; an image without one is a group of its own
    left_out: int  # the number of images left out because the run was trained on them
    thresholds: list[float | None] | None
    is_validation: bool  # some of the images are those on which the thresholds were chosen


def evaluate(trained: TrainedModel, given: Settings) -> Evaluation:
    """Score a run on its own held-out images, or on the data that the keys in `given` describe."""
    spec, run = trained.spec, RunData(trained.folder, trained.spec)
    config: DataConfig
    if own := not given.keys() - {"skip_missing", "include_trained"}:
        config, source = replace(run.config, **given), run.source
        if not (source.test or source.valid):
            raise InputError("this run has no test or validation images; name some with --data")
    else:
        config, source = open_source(_other_config(run, given), spec.classes)
        source.problems += [f"--data {config.data} has no images"] * (not source.splits)
        check_masks(source)
        source.check()
        for message in (*(x for x in source.notes if x.startswith("skipped")), *source.warnings):
            warn(message)
    split, examples = source.held_out()
    where = (own and (config.test_data if source.test else config.valid_data)) or config.data
    if own and where and not any(map(os.path.exists, [where, *examples.paths[:100]])):
        raise InputError(f"the run's data is no longer in {where}; name it with --data")

    examples = relabel(examples, source, spec.classes, spec.multi_label)
    scored = Source(spec.classes, {"test": examples}, source.groups)
    cost = trained.read(scored, config.skip_missing)
    count = sum(map(len, scored.splits.values()))
    # A built-in test split is scored in full, as it is for published results.
    if scored.test and not (config.include_trained or (own and config.built_in)):
        seen: Seen = run.seen().resolved(scored)
        if seen.groups and not source.groups and config.group_column != "none":
            warn(
                "these images name no patients, so overlap with training is checked only by pixels"
            )
        seen.leave_out(scored, "test", "the run")
    scored.check()
    for message in scored.notes + scored.warnings:
        warn(message)
    examples = scored.splits["test"]
    scores = trained.score(examples, cost)

    thresholds, is_validation = spec.thresholds, False
    if spec.multi_label or len(spec.classes) == 2:
        if valid := run.whole and run.whole.valid:
            is_validation = bool(torch.isin(examples.digests, valid.digests).any())
            thresholds = thresholds or _thresholds(trained, Source(spec.classes, {"test": valid}))
        if not thresholds:
            warn("there are no validation images to choose thresholds on, and so no sensitivity")
    what = f"{split} images" + (
        f", {DATASETS[config.dataset or '']}" if where == config.data else ""
    )
    files = examples.paths or [*map(str, range(len(examples)))]
    return Evaluation(
        what + (f" in {where}" if where else ""),
        spec.classes,
        scores,
        files,
        source.ids,
        [source.groups.get(file, file) for file in files],
        count - len(examples),
        thresholds,
        is_validation,
    )


def _other_config(run: RunData, given: Settings) -> DataConfig:
    if not given.keys() & {"data", "dataset"}:
        raise InputError(f"--{next(iter(given))} describes other data; name that with --data")
    data = given.get("data")
    if data and "dataset" not in given and Path(data).is_dir() and not visible_entries(data):
        raise InputError(f"--data {data} is empty; name a folder that holds images")
    if not (data and run.folder.config.exists()):
        return DataConfig(**given)
    inherited = for_other_data(run.config, data, given.get("image_root"))
    if given.keys() & {"group_column", "group_pattern"}:
        inherited = replace(inherited, group_column=None, group_pattern=None)
    return replace(inherited, **{"include_trained": False, **given})


def _thresholds(trained: TrainedModel, valid: Source) -> list[float | None] | None:
    cost = trained.read(valid, may_skip=True)
    return trained.score(valid.test, cost).thresholds() if valid.test else None
