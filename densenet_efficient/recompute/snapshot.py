"""Saves and restores the state of modules and random number generators."""

import operator
import pickle
import random
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from .. import _torch
from .draws import Accessors, random_state_of

Modules = Sequence[Callable[..., Tensor]]  # a stateless function may take a module's place

HOST_GENERATORS: list[Accessors] = [
    (random.getstate, random.setstate),
    (np.random.get_state, np.random.set_state),
]
_CONTAINERS = (dict, list, set, deque)
_BASE_ATTRIBUTES = set(vars(nn.Module()))
_GENERATORS = (torch.Generator, np.random.RandomState, np.random.Generator, random.Random)


def stand_ins(modules: Modules, of_stand_ins: bool = False) -> Modules:
    """Copy `modules`, sharing their parameters and cloning their buffers. Ties are preserved.

    Args:
        of_stand_ins: whether `modules` are private copies. If so, stateless ones are not copied.
    """
    copier = _Copier(of_stand_ins)
    return [copier.module(m) if isinstance(m, nn.Module) else m for m in modules]


def own_attributes(module: nn.Module) -> dict[str, object]:
    """The attributes that a class from outside torch has added to those of `nn.Module`."""
    if type(module).__module__.startswith("torch."):
        return {}
    names = vars(module).keys() - _BASE_ATTRIBUTES
    return {name: vars(module)[name] for name in names if not name.startswith("_dense_")}


def _copied(value: object) -> object:
    """Copy nested containers, but share the other objects in them."""
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    if type(value) is list:
        return [_copied(item) for item in value]
    return value.copy() if isinstance(value, _CONTAINERS) else value


def _is_stateless(module: nn.Module) -> bool:
    stock = type(module).__module__.startswith("torch.nn.modules.")
    return (
        stock
        and not _torch.own_tensors(module, "buffers")
        and all(child is None or _is_stateless(child) for child in _torch.children(module).values())
    )


class _Copier:
    def __init__(self, shares: bool) -> None:
        self.shares = shares
        self.buffers: dict[int, Tensor] = {}
        self.copies: dict[int, nn.Module] = {}

    def buffer(self, x: Tensor) -> Tensor:
        if id(x) not in self.buffers:
            self.buffers[id(x)] = x.clone()
        return self.buffers[id(x)]

    def module(self, module: nn.Module) -> nn.Module:
        if self.shares and _is_stateless(module):
            return module
        if id(module) not in self.copies:
            copy = _torch.copy_module(module, self.buffer, self.module)
            # The module's forward may modify these containers.
            vars(copy).update({k: _copied(v) for k, v in own_attributes(module).items()})
            self.copies[id(module)] = copy
        return self.copies[id(module)]


class RandomState:
    """The saved state of some random number generators."""

    def __init__(self, generators: Iterable[Accessors]) -> None:
        self._states = [(read, write, read()) for read, write in generators]

    def __bool__(self) -> bool:
        return bool(self._states)

    def __bytes__(self) -> bytes:
        return b"".join(_comparable(state) for *_, state in self._states)

    def now(self) -> "RandomState":
        return RandomState((read, write) for read, write, _ in self._states)

    def forget_unmoved(self) -> None:
        self._states = [one for one in self._states if not _same(one[0](), one[2])]

    def restore(self) -> None:
        for _, write, state in self._states:
            write(state)


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor):
        return torch.equal(first, second)
    if isinstance(first, np.ndarray):
        return first.tobytes() == second.tobytes()
    if isinstance(first, tuple) and isinstance(first[0], str):  # NumPy's holds an array
        return all(map(_same, first, second))
    return _comparable(first) == _comparable(second) if isinstance(first, dict) else first == second


def _comparable(state: object) -> bytes:
    return pickle.dumps(state.tolist() if isinstance(state, Tensor) else state)


def torch_generators(tensors: Iterable[Tensor]) -> list[Accessors]:
    """The default generators of the CPU and of these tensors' devices."""
    devices = {x.device for x in tensors if not (x.is_cpu or x.is_meta)}
    return [random_state_of(device) for device in (torch.device("cpu"), *devices)]


class Snapshot:
    """Saves modules' attributes and buffers, and random state. A `with` block restores them.

    Args:
        others: more tensors whose values, and whose devices' random state, are to be kept.
        buffers: if False, the modules' buffers and the random state are not saved.
        attributes: if False, attributes are not saved, as another thread may be using the modules.
        shared_generators: if False, omit the global generators, which another thread may be using.
    """

    def __init__(
        self,
        roots: Sequence[nn.Module],
        others: Sequence[Tensor] = (),
        buffers: bool = True,
        attributes: bool = True,
        shared_generators: bool = True,
    ) -> None:
        modules = _torch.modules_within(roots)
        owned = [x for m in modules for x in _torch.own_tensors(m, "buffers")] if buffers else []
        if buffers and attributes:  # a counter or an average that was never registered
            extras = (x for m in modules for x in own_attributes(m).values())
            owned += [x for x in extras if type(x) is Tensor and not x.requires_grad]
        self._values = [(x, x.detach().clone()) for x in (*owned, *others) if _has_values(x)]
        # A module keeps its parameters, buffers and children in dictionaries too.
        # A lazy module's first call is not undone: it creates parameters and changes the class.
        settled = (m for m in modules if attributes and not isinstance(m, LazyModuleMixin))
        held = (value for m in settled for value in (vars(m), *vars(m).values()))
        self._containers = [(c, c.copy()) for c in held if isinstance(c, _CONTAINERS)]
        generators = _own_generators(modules) if buffers else []
        if buffers and shared_generators:
            parameters = (x for m in modules for x in _torch.own_tensors(m, "parameters"))
            generators += torch_generators((*parameters, *others)) + HOST_GENERATORS
        self._random = RandomState(generators)

    def __bool__(self) -> bool:
        return bool(self._values or self._containers or self._random)

    def random_state(self) -> bytes:
        """The saved state of every generator, in a form that can be compared."""
        return bytes(self._random)

    def restore(self) -> None:
        for container, before in self._containers:
            _refill(container, before)
        for x, values in self._values:
            _put_back(x, values)
        self._random.restore()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.restore()


def _refill(container: Any, before: Any) -> None:
    """Restore the items. A dictionary is never emptied, as another thread may be reading it."""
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
    """Restore the values of `x`, even if it is expanded, without changing its version."""
    if x.layout != torch.strided or x.shape != before.shape:
        x.data = before
        return
    if x.is_contiguous() and not x.is_inference():  # the usual case, in a third of the time
        x.data.copy_(before)
        return
    held = tuple(slice(None) if stride else slice(1) for stride in x.stride())
    with torch.inference_mode(x.is_inference()):
        x.data[held].copy_(before[held])


def _own_generators(modules: Sequence[nn.Module]) -> list[Accessors]:
    attributes = [value for module in modules for value in vars(module).values()]
    if not any(issubclass(kind, _GENERATORS) for kind in set(map(type, attributes))):
        return []
    return list(filter(None, map(_generator_accessors, attributes)))


def _generator_accessors(value: object) -> Accessors | None:
    if isinstance(value, (torch.Generator, np.random.RandomState)):
        return value.get_state, value.set_state
    if type(value) is random.Random:
        return value.getstate, value.setstate
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return lambda: bits.state, lambda state: setattr(bits, "state", state)
    return None
