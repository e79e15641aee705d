"""Measures whether the bytes that each layer keeps for backward grow with its concatenation."""

import itertools
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage, nn

from .. import _torch
from .sources import Source

_Origin = tuple[int, nn.Module | None]  # the preceding concatenation's index, and the producer
_SLOPE = 1 / 8  # kept bytes for each byte of a concatenation, above which memory counts as growing


class Growth:
    """Tracks every tensor computed from the concatenations of one forward pass while it lives."""

    def __init__(self) -> None:
        self.joined: list[tuple[int, int]] = []  # per concatenation: channels, bytes per channel
        self._made: WeakKeyDictionary[UntypedStorage, _Origin] = WeakKeyDictionary()
        self._sources: WeakKeyDictionary[Source, _Origin] = WeakKeyDictionary()

    def note_cat(self, x: Tensor, axis: int) -> None:
        self.joined.append((x.shape[axis], x.nbytes // x.shape[axis]))

    def descends(self, storages: Iterable[UntypedStorage | None]) -> bool:
        return any(storage is not None and storage in self._made for storage in storages)

    def note(self, x: Tensor, has_recipe: bool) -> None:
        if self.joined and x.dim() > 1 and (storage := x.untyped_storage()) not in self._made:
            self._made[storage] = (
                len(self.joined) - 1,
                None if has_recipe else _torch.running_module(),
            )

    def note_source(self, source: Source) -> None:
        """Track `source` too, because it may later replace its tensor with a copy."""
        if source not in self._sources and (
            made := self._made.get(source.values.untyped_storage())
        ):
            self._sources[source] = made

    def culprit(self) -> nn.Module | None:
        """After forward, return the module that keeps the most bytes if memory is quadratic."""
        # A layer begins with a concatenation that is wider than all before it.
        spans = list(itertools.pairwise(_new_maxima([width for width, _ in self.joined])))
        if len(spans) < 3:
            return None
        kept: list[Counter[nn.Module | None]] = [Counter() for _ in self.joined]
        copies = {source.values.untyped_storage(): made for source, made in self._sources.items()}
        for storage, (index, module) in {**dict(self._made.items()), **copies}.items():
            kept[index][module] += storage.nbytes()
        usual = statistics.mode(stop - start for start, stop in spans)
        spans = [(start, stop) for start, stop in spans if stop - start == usual]
        layers = [sum(kept[start + 1 : stop], kept[start]) for start, stop in spans]
        widths = [self.joined[start][0] for start, _ in spans]
        sizes = [one.total() / self.joined[start][1] for one, (start, _) in zip(layers, spans)]
        if len(_new_maxima(sizes)) < 3 or _rise(sizes) < _SLOPE * _rise(widths):
            return None
        if widths[-1] - widths[-2] > 2 * (widths[1] - widths[0]):
            return None  # the layers themselves widen
        return layers[_new_maxima(sizes)[-1]].most_common(1)[0][0] or nn.Module()


def _new_maxima(sizes: Sequence[float]) -> list[int]:
    """The indices of the sizes that exceed all earlier ones."""
    highest = [-1, *itertools.accumulate(sizes, max)]
    return [index for index, size in enumerate(sizes) if size > highest[index]]


def _rise(sizes: Sequence[float]) -> float:
    half = len(sizes) // 2
    return sum(sizes[-half:]) - sum(sizes[:half])
