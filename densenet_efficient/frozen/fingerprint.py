"""Tells whether modules have been changed since their weights were packed."""

import operator
from collections.abc import Iterable
from itertools import chain
from typing import Any

from torch import Tensor, nn

from .. import _torch


class Fingerprint:
    """The attributes, hooks, children and tensors that modules have now.

    A write through `.data` leaves no trace, so it is not seen.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.modules = list(modules)
        attributes = [value for module in self.modules for value in vars(module).values()]
        self.dicts = [value for value in attributes if isinstance(value, dict)]
        self.lists = [value for value in attributes if isinstance(value, list)]
        self.values = self._values()
        self.tensors = [value for value in self.values if isinstance(value, Tensor)]
        self.versions: list[int] | None = self._versions()

    def has_changed(self) -> bool:
        values = self._values()
        is_same = len(values) == len(self.values) and all(map(operator.is_, values, self.values))
        return not is_same or self.versions != self._versions()

    def _values(self) -> list[object]:
        # This runs on every call, over a thousand modules, so the loops are left to C.
        dicts = chain(map(vars, self.modules), filter(None, self.dicts))
        return list(chain.from_iterable(chain(map(dict.values, dicts), self.lists)))

    def _versions(self) -> list[int]:
        return [_torch.version(x) for x in self.tensors if not x.is_inference()]

    # A deep copy's tensors count their versions anew.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"versions": [] if self.versions == self._versions() else None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self.versions is not None:
            self.versions = self._versions()
