"""Finds and replaces the tensors inside lists, tuples, dictionaries and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import TypeVar, cast

from torch import Tensor

T = TypeVar("T")


def tensors_in(tree: object) -> Iterator[Tensor]:
    if isinstance(tree, Tensor):
        yield tree
    elif isinstance(tree, (list, tuple)):
        for branch in tree:
            yield from tensors_in(branch)
    elif isinstance(tree, Mapping):
        yield from tensors_in(list(tree.values()))
    elif dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        yield from tensors_in([getattr(tree, field.name) for field in dataclasses.fields(tree)])


def map_tensors(function: Callable[[Tensor], object], tree: T) -> T:
    """Copy `tree` with `function` applied to the tensors in its lists, tuples and dictionaries."""
    result: object = tree
    if isinstance(tree, Tensor):
        result = function(tree)
    elif isinstance(tree, (list, tuple)) and any(True for _ in tensors_in(tree)):
        make = getattr(type(tree), "_make", type(tree))
        result = make([map_tensors(function, branch) for branch in tree])
    elif isinstance(tree, MutableMapping):
        result = copy.copy(tree)
        result.update({key: map_tensors(function, value) for key, value in tree.items()})
    return cast(T, result)
