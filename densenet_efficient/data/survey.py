"""Reading every image once before training, so that nothing surprises a run hours in."""

import hashlib
import os
import statistics
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from .._text import bullets, some, with_progress
from ..errors import InputError
from .decoding import open_picture
from .examples import Examples
from .images import ImageReader
from .picture import Budget, Picture

T = TypeVar("T")


class Facts(NamedTuple):
    digest: bytes  # of the decoded pixels
    extremes: tuple[float, float] | None  # of a deep image's finite values
    quantiles: np.ndarray | None  # likewise, of a sample
    cost: int
    pixels: np.ndarray | None
    stack: bool


def typical_size(paths: list[str]) -> int:
    """The median shorter side of a sample. The survey names the files that are broken."""
    sides = []
    for path in paths[:: max(1, len(paths) // 200)]:
        with suppress(InputError), open_picture(path) as picture:
            sides.append(min(picture.width, picture.height))
    return statistics.median_low(sides or [32])


def digest_of(width: int, strips: Iterable[np.ndarray]) -> bytes:
    digest = hashlib.sha256(b"%d" % width)
    for strip in strips:
        digest.update(strip.tobytes())
    return digest.digest()


def survey(
    paths: Sequence[str], reader: ImageReader, keep: bool
) -> tuple[dict[str, Facts], list[str]]:
    """Facts of the files that can be read, and what is wrong with each of the others."""

    def facts(image: Picture) -> Facts:
        extremes, quantiles = None, None
        if image.deep:
            step = max(1, min(image.height, image.width) // 64)
            sample = np.concatenate([x[::step, ::step].flatten() for x in image.strips()])
            extremes = image.extremes()
            quantiles = np.sort(sample)[(2 * np.arange(25) + 1) * len(sample) // 50]
        pixels = reader.square(image) if keep else None
        digest = digest_of(image.width, image.strips())
        return Facts(digest, extremes, quantiles, image.cost, pixels, image.stack)

    return _each(paths, reader, facts)


def skipped(broken: list[str], total: int, may_skip: bool) -> list[str]:
    """A warning of the files that cannot be read, or else an error."""
    if broken and not (may_skip and len(broken) < total):
        raise InputError(
            f"cannot read {len(broken)} of {total} images"
            + (" (--skip_missing goes on without them)" if len(broken) < total else "")
            + f":{bullets(sorted(broken))}"
        )
    warning = f"skipped {len(broken):,} of {total:,} images, which cannot be read: {some(broken)}"
    return [warning] if broken else []


def read_all(paths: Sequence[str], reader: ImageReader) -> Tensor:
    images, broken = _each(paths, reader, reader.square)
    skipped(broken, len(paths), may_skip=False)
    return torch.from_numpy(np.stack([images[path] for path in paths]))


def repeats(splits: dict[str, Examples], facts: dict[str, Facts]) -> list[str]:
    """Warnings of images that appear under two labels, or in two splits."""
    first: dict[bytes, tuple[str, object, str]] = {}
    labels, leaks = [], []
    for split, files in splits.items():
        for path, label in zip(files.paths, files.labels.tolist()):
            before = first.setdefault(facts[path].digest, (split, label, path))
            if before[1] != label:
                labels.append(f"{before[2]} = {path}")
            if before[0] != split:
                leaks.append(f"{before[2]} ({before[0]}) = {path} ({split})")
    kinds = {"under two labels": labels, "in two splits": leaks}
    return [
        f"the same image appears {kind}: {some(found, 5)}" for kind, found in kinds.items() if found
    ]


def pixel_warnings(facts: dict[str, Facts], reader: ImageReader) -> list[str]:
    """Warnings of images of which the network will see little."""
    deep = {path: x for path, x in facts.items() if x.extremes}
    kinds = {
        "the trainer is 2D, and reads only the first page of": [x for x in facts if facts[x].stack]
    }
    if not reader.window:
        text = "this model reads 8 bits, so deeper images are cut down by the range of their type"
        kinds[f"{text}, which can leave them black:"] = list(deep)
    elif window := reader.fixed_window:
        low, high = window
        text = f"the window, {low:g} to {high:g},"
        kinds[f"most pixels lie outside {text} and are clipped, in"] = [
            path
            for path, x in deep.items()
            if x.quantiles is not None and ((x.quantiles < low) | (x.quantiles > high)).mean() > 0.5
        ]
        cure = "as when bit depths are mixed (training with --window image suits that)"
        kinds[f"{text} leaves few grey levels, {cure}, to"] = [
            path
            for path, x in deep.items()  # 12 bits beside 16 fill a sixteenth
            if x.extremes and 0 < x.extremes[1] - x.extremes[0] < (high - low) / 12
        ]
    return [f"{kind} {some(found)}" for kind, found in kinds.items() if found]


def depth_notes(facts: dict[str, Facts], reader: ImageReader) -> list[str]:
    shallow = [path for path, x in facts.items() if not x.extremes]
    note = f"8-bit images, whose 0 to 255 stands for the window of deep ones: {some(shallow)}"
    return [note] if shallow and reader.fixed_window else []


def _each(
    paths: Sequence[str], reader: ImageReader, use: Callable[[Picture], T]
) -> tuple[dict[str, T], list[str]]:
    budget, paths = Budget(), list(dict.fromkeys(paths))

    def read(path: str) -> T | str:
        try:
            with reader.open(path) as picture, budget.hold(picture.cost):
                picture.load()
                return use(picture)
        except InputError as error:
            return str(error)  # without the frames, which hold pixels

    threads = min(os.cpu_count() or 1, 16)
    step = max(1, min(64, len(paths) // (4 * threads)))
    pool = ThreadPoolExecutor(threads)
    try:
        parts = pool.map(lambda at: [*map(read, paths[at : at + step])], range(0, len(paths), step))
        results = list(with_progress(chain.from_iterable(parts), "checking images", len(paths)))
    finally:
        pool.shutdown(cancel_futures=True)
    broken = [x for x in results if isinstance(x, str)]
    return {path: x for path, x in zip(paths, results) if not isinstance(x, str)}, broken
