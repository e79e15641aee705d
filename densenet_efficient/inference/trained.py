"""A run's folder as a model to use: scoring a data set and classifying files."""

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from .._text import some, warn
from ..data.config import DataConfig
from ..data.examples import Examples, Files, Pixels
from ..data.listing import visible_entries
from ..data.prepare import TITLES, load_data, with_channels
from ..data.sources import open_source, relabel
from ..data.survey import read_headers
from ..data.workers import worker_count
from ..errors import InputError
from ..frozen.freeze import freeze
from ..interop.weights import load_weights
from ..models.densenet import DenseNet
from .metrics import Scores, score
from .run_files import RunFiles
from .spec import ModelSpec


class Prediction(NamedTuple):
    probabilities: Tensor
    features: Tensor  # the last feature map


@dataclass(frozen=True)
class TrainedModel:
    folder: RunFiles
    spec: ModelSpec
    model: DenseNet
    device: torch.device

    @classmethod
    def open(cls, path: Path, device: torch.device, efficient: bool = True) -> "TrainedModel":
        folder = RunFiles(path.parent if path.name == "model.pt" else path)
        if not folder.spec.is_file():
            raise InputError(
                f"{path} is not a run's folder: it has no {folder.spec.name}. "
                "Name the folder that training wrote to"
            )
        if not folder.model.is_file():
            raise InputError(f"{folder.model} is missing; it appears after the first epoch")
        spec = ModelSpec.read(folder.spec)
        model = spec.build(efficient)
        try:
            load_weights(model, folder.model)
        except ValueError:
            raise InputError(
                f"{folder.model} is damaged, or not the network that {folder.spec} describes; "
                "train --resume writes both again"
            ) from None
        return cls(folder, spec, model.to(device).eval(), device)

    @functools.cached_property
    def frozen(self) -> DenseNet:
        """What scores and classifies. It has the model's methods."""
        with warnings.catch_warnings():  # as on a GPU, where the user asked for no packing
            warnings.filterwarnings("ignore", "freeze packed nothing")
            return cast(DenseNet, freeze(self.model))

    def held_out(
        self, config: DataConfig, fingerprint: Callable[[], str | None] | None
    ) -> tuple[str, Examples]:
        """Images to evaluate on, and what they are. The run's own data comes with `fingerprint`."""
        data, dataset = config.data, config.dataset
        if fingerprint and data is not None and not Path(data).exists():
            raise InputError(f"the run's data is no longer in {data}; name it with --data")
        if dataset is None and data and Path(data).is_dir() and not visible_entries(data):
            raise InputError(f"--data {data} is empty; name a folder that holds images")
        name, source = open_source(config, known=self.spec.classes)
        examples: Examples | None
        if source.test:
            split, examples = "test", source.test
            if fingerprint and name == "table":
                self._warn_if_redrawn(config, fingerprint)
        elif source.valid and not fingerprint:
            split, examples = "validation", source.valid
        elif fingerprint:
            split, examples = "validation", source.valid or _validation_split(config, fingerprint())
        else:
            split, examples = "all", source.train
        if examples is None:
            raise InputError("this run has no test or validation images; name some with --data")
        if not fingerprint:  # training has said this of its own data
            for message in (
                *source.warnings,
                *(x for x in source.notes if x.startswith("skipped")),
            ):
                warn(message)
        if isinstance(examples, Pixels):
            examples = with_channels(examples, len(self.spec.mean))
        what = f"{split} images, {TITLES[name]}" + (f" in {data}" if data else "")
        return what, relabel(
            examples, source.classes, self.spec.classes, self.spec.multi_label, source.lists
        )

    def _warn_if_redrawn(self, config: DataConfig, fingerprint: Callable[[], str | None]) -> None:
        """Checking reads every image, so it is done only for a table saved since training began."""
        if Path(config.data or "").stat().st_mtime <= self.folder.spec.stat().st_mtime:
            return
        if fingerprint() not in (None, load_data(config)[1].fingerprint):
            warn(
                f"{config.data} has changed since training; its test rows may have been trained on"
            )

    def evaluate(self, examples: Examples, batch_size: int) -> Scores:
        pieces = list(torch.arange(len(examples)).split(batch_size))
        workers = 0
        if isinstance(examples, Files):
            headers = read_headers(examples.paths)
            self._check_depth([path for path, header in headers.items() if header.deep])
            if len(pieces) > 2:
                workers = worker_count(None, max((x.cost for x in headers.values()), default=0))
        with closing(self.spec.feed(self.device, workers)) as feed:
            return Scores.join(score(self.frozen, feed.batches(examples, pieces)))

    @torch.no_grad()
    def predict(
        self, paths: list[str], batch_size: int
    ) -> Iterator[tuple[str, Prediction | InputError]]:
        """Each file's prediction, or why it could not be read."""
        self._check_depth([path for path, header in read_headers(paths).items() if header.deep])
        feed = self.spec.feed(self.device, 0)
        for start in range(0, len(paths), batch_size):
            readable, images = [], []
            for path in paths[start : start + batch_size]:
                try:
                    images.append(self.spec.reader.read(path))
                except InputError as error:
                    yield path, error
                else:
                    readable.append(path)
            if images:
                maps = self.frozen.forward_features(feed.inputs(torch.from_numpy(np.stack(images))))
                logits = self.frozen.forward_head(maps)
                chances = logits.sigmoid() if self.spec.multi_label else logits.softmax(1)
                yield from zip(readable, map(Prediction, chances.cpu(), maps))

    @torch.no_grad()
    def activation_map(self, prediction: Prediction, label: int) -> Tensor:
        """What each position adds to that output's logit (Zhou and colleagues, CVPR 2016)."""
        weights = self.model.classifier.get_parameter("weight")
        # What raises all logits alike changes no softmax.
        weight = weights[label] - (0 if self.spec.multi_label else weights.mean(0))
        return torch.einsum("c,chw->hw", weight, prediction.features).cpu()

    def _check_depth(self, deep: list[str]) -> None:
        if deep and not self.spec.window:
            warn(
                "this model was trained at 8 bits, so deeper images are cut down by the range of "
                f"their type, which can leave them black: {some(deep)}"
            )


def _validation_split(config: DataConfig, trained_on: str | None) -> Examples | None:
    """It is drawn again, and from other images the draw would take in training ones."""
    _, data = load_data(config)
    if data.valid and trained_on is None:
        warn(f"no checkpoint confirms that {config.data} is as it was during training")
    elif data.valid and trained_on != data.fingerprint:
        raise InputError(
            f"the images in {config.data} have changed since training, so the run's "
            "validation split is lost; name images that it has not seen with --data"
        )
    return data.valid
