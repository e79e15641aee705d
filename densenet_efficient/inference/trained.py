"""A run's folder as a model to use: scoring a data set and classifying files."""

import functools
import warnings
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple, cast

import torch
from torch import Tensor

from .._text import warn
from ..data.examples import Examples
from ..data.feed import Feed
from ..data.prepare import MAX_RESIDENT_BYTES, marks, stacked, with_channels
from ..data.survey import Facts, depth_notes, pixel_warnings, skipped, survey
from ..data.workers import worker_count
from ..errors import InputError
from ..frozen.freeze import freeze
from ..interop.weights import load_weights
from ..models.densenet import DenseNet
from ..training.metrics import Scores, score
from ..training.run_folder import RunFolder
from ..training.spec import ModelSpec


class Prediction(NamedTuple):
    probabilities: Tensor
    features: Tensor  # the last feature map


class TrainedModel:
    def __init__(
        self, path: Path, device: torch.device, batch_size: int = 1, efficient: bool = True
    ) -> None:
        self.device, self.batch_size = device, batch_size
        self.folder = folder = RunFolder.named(path)
        if not folder.spec.is_file():
            raise InputError(
                f"{path} is not a run's folder: it has no {folder.spec.name}. "
                "Name the folder that training wrote to"
            )
        if not folder.model.is_file():
            raise InputError(f"{folder.model} is missing; it appears after the first epoch")
        self.spec = ModelSpec.read(folder.spec)
        self.model = self.spec.build(efficient)
        try:
            load_weights(self.model, folder.model)
        except ValueError:
            raise InputError(
                f"{folder.model} is damaged, or not the network that {folder.spec} describes; "
                "train --resume writes both again"
            ) from None
        self.model.to(device).eval()

    @functools.cached_property
    def frozen(self) -> DenseNet:
        """What scores and classifies. It has the model's methods."""
        with warnings.catch_warnings():  # as on a GPU, where the user asked for no packing
            warnings.filterwarnings("ignore", "freeze packed nothing")
            return cast(DenseNet, freeze(self.model))

    def score(self, examples: Examples, may_skip: bool = False) -> tuple[Scores, list[str], Tensor]:
        """The scores, and each image's path (or number) and mark."""
        reader, workers = self.spec.reader, 0
        if not examples.paths:
            names, marked = [*map(str, range(len(examples)))], marks(examples, {})
            examples = with_channels(examples, reader.channels)
        else:
            keep = 8 * len(examples) * reader.size**2 * reader.channels <= MAX_RESIDENT_BYTES
            facts, broken = survey(examples.paths, reader, keep)
            for message in skipped(broken, len(examples), may_skip):
                warn(message)
            self._warn_of(facts)
            examples = examples.where(facts.__contains__)
            names, marked = examples.paths, marks(examples, facts)
            workers = worker_count(None, max(x.cost for x in facts.values()))
            if keep:
                examples = Examples(examples.labels, images=stacked(names, facts))
        pieces = list(torch.arange(len(examples)).split(self.batch_size))
        with closing(Feed(reader, self.spec.mean, self.spec.std, self.device, workers)) as feed:
            return Scores.join(score(self.frozen, feed.batches(examples, pieces))), names, marked

    @torch.no_grad()
    def predict(self, paths: list[str]) -> Iterator[tuple[str, Prediction]]:
        """It warns of the files that cannot be read, and leaves them out."""
        feed = Feed(self.spec.reader, self.spec.mean, self.spec.std, self.device, 0)
        seen: dict[str, Facts] = {}
        for start in range(0, len(paths), self.batch_size):
            batch = paths[start : start + self.batch_size]
            facts, broken = survey(batch, self.spec.reader, keep=True)
            for message in broken:
                warn(message)
            seen |= {path: x._replace(pixels=None) for path, x in facts.items()}
            if readable := [path for path in batch if path in facts]:
                inputs = feed.inputs(stacked(readable, facts))
                logits = self.frozen.forward_head(maps := self.frozen.forward_features(inputs))
                chances = logits.sigmoid() if self.spec.multi_label else logits.softmax(1)
                yield from zip(readable, map(Prediction, chances.cpu(), maps))
        self._warn_of(seen)

    @torch.no_grad()
    def activation_map(self, prediction: Prediction, label: int) -> Tensor:
        """What each position adds to that output's logit (Zhou and colleagues, CVPR 2016)."""
        weights = self.model.classifier.get_parameter("weight")
        # What raises all logits alike changes no softmax.
        weight = weights[label] - (0 if self.spec.multi_label else weights.mean(0))
        return torch.einsum("c,chw->hw", weight, prediction.features).cpu()

    def _warn_of(self, facts: dict[str, Facts]) -> None:
        for message in (
            *pixel_warnings(facts, self.spec.reader),
            *depth_notes(facts, self.spec.reader),
        ):
            warn(message)
