"""A run's folder as a model to use: scoring a data set and classifying files."""

import json
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from .._text import warn
from ..data.config import DataConfig
from ..data.examples import Examples, Pixels
from ..data.images import read_image, visible_entries
from ..data.prepare import TITLES, load_data
from ..data.sources import open_source, relabel
from ..errors import InputError
from ..interop.weights import load_weights
from .metrics import Scores, score
from .run_files import RunFiles
from .spec import ModelSpec


@dataclass(frozen=True)
class TrainedModel:
    folder: RunFiles
    spec: ModelSpec
    model: nn.Module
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
        try:
            spec = ModelSpec(**json.loads(folder.spec.read_bytes()))
            spec.check()
            model = spec.build(efficient)
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise InputError(
                f"{folder.spec} is damaged ({error}); train --resume writes it again"
            ) from None
        try:
            load_weights(model, folder.model)
        except ValueError:
            raise InputError(
                f"{folder.model} is damaged, or not the network that {folder.spec} describes; "
                "train --resume writes both again"
            ) from None
        return cls(folder, spec, model.to(device).eval(), device)

    def held_out(
        self, config: DataConfig, fingerprint: Callable[[], str | None] | None
    ) -> tuple[str, Examples]:
        """Images to evaluate on, and what they are. The run's own data comes with `fingerprint`."""
        data, dataset = config.data, config.dataset
        if fingerprint and data is not None and not Path(data).exists():
            raise InputError(f"the run's data is no longer in {data}; name it with --data")
        if dataset is None and data and Path(data).is_dir() and not visible_entries(data):
            raise InputError(f"--data {data} is empty; name a folder that holds images")
        name, source = open_source(dataset, data)
        examples: Examples | None
        if source.test:
            split, examples = "test", source.test
        elif fingerprint:
            split, examples = "validation", _validation_split(config, fingerprint())
        else:
            split, examples = "all", source.train
        if examples is None:
            raise InputError("this run has no test or validation images; name some with --data")
        channels = len(self.spec.mean)
        if isinstance(examples, Pixels) and examples.images.shape[3] != channels:
            raise InputError(f"{name} does not have the {channels} channels that the model takes")
        what = f"{split} images, {TITLES[name]}" + (f" in {data}" if data else "")
        return what, relabel(examples, source.classes, self.spec.classes)

    def evaluate(self, examples: Examples, batch_size: int) -> Scores:
        pieces = list(torch.arange(len(examples)).split(batch_size))
        with closing(self.spec.feed(self.device).batches(examples, pieces)) as batches:
            return score(self.model, batches, len(self.spec.classes))

    @torch.no_grad()
    def predict(
        self, paths: list[str], batch_size: int
    ) -> Iterator[tuple[str, Tensor | InputError]]:
        """Each file's class probabilities, or why it could not be read."""
        feed = self.spec.feed(self.device)
        for start in range(0, len(paths), batch_size):
            readable, images = [], []
            for path in paths[start : start + batch_size]:
                try:
                    images.append(read_image(path, self.spec.image_size, len(self.spec.mean)))
                except InputError as error:
                    yield path, error
                else:
                    readable.append(path)
            if images:
                logits = self.model(feed.inputs(torch.from_numpy(np.stack(images))))
                yield from zip(readable, logits.softmax(1).cpu())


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
