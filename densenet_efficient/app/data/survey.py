"""Reads every image once before training, so that a bad file cannot stop a run hours later."""

import hashlib
import os
import statistics
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..._text import some
from ...errors import InputError
from ..text import progress_bar
from .decoding import open_picture
from .examples import Examples, Report
from .images import ImageReader
from .listing import ONLY_2D
from .picture import BLANK, FAINT, Budget, Picture

T = TypeVar("T")
Range = tuple[float, float]


class Levels(NamedTuple):
    """Statistics of a high-bit-depth image's finite values."""

    extremes: Range
    usual: Range  # without the few highest and lowest, which may be hot or dead pixels
    visible: Range  # like `usual`, but of the values inside the reader's window
    clipped: float  # the fraction of the values that lie outside that window
    ends: Sequence[float]  # the values that the reader mapped to black and white


class Limits(NamedTuple):
    """Thresholds beyond which a high-bit-depth image counts as blank after windowing."""

    min_contrast: float = BLANK
    max_clipped: float = 1.0

    @classmethod
    def of_training(cls, images: Collection["Facts"], reader: ImageReader) -> "Limits":
        """Sets each threshold halfway between the worst of these images and a blank one."""
        contrast = min([FAINT, *(x.contrast(reader) / 2 for x in images)])
        return cls(contrast, (1 + max([0, *(x.levels.clipped for x in images if x.levels)])) / 2)


class Facts(NamedTuple):
    digest: bytes  # of the decoded pixels
    levels: Levels | None
    bits: int | None
    cost: int
    pixels: np.ndarray | None
    stack: bool
    hidden: bool

    def contrast(self, reader: ImageReader) -> float:
        """The fraction of the range from black to white that a high-bit-depth image spans."""
        if not self.levels:
            return 1
        (low, high), (black, white) = self.levels.extremes, reader.fixed_window or self.levels.ends
        if black <= low == high <= white:
            return 1  # it is uniform in its file too
        return float(np.ptp(np.clip(self.levels.visible, black, white))) / (white - black)

    def fault(self, reader: ImageReader, limits: Limits) -> str | None:
        """Says why this image's content would be lost and how to fix that, or returns None."""
        if self.stack and not reader.first_page:
            return f"it has several pages (--first_page trains on the first), and {ONLY_2D}"
        if self.hidden:
            return (
                f"its transparency leaves it blank with --background {reader.background}; train "
                "with another (white, black or none), or save it without transparency"
            )
        is_faint = self.contrast(reader) < limits.min_contrast
        if self.levels and (is_faint or self.levels.clipped > limits.max_clipped):
            ends = "{:g} is black and {:g} is white".format(
                *reader.fixed_window or self.levels.ends
            )
            how = "in the window" if reader.window else "to a model trained on 8-bit images"
            values = "its values, {:g} to {:g},".format(*self.levels.usual)
            return f"{values} are nearly blank {how}, where {ends}; train with another --window"
        return None


def cautions(facts: dict[str, Facts], reader: ImageReader) -> list[str]:
    """Warnings about images that lose part of their content under the chosen settings."""
    kinds: dict[str, Callable[[Facts], object]] = {
        "only the first page is read of": lambda x: x.stack,
        "most pixels lie outside the window, and are clipped, in": lambda x: (
            x.levels and x.levels.clipped > 0.5
        ),
        "few grey levels remain after windowing in": lambda x: x.contrast(reader) < FAINT,
        "the window is not applied to the 8-bit images": lambda x: (
            reader.fixed_window and not x.levels
        ),
    }
    found = {text: [path for path, x in facts.items() if fits(x)] for text, fits in kinds.items()}
    return [f"{text} {some(paths)}" for text, paths in found.items() if paths]


