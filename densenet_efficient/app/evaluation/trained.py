"""Loads a run's model to score a data set or classify files."""

import functools
import warnings
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from ...errors import InputError
from ...frozen.freeze import freeze
from ...models.densenet import DenseNet
from ...weights.load import load_weights
from ..data.audit import check_pixels
from ..data.examples import Examples, Source
from ..data.feed import Feed
from ..data.prepare import MAX_RESIDENT_BYTES, read_unchanged, with_channels
from ..data.survey import Facts, cautions, survey
from ..data.workers import worker_count
from ..text import warn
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
        """The frozen model, which scores and classifies. It has the same methods as the model."""
        # A GPU has nothing to pack, and the user did not ask to freeze.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "freeze packed nothing")
            return cast(DenseNet, freeze(self.model))

    def read(self, source: Source, may_skip: bool) -> int:
        """Check the images as training would. Returns the most bytes that decoding one takes."""
        reader = self.spec.reader
        keep = 8 * len(source.paths()) * reader.size**2 * reader.channels <= MAX_RESIDENT_BYTES
        facts = read_unchanged(source, reader, keep, may_skip)
        check_pixels(source, facts, reader, self.spec.limits, may_skip)
        return max((x.cost for x in facts.values()), default=0)

    def score(self, examples: Examples, decoding_cost: int) -> Scores:
        reader, workers = self.spec.reader, worker_count(None, decoding_cost)
        pieces = list(torch.arange(len(examples)).split(self.batch_size))
        with closing(Feed(reader, self.spec.mean, self.spec.std, self.device, workers)) as feed:
            batches = feed.batches(with_channels(examples, reader.channels), pieces)
            return Scores.join(score(self.frozen, batches))

    @torch.no_grad()
    def predict(self, paths: list[str]) -> Iterator[tuple[str, Prediction]]:
        """Yield each file's prediction. Warn about and skip unreadable or unusable images."""
        reader = self.spec.reader
        feed = Feed(reader, self.spec.mean, self.spec.std, self.device, 0)
        seen: dict[str, Facts] = {}
        for start in range(0, len(paths), self.batch_size):
            batch = paths[start : start + self.batch_size]
            facts, broken = survey(batch, reader, keep=True, side=None)
            faults = {path: x.fault(reader, self.spec.limits) for path, x in facts.items()}
            for message in broken + [f"{path}: {fault}" for path, fault in faults.items() if fault]:
                warn(message)
            if readable := [path for path in batch if path in facts and not faults[path]]:
                seen |= {path: facts[path]._replace(pixels=None) for path in readable}
                pixels = [x for path in readable if (x := facts[path].pixels) is not None]
                inputs = feed.inputs(torch.from_numpy(np.stack(pixels)))
                logits = self.frozen.forward_head(maps := self.frozen.forward_features(inputs))
                chances = logits.sigmoid() if self.spec.multi_label else logits.softmax(1)
                yield from zip(readable, map(Prediction, chances.cpu(), maps))
        for message in cautions(seen, reader):
            warn(message)

    @torch.no_grad()
    def activation_map(self, prediction: Prediction, label: int) -> Tensor:
        """The class activation map: each position's share of the logit (Zhou et al., CVPR 2016)."""
        weights = self.model.classifier.get_parameter("weight")
        # Subtract the mean weight, since raising all logits equally does not change a softmax.
        weight = weights[label] - (0 if self.spec.multi_label else weights.mean(0))
        return torch.einsum("c,chw->hw", weight, prediction.features).cpu()
