"""Measures, on any device, the bytes that each block keeps for backward, and peak memory."""

import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, UntypedStorage, nn

from .. import _torch
from ..guards.context import Args, Kwargs, OwnMode
from ..routes.plan import Routed


class Meter(OwnMode):
    """Counts the bytes of each operator's results for as long as they live.

    Unlike `measure_memory`, it misses an operator's temporaries, but attributes bytes to blocks.
    """

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self.routes: dict[nn.Module, str] = {}  # of the blocks that ran with gradients on
        self.live: Counter[nn.Module | None] = Counter()
        self._block: nn.Module | None = None
        self._seen: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()

    @contextmanager
    def inside(self, block: Routed, route: str) -> Iterator[None]:
        before, self._block = self._block, block._identity()
        if torch.is_grad_enabled():
            self.routes[self._block] = route
        try:
            yield
        finally:
            self._block = before

    def run(self, func: _torch.Operator, args: Args, kwargs: Kwargs) -> object:
        result = func(*args, **kwargs)
        results = result if isinstance(result, tuple) else (result,)
        for x, declared in zip(results, _torch.schema(func).returns):
            is_dense = isinstance(x, Tensor) and x.layout == torch.strided
            if is_dense and declared.alias_info is None and x.untyped_storage() not in self._seen:
                self._count(x.untyped_storage())
        return result

    def _count(self, storage: UntypedStorage) -> None:
        self._seen.add(storage)
        size = {self._block: storage.nbytes()}
        self.live.update(size)
        self.peak = max(self.peak, self.live.total())
        weakref.finalize(storage, self.live.subtract, size)
