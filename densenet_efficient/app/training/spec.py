"""The contents of `model.json`: a trained network's architecture, classes and preprocessing."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import torch

from ...errors import InputError
from ...models.densenet import DenseNet
from ...models.presets import Architecture
from ..data.config import BACKGROUNDS, FITS, MAX_IMAGE_SIZE
from ..data.images import ImageReader
from ..data.survey import Limits
from . import upgrade


@dataclass(frozen=True)
class ModelSpec:
    architecture: Architecture
    classes: list[str]
    image_size: int
    mean: list[float]
    std: list[float]
    multi_label: bool  # each output has its own sigmoid, in place of one softmax
    fit: str
    window: list[float] | str | None
    min_contrast: float  # a 16-bit or float image that spans less of the window gets no prediction
    max_clipped: float  # nor does one with a larger share of its pixels outside the window
    background: str = "white"
    first_page: bool = False
    raw_dicom: bool = False
    # Each output's decision threshold, as a probability. It is chosen on the validation images.
    thresholds: list[float | None] | None = None

    @classmethod
    def read(cls, path: Path) -> "ModelSpec":
        try:
            spec = cls(**upgrade.spec(json.loads(path.read_bytes())))
            spec._check()
            with torch.device("meta"):
                spec.build()  # DenseNet checks the architecture itself
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise InputError(
                f"{path} is damaged ({error}); train --resume writes it again"
            ) from None
        return spec

    def _check(self) -> None:
        channels = self.architecture["in_channels"]
        if [type(name) for name in self.classes] != [str] * self.architecture["num_classes"]:
            raise ValueError("classes must have one name for each output")
        if not (isinstance(self.image_size, int) and 1 <= self.image_size <= MAX_IMAGE_SIZE):
            raise ValueError(f"image_size must be from 1 to {MAX_IMAGE_SIZE}")
        finite = all(map(math.isfinite, (*self.mean, *self.std)))
        if not (finite and len(self.mean) == len(self.std) == channels and min(self.std) > 0):
            raise ValueError("mean and std must have one number per channel, and std must exceed 0")
        if self.fit not in FITS or not isinstance(self.multi_label, bool):
            raise ValueError(f"fit must be one of {', '.join(FITS)}, and multi_label true or false")
        if self.background not in BACKGROUNDS or not 0 <= min(self.limits) <= max(self.limits) <= 1:
            raise ValueError("background must be white, black or none, and the limits 0 to 1")
        low, high = self.reader.fixed_window or (0, 1)
        named = self.window if isinstance(self.window, str) else "image"
        if not -math.inf < low < high < math.inf or named != "image":
            raise ValueError("window must have the lowest value and the highest, or be image")
        usable = [0 <= (threshold or 0) <= 1 for threshold in self.thresholds or ()]
        if usable and usable != [True] * len(self.classes):
            raise ValueError("thresholds must have a probability for each output")

    def build(self, efficient: bool = True, recompute_bottleneck: bool = False) -> DenseNet:
        return DenseNet(
            **self.architecture, efficient=efficient, recompute_bottleneck=recompute_bottleneck
        )

    @property
    def limits(self) -> Limits:
        return Limits(self.min_contrast, self.max_clipped)

    @property
    def reader(self) -> ImageReader:
        options = self.background, self.first_page, self.raw_dicom
        return ImageReader(self.image_size, len(self.mean), self.fit, self.window, *options)
