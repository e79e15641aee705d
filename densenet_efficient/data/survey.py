"""Reading every image once before training, so that nothing surprises a run hours in."""

import hashlib
import math
import os
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from typing import NamedTuple, TypeVar

import numpy as np

from .._text import some, with_progress
from ..errors import InputError
from .decoding import Budget, Decoded, Picture, open_picture
from .examples import Files
from .images import ImageReader

T = TypeVar("T")

_BROKEN_SHOWN = 20


class Header(NamedTuple):
    shorter_side: int
    cost: int
    deep: bool


class Facts(NamedTuple):
    digest: bytes  # of the decoded pixels
    extremes: tuple[float, float] | None  # of a deep image's finite values
    cost: int
    pixels: np.ndarray | None
    stack: bool


def read_headers(paths: Sequence[str]) -> dict[str, Header]:
    """Of the files that have one. Decoding them names the broken ones."""
    headers = {}
    for path in with_progress(paths, "reading headers", len(paths)):
        with suppress(InputError), open_picture(path) as picture:
            headers[path] = Header(picture.shorter_side, picture.cost, picture.deep)
    return headers


def typical_size(files: Files) -> int:
    """The median shorter side of a sample."""
    headers = read_headers(files.paths[:: max(1, len(files) // 200)])
    return statistics.median_low([header.shorter_side for header in headers.values()] or [32])


def survey(paths: Sequence[str], reader: ImageReader, keep: bool) -> dict[str, Facts]:
    def facts(picture: Picture, image: Decoded) -> Facts:
        digest = hashlib.sha256(b"%d" % image.width)
        low, high = math.inf, -math.inf
        for strip in image.strips():
            digest.update(strip.tobytes())
            if picture.deep and (finite := strip[np.isfinite(strip)]).size:
                low, high = min(low, float(finite.min())), max(high, float(finite.max()))
        pixels = reader.square(image) if keep else None
        extremes = (low, high) if picture.deep else None
        return Facts(digest.digest(), extremes, picture.cost, pixels, picture.stack)

    return dict(zip(paths, _each(paths, reader, facts)))


def read_all(paths: Sequence[str], reader: ImageReader) -> np.ndarray:
    return np.stack(_each(paths, reader, lambda _, image: reader.square(image)))


def repeats(splits: dict[str, Files], facts: dict[str, Facts]) -> list[str]:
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


def losses(facts: dict[str, Facts], window: Sequence[float] | None) -> list[str]:
    """Warnings of images of which the network will see little."""
    least = (window[1] - window[0]) / 12 if window else 0  # 12 bits beside 16 fill a sixteenth
    spans = ((path, x.extremes[1] - x.extremes[0]) for path, x in facts.items() if x.extremes)
    kinds = {
        "only the first page is read of": [path for path, x in facts.items() if x.stack],
        "the window leaves few grey levels, as when bit depths are mixed, to": [
            path for path, span in spans if 0 < span < least
        ],
    }
    return [f"{kind} {some(found)}" for kind, found in kinds.items() if found]


def _each(
    paths: Sequence[str], reader: ImageReader, use: Callable[[Picture, Decoded], T]
) -> list[T]:
    budget = Budget()
    broken: list[str] = []

    def read(path: str) -> T | None:
        try:
            with open_picture(path, reader.draft) as picture, budget.hold(picture.cost):
                return use(picture, picture.load())
        except InputError as error:
            broken.append(str(error))
            return None

    threads = min(os.cpu_count() or 1, 16)
    step = max(1, min(64, len(paths) // (4 * threads)))
    pool = ThreadPoolExecutor(threads)
    try:
        parts = pool.map(lambda at: [*map(read, paths[at : at + step])], range(0, len(paths), step))
        results = list(with_progress(chain.from_iterable(parts), "checking images", len(paths)))
    finally:
        pool.shutdown(cancel_futures=True)
    if broken:
        raise InputError(
            f"cannot read {len(broken)} of {len(paths)} images; repair or remove them:\n  "
            + "\n  ".join(sorted(broken)[:_BROKEN_SHOWN])
            + ("\n  ..." if len(broken) > _BROKEN_SHOWN else "")
        )
    return [result for result in results if result is not None]
