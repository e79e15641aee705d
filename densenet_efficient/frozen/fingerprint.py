"""Tells whether modules have been changed since their weights were packed.

This runs on every call, over hundreds of modules and tensors, so the loops use `map` with C-level
callables.
"""

import functools
import operator
from collections.abc import Iterable
from itertools import chain

import torch
from torch import Tensor, nn

from .. import _torch
from ..guards.context import ORDINARY_TENSORS
from ..guards.modules import patched_function, runs_a_patch

# Parts of the names of hook dictionaries that cannot change a call's result by themselves.
_UNCALLED = ("state_dict", "_with_kwargs", "_always_called")


class Attributes:
    """Records the modules' classes, attributes, hooks and children, and their tensors' identity."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.modules = list(modules)
        self.classes = list(map(type, self.modules))
        held = [
            value
            for module in self.modules
            for name, value in (("", vars(module)), *vars(module).items())
            if isinstance(value, (dict, list)) and not _is_uncalled(name)
        ]
        self.empty = [container for container in held if not container]
        self.dicts = [container for container in held if container and isinstance(container, dict)]
        self.lists = [container for container in held if container and isinstance(container, list)]
        self.versions = list(map(_torch.dict_version, self.dicts))
        self.entries, self.items = self._entries(), list(chain.from_iterable(self.lists))
        self.tensors = [x for x in (*self.entries, *self.items) if isinstance(x, Tensor)]

    def have_changed(self) -> bool:
        if any(self.empty) or self.classes != list(map(type, self.modules)):
            return True
        versions = list(map(_torch.dict_version, self.dicts))
        if versions != self.versions or not _versions_count_attributes():
            if not _are_same(self._entries(), self.entries):
                return True
            self.versions = versions  # what was changed has been changed back
        return not _are_same(list(chain.from_iterable(self.lists)), self.items)

    def _entries(self) -> list[object]:
        return list(chain.from_iterable(chain(self.dicts, map(dict.values, self.dicts))))


@functools.cache
def _versions_count_attributes() -> bool:
    """Whether setting an attribute changes the version of `__dict__`. Python releases differ."""
    module = nn.Identity()
    before = _torch.dict_version(vars(module))
    module.training = False
    return _torch.dict_version(vars(module)) != before


def _is_uncalled(name: str) -> bool:
    return name.startswith("_") and "hooks" in name and any(part in name for part in _UNCALLED)


def _are_same(first: list[object], second: list[object]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


class Values:
    """Records the values of tensors. Version counters would miss `.data` and fused optimizers.

    Each tensor gets a copy-on-write clone, which takes no memory. Anything that may write to the
    tensor first moves it to another address, and only then is it compared with the clone.
    """

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.tensors = list(filter(_is_dense, tensors))
        self.copies = [
            x.detach().clone() if (c := _lazy_clone_of(x)) is None else c for x in self.tensors
        ]
        self.places = _places(self.copies)
        self.counted = [x for x in self.tensors if not x.is_inference()]
        self.versions = list(map(_torch.version, self.counted))

    def have_changed(self) -> bool:
        if (versions := list(map(_torch.version, self.counted))) != self.versions:
            # If another thread began a write before the clone was made, the address is unchanged.
            written = (
                x for x, new, old in zip(self.counted, versions, self.versions) if new != old
            )
            if not set(map(_torch.address, written)).isdisjoint(self.places[0]):
                return True
            self.versions = versions
        if (places := _places(self.tensors)) == self.places:
            return False
        for index, (now, before) in enumerate(zip(zip(*places), zip(*self.places))):
            if now != before:
                x, copy = self.tensors[index], self.copies[index]
                if (x.dtype, x.device) != (copy.dtype, copy.device) or not torch.equal(x, copy):
                    return True
                if (again := _lazy_clone_of(x)) is not None:
                    self.copies[index] = again
                    for column, value in zip(self.places, now):
                        column[index] = value
        return False


def _places(tensors: list[Tensor]) -> list[list[object]]:
    """The addresses, strides and element counts of the tensors."""
    return [list(map(read, tensors)) for read in (_torch.address, Tensor.stride, Tensor.numel)]


class Fingerprint:
    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.attributes = Attributes(modules)
        self.values = Values(self.attributes.tensors)
        self.classes = set(self.attributes.classes)

    def has_changed(self) -> bool:
        return self.attributes.have_changed() or self.values.have_changed()

    def runs_a_patch(self) -> bool:
        """Whether a method of their classes, or a function of torch, has been replaced."""
        return any(map(runs_a_patch, self.classes)) or bool(
            patched_function(self.attributes.modules)
        )


def _is_dense(x: Tensor) -> bool:
    """Whether `x` is an ordinary dense CPU tensor. No other tensor is ever packed."""
    return type(x) in ORDINARY_TENSORS and x.is_cpu and x.layout == torch.strided and x.numel() > 0


def _lazy_clone_of(x: Tensor) -> Tensor | None:
    """A copy-on-write clone, or None if the memory is shared and must be compared on each call."""
    if _torch.is_held_elsewhere(x):
        return None
    storage = x.untyped_storage()
    if x.is_neg() or storage.is_shared() or not storage.resizable():
        return None
    try:
        return _torch.lazy_clone(x.detach())
    except RuntimeError:  # its memory is not from torch's own allocator
        return None