def typical_size(paths: list[str], side: Callable[[int, int], int]) -> int:
    """The median shorter or longer side of a sample. `survey` reports the broken files."""
    sides = []
    for path in paths[:: max(1, len(paths) // 200)]:
        with suppress(InputError), open_picture(path) as picture:
            sides.append(side(picture.width, picture.height))
    return statistics.median_low(sides or [32])


def digest_of(values: np.ndarray, as_stored: bool = False) -> bytes:
    """Hashes the pixels. Unless `as_stored`, greyscale hashes the same in 1 or 3 channels."""
    parts = (values[len(values) // 2], values)  # one row rules out most colour images
    if values.shape[2] > 1 and not as_stored and all((x == x[..., :1]).all() for x in parts):
        values = values[..., :1]
    digest = hashlib.sha256(b"%d" % values.shape[1])
    digest.update(np.ascontiguousarray(values).data)
    return digest.digest()


def as_numbers(digests: Iterable[bytes]) -> Tensor:
    numbers = [int.from_bytes(digest[:8], "little", signed=True) for digest in digests]
    return torch.tensor(numbers, dtype=torch.int64)


def survey(
    paths: Sequence[str], reader: ImageReader, keep: bool, side: int | None = 0
) -> tuple[dict[str, Facts], list[str]]:
    """Returns the `Facts` of each readable file, and an error message for each of the others.

    With `keep`, the facts include the resized pixels. With `side=None`, a JPEG is decoded only at
    the scale that the network needs. That is quicker, but the digests cannot be compared with
    another run's.
    """

    def facts(path: str, picture: Picture) -> Facts:
        values = picture.load()
        digest, pixels = digest_of(values, side is None), None
        levels = _levels(values, reader.ends(picture, values), reader) if picture.deep else None
        if keep and picture.scalable and min(values.shape[:2]) >= 8 * reader.size:
            pixels = reader.read(path)  # decode at reduced scale, as the workers do
        elif keep:
            pixels = reader.square(picture, values)
        stack, hidden = picture.stack, picture.hidden
        return Facts(digest, levels, picture.bits, picture.cost, pixels, stack, hidden)

    return _each(paths, reader, side, facts)


def with_facts(examples: Examples, facts: dict[str, Facts]) -> Examples:
    """Returns `examples` with their digests, and with the pixels that the survey kept."""
    if examples.images is not None and not examples.paths:
        return replace(examples, digests=as_numbers(map(digest_of, examples.images.numpy())))
    own = [facts[path] for path in examples.paths]
    kept = [x.pixels for x in own if x.pixels is not None]
    images = torch.from_numpy(np.stack(kept)) if kept else None
    return replace(examples, images=images, digests=as_numbers(x.digest for x in own))


def read_all(paths: Sequence[str], reader: ImageReader) -> Tensor:
    images, broken = _each(paths, reader, None, lambda _, x: reader.square(x, x.load()))
    Report(problems=broken).check()
    return torch.from_numpy(np.stack([images[path] for path in paths]))


def _levels(values: np.ndarray, ends: Sequence[float], reader: ImageReader) -> Levels:
    def usual(ordered: np.ndarray) -> Range:
        few = min(len(ordered) // 32, max(8, len(ordered) // 1000))
        return float(ordered[few]), float(ordered[-1 - few])

    def between(ordered: np.ndarray, low: float, high: float) -> np.ndarray:
        # With Python's floats, NumPy would first convert the whole image to float64.
        start = ordered.searchsorted(np.float32(low))
        return ordered[start : ordered.searchsorted(np.float32(high), "right")]

    largest = float(np.finfo(np.float32).max)
    if not len(finite := between(np.sort(values, axis=None), -largest, largest)):
        return Levels((0, 0), (0, 0), (0, 0), 0, ends)
    inside = between(finite, *reader.fixed_window or (-largest, largest))
    low, high = usual(inside) if len(inside) else (0, 0)
    if low == high and len(inside):  # a small object on a uniform background
        low, high = float(inside[0]), float(inside[-1])
    extremes = float(finite[0]), float(finite[-1])
    return Levels(extremes, usual(finite), (low, high), 1 - len(inside) / len(finite), ends)


def _each(
    paths: Sequence[str], reader: ImageReader, side: int | None, use: Callable[[str, Picture], T]
) -> tuple[dict[str, T], list[str]]:
    budget, paths = Budget(), list(dict.fromkeys(paths))

    def read(path: str) -> T | str:
        try:
            with reader.open(path, side) as picture, budget.hold(picture.cost):
                return use(path, picture)
        except InputError as error:
            return str(error)  # drop the traceback, whose frames keep the pixels alive

    threads = min(os.cpu_count() or 1, 16)
    step = max(1, min(64, len(paths) // (4 * threads)))
    pool = ThreadPoolExecutor(threads)
    try:
        parts = pool.map(lambda at: [*map(read, paths[at : at + step])], range(0, len(paths), step))
        each = chain.from_iterable(parts)
        results = [*progress_bar(each, "checking images", total=len(paths), unit=" files")]
    finally:
        pool.shutdown(cancel_futures=True)
    broken = [x for x in results if isinstance(x, str)]
    return {path: x for path, x in zip(paths, results) if not isinstance(x, str)}, broken
