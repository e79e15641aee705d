"""The state that modules have now, kept so that they can run from it again."""

import operator
import pickle
import random
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from .. import _torch

Modules = Sequence[Callable[..., Tensor]]  # a stateless function may take a module's place
Accessors = tuple[Callable[[], Any], Callable[..., object]]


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
            copies[id(module)] = _torch.copy_module(module, copy_buffer, copy)
        return copies[id(module)]

    return [copy(module) if isinstance(module, nn.Module) else module for module in modules]


class Snapshot:
    """The modules' attributes and buffers, and all random state. As a context, it restores them.

    Args:
        others: more tensors whose values, and whose devices' random state, are to be kept.
        buffers: False keeps attributes alone. Another thread may be drawing random numbers.
        attributes: False keeps the rest alone. Another thread may be calling the modules.
    """

    def __init__(
        self,
        roots: Sequence[nn.Module],
        others: Sequence[Tensor] = (),
        buffers: bool = True,
        attributes: bool = True,
    ) -> None:
        modules = [module for root in roots for module in root.modules()]
        owned = [x for root in roots for x in root.buffers()] if buffers else []
        self._values = [(x, x.detach().clone()) for x in (*owned, *others) if _has_values(x)]
        # A module keeps its parameters, buffers and children in dictionaries too.
        # A lazy one's first call is for good: it makes the parameters and changes the class.
        settled = (m for m in modules if attributes and not isinstance(m, LazyModuleMixin))
        held = (value for m in settled for value in (vars(m), *vars(m).values()))
        self._containers = [(c, c.copy()) for c in held if isinstance(c, (dict, list, set, deque))]
        parameters = (x for root in roots for x in root.parameters())
        devices = {x.device for x in (*parameters, *others)}
        accessors: list[Accessors] = [(torch.get_rng_state, torch.set_rng_state)]
        accessors += [random_state_of(d) for d in devices if d.type not in ("cpu", "meta")]
        self._torch = [(read, read()) for read, _ in accessors]
        accessors += _random_accessors(modules)
        self._random = [(write, read()) for read, write in accessors] if buffers else []

    def torch_drew(self) -> bool:
        """Whether torch has drawn a random number since the snapshot was taken."""
        return not all(torch.equal(read(), state) for read, state in self._torch)

    def random_state(self) -> bytes:
        """What it holds of every generator, in a form that can be compared."""
        return pickle.dumps([s.numpy() if isinstance(s, Tensor) else s for _, s in self._random])

    def restore(self) -> None:
        for container, before in self._containers:
            _refill(container, before)
        for x, values in self._values:
            _put_back(x, values)
        for write, state in self._random:
            write(state)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.restore()


def _refill(container: Any, before: Any) -> None:
    """Restore its items. A dictionary is never emptied, as another thread may be reading it."""
    if isinstance(container, (list, deque)):
        if len(container) != len(before) or any(map(operator.is_not, container, before)):
            container.clear()
            container.extend(before)
        return
    for key in [key for key in container if key not in before]:
        container.pop(key) if isinstance(container, dict) else container.remove(key)
    container.update(before)


def _has_values(x: Tensor) -> bool:
    return not (x.is_meta or nn.parameter.is_lazy(x))


def _put_back(x: Tensor, before: Tensor) -> None:
    """Restore its values without changing its version, even if it is an expanded tensor."""
    if x.layout != torch.strided or x.shape != before.shape:
        x.data = before
        return
    held = tuple(slice(None) if stride else slice(1) for stride in x.stride())
    with torch.inference_mode(x.is_inference()):
        x.data[held].copy_(before[held])


def _random_accessors(modules: Sequence[nn.Module]) -> list[Accessors]:
    attributes = (value for module in modules for value in vars(module).values())
    own = filter(None, map(_generator_accessors, attributes))
    return [(random.getstate, random.setstate), (np.random.get_state, np.random.set_state), *own]


def random_state_of(device: torch.device) -> Accessors:
    """The functions that read and write the state of a device's default generator."""
    if device.type == "cpu":
        return torch.get_rng_state, torch.set_rng_state
    kind = torch.get_device_module(device)
    return lambda: kind.get_rng_state(device), lambda state: kind.set_rng_state(state, device)


def _generator_accessors(value: object) -> Accessors | None:
    if isinstance(value, (torch.Generator, np.random.RandomState)):
        return value.get_state, value.set_state
    if type(value) is random.Random:
        return value.getstate, value.setstate
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return lambda: bits.state, lambda state: setattr(bits, "state", state)
    return None
