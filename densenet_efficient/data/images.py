"""From an image file to the square array that the network is fed."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np
from PIL import Image

from .decoding import open_picture
from .picture import WHOLE_PIXELS, Picture

Box = tuple[float, float, float, float]


@dataclass(frozen=True)
class ImageReader:
    size: int
    channels: int = 3
    fit: str = "crop"
    # Black and white in a deep image, or "image" for each image's own extremes. Without it, a
    # deep image is cut down to 8 bits.
    window: Sequence[float] | str | None = None
    whole_up_to: int = WHOLE_PIXELS  # larger images are scaled a strip at a time
    old_dicom: bool = False  # as runs of checkpoint format 2 read it

    def read(self, path: str, draws: Sequence[float] | None = None) -> np.ndarray:
        """Size x size x channels from 0 to 255: float32 with a window, and otherwise uint8.

        With `draws` (see `Augmentation`) it shows a random region, perhaps mirrored.
        """
        with self.open(path) as picture:
            picture.load()
            return self.square(picture, draws)

    def open(self, path: str) -> AbstractContextManager[Picture]:
        # JPEG decodes faster at a smaller scale, and this side still leaves enough to crop.
        return open_picture(path, 4 * self.size, self.old_dicom)

    @property
    def fixed_window(self) -> Sequence[float] | None:
        return None if isinstance(self.window, str) else self.window

    def square(self, image: Picture, draws: Sequence[float] | None = None) -> np.ndarray:
        width = height = size = self.size
        box: Box = (0, 0, image.width, image.height)
        if draws or self.fit == "crop":
            box = _region(image.width, image.height, draws)
        elif self.fit == "pad":
            scale = size / max(image.width, image.height)
            width, height = max(1, round(image.width * scale)), max(1, round(image.height * scale))
        if image.width * image.height <= self.whole_up_to and not self.window:
            scaled = _resize(np.concatenate([*self._levels(image)]), (width, height), box)
        else:
            scaled = _resize_strips(self._levels(image), width, height, box)
        out = np.zeros((size, size, self.channels), np.float32 if self.window else np.uint8)
        top, left = (size - height) // 2, (size - width) // 2
        out[top : top + height, left : left + width] = scaled
        return out[:, ::-1] if draws and draws[0] < 0.5 else out

    def _levels(self, image: Picture) -> Iterator[np.ndarray]:
        white, own = 0, self.window == "image"
        low, high = image.extremes() if own else self.fixed_window or (0, 0)
        for strip in image.strips():
            if own and low >= high:
                strip = np.zeros_like(strip)
            elif own or (strip.dtype != np.uint8 and self.window):
                strip = np.nan_to_num(strip.astype(np.float32, copy=False), nan=low)
                strip = (strip.clip(low, high) - low) * (255 / (high - low))
            elif strip.dtype != np.uint8:
                strip = _by_type(strip, white := white or _white(image))
            if strip.shape[2] > self.channels:
                strip = to_grey(strip)
            yield strip


def _white(image: Picture) -> int:
    if not image.floating:
        return 65535
    return 1 if max(np.nan_to_num(strip).max() for strip in image.strips()) <= 1 else 255


def _by_type(values: np.ndarray, white: int) -> np.ndarray:
    """8 bits by the range of the file's type, which leaves a 12-bit image nearly black."""
    if values.shape[2] == 3:
        return (values // 256).astype(np.uint8)
    return (np.nan_to_num(values) * (255 / white)).round().clip(0, 255).astype(np.uint8)


def to_grey(values: np.ndarray) -> np.ndarray:
    """Of rows x width x 3."""
    if values.dtype == np.uint8:
        return np.array(Image.fromarray(values).convert("L"))[..., None]
    return (values * np.array([0.299, 0.587, 0.114], np.float32)).sum(2, keepdims=True)


def _region(width: int, height: int, draws: Sequence[float] | None) -> Box:
    """The central square, or 8% to 100% of the area with sides from 3:4 to 4:3."""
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
    planes = [values] if is_rgb else np.moveaxis(values, 2, 0)  # Pillow has no float colour
    scaled = (Image.fromarray(x).resize(size, Image.Resampling.BILINEAR, box) for x in planes)
    return np.dstack([np.asarray(x) for x in scaled])


def _resize_strips(strips: Iterable[np.ndarray], width: int, height: int, box: Box) -> np.ndarray:
    """Across and then down. Pillow may take the other order, which rounds 8 bits differently."""
    left, top, right, bottom = box
    narrow = [_resize(x, (width, len(x)), (left, 0, right, len(x))) for x in strips]
    return _resize(np.concatenate(narrow), (width, height), (0, top, width, bottom))
