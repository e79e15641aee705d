"""The state that modules have now, kept so that they can run from it again."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from .. import _torch

Modules = Sequence[Callable[..., Tensor]]  # a stateless function may take a module's place
Accessors = tuple[Callable[[], object], Callable[..., object]]


def stand_ins(modules: Modules) -> Modules:
    """Copies that share the parameters and own their buffers, with sharing among them kept."""
    buffers: dict[int, Tensor] = {}
    copies: dict[int, nn.Module] = {}

    def copy_buffer(buffer: Tensor) -> Tensor:
        if id(buffer) not in buffers:
            buffers[id(buffer)] = buffer.clone()
        return buffers[id(buffer)]

    def copy(module: nn.Module) -> nn.Module:
        if id(module) not in copies:
            copies[id(module)] = _torch.twin(module, copy_buffer, copy)
        return copies[id(module)]

    return [copy(module) if isinstance(module, nn.Module) else module for module in modules]


class OutsideState:
    """What stand-ins do not cover.

    That is Python's and NumPy's random state, generators kept as attributes, and the real
    modules' buffers, which a closure or a plain list can still reach.
    """

    def __init__(self, roots: Sequence[nn.Module]) -> None:
        self._accessors: list[Accessors] = [
            (random.getstate, random.setstate),
            (np.random.get_state, np.random.set_state),
        ]
        for root in roots:
            self._accessors += [(b.data.clone, b.data.copy_) for b in root.buffers()]
            attributes = (value for module in root.modules() for value in vars(module).values())
            self._accessors += filter(None, map(_generator_accessors, attributes))
        self._before = self._read()

    @contextmanager
    def rewound(self) -> Iterator[None]:
        now = self._read()
        self._write(self._before)
        try:
            yield
        finally:
            self._write(now)

    def _read(self) -> list[object]:
        return [read() for read, _ in self._accessors]

    def _write(self, values: list[object]) -> None:
        for (_, write), value in zip(self._accessors, values):
            write(value)


def _generator_accessors(value: object) -> Accessors | None:
    if isinstance(value, (torch.Generator, np.random.RandomState)):
        return value.get_state, value.set_state
    if type(value) is random.Random:
        return value.getstate, value.setstate
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return lambda: bits.state, lambda state: setattr(bits, "state", state)
    return None
