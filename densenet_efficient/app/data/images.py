"""Converts an image file into a square input array for the network."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np
from PIL import Image

from .decoding import open_picture
from .picture import Picture

Box = tuple[float, float, float, float]


@dataclass(frozen=True)
class ImageReader:
    size: int
    channels: int = 3
    fit: str = "crop"
    # The values that become black and white in a high-bit-depth image, or "image" for each image's
    # own minimum and maximum. With None, such an image is reduced to 8 bits.
    window: Sequence[float] | str | None = None
    background: str = "white"  # behind transparent pixels; "none" ignores transparency
    first_page: bool = False  # read the first page of a multi-page file instead of refusing it
    raw_dicom: bool = False  # see `Dicom`

    def read(self, path: str, draws: Sequence[float] | None = None) -> np.ndarray:
        """Returns size x size x channels values from 0 to 255: float32 with a window, else uint8.

        With `draws` (see `Augmentation`) the image is randomly cropped and flipped.
        """
        with self.open(path) as picture:
            return self.square(picture, picture.load(), draws)

    def open(self, path: str, side: int | None = None) -> AbstractContextManager[Picture]:
        """A JPEG decodes faster at a smaller scale, down to `side`; 0 keeps its full size."""
        side = 4 * self.size if side is None else side  # enough resolution for random crops
        return open_picture(path, side, self.background, self.raw_dicom)

    @property
    def fixed_window(self) -> Sequence[float] | None:
        return None if isinstance(self.window, str) else self.window

    def square(
        self, picture: Picture, values: np.ndarray, draws: Sequence[float] | None = None
    ) -> np.ndarray:
        width = height = size = self.size
        rows, columns = values.shape[:2]
        box: Box = (0, 0, columns, rows)
        if draws or self.fit == "crop":
            box = _region(columns, rows, draws)
        elif self.fit == "pad":
            scale = size / max(columns, rows)
            width, height = max(1, round(columns * scale)), max(1, round(rows * scale))
        values = self._levels(picture, values)
        values = to_grey(values) if values.shape[2] > self.channels else values
        out = np.zeros((size, size, self.channels), np.float32 if self.window else np.uint8)
        top, left = (size - height) // 2, (size - width) // 2
        out[top : top + height, left : left + width] = _resize(values, (width, height), box)
        return out[:, ::-1] if draws and draws[0] < 0.5 else out

    def ends(self, picture: Picture, values: np.ndarray) -> Sequence[float]:
        """The values that become black and white."""
        if self.window == "image":
            finite = values[np.isfinite(values)]
            return (float(finite.min()), float(finite.max())) if finite.size else (0, 0)
        if self.fixed_window or not picture.floating:
            return self.fixed_window or (0, 65535)
        return 0, 1 if np.nan_to_num(values).max() <= 1 else 255

    def _levels(self, picture: Picture, values: np.ndarray) -> np.ndarray:
        if not (picture.deep or self.window == "image"):
            return values
        low, high = self.ends(picture, values)
        if not self.window and values.shape[2] == 3:
            return (values // 256).astype(np.uint8)
        levels = np.nan_to_num(values.astype(np.float32), copy=False, nan=low)
        levels.clip(low, high, out=levels)
        levels -= low
        levels *= 255 / (high - low) if low < high else 0
        return levels if self.window else levels.round().astype(np.uint8)


def to_grey(values: np.ndarray) -> np.ndarray:
    """Converts H x W x 3 to H x W x 1."""
    if values.dtype == np.uint8:
        return np.array(Image.fromarray(values).convert("L"))[..., None]
    return (values * np.array([0.299, 0.587, 0.114], np.float32)).sum(2, keepdims=True)


def _region(width: int, height: int, draws: Sequence[float] | None) -> Box:
    """The centre square, or with `draws` a crop of 8% to 100% of the area, from 3:4 to 4:3."""
    _, top, left, area, aspect, *_ = draws or (1.0, 0.5, 0.5, 1.0, 0.5)
    box_width = box_height = float(min(width, height))
    if draws:
        pixels, ratio = (0.08 + 0.92 * area) * width * height, (4 / 3) ** (2 * aspect - 1)
        box_width = min(math.sqrt(pixels * ratio), width)
        box_height = min(math.sqrt(pixels / ratio), height)
    x, y = left * (width - box_width), top * (height - box_height)
    return x, y, min(x + box_width, width), min(y + box_height, height)


def _resize(values: np.ndarray, size: tuple[int, int], box: Box) -> np.ndarray:
    is_rgb = values.shape[2] == 3 and values.dtype == np.uint8
    planes = [values] if is_rgb else np.moveaxis(values, 2, 0)  # Pillow has no float RGB mode
    scaled = (Image.fromarray(x).resize(size, Image.Resampling.BILINEAR, box) for x in planes)
    return np.dstack([np.asarray(x) for x in scaled])
