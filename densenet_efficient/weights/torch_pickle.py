"""`torch.load` with an allow-list: it constructs tensors and containers, and skips other objects.

`weights_only=True` would reject a whole file because of one unknown object, such as a Namespace.
From torch 2.16 it also rejects every file in the format from before torch 1.6, which the published
ImageNet weights use.
"""

import os
import pkgutil
import re
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from pickle import UnpicklingError
from types import SimpleNamespace
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor

from ..errors import is_out_of_memory
from .unpickling import RestrictedUnpickler

# An expanded (stride 0) tensor takes no space in the file, but a copy allocates every element.
MOST_REPEATED_ELEMENTS = 2**24


class Contents(NamedTuple):
    value: object  # containers, plain values and CPU tensors, with `Skipped` for all else
    skipped: list[str]  # the names of the objects that were skipped


class ForcedRefusal(Exception):
    """torch's `weights_only` unpickler, which the environment forces, has refused the file."""


class Skipped:
    """A placeholder for a class, function or object that was not loaded."""

    def __init__(self, state: object = None) -> None:
        self.state = state  # the object's pickled state, such as a module's attributes

    def __call__(self, *_: object) -> "Skipped":
        return Skipped()

    def __setitem__(self, *_: object) -> None:
        pass

    append = extend = __setitem__


def restricted_load(file: BinaryIO, room: int) -> Contents:
    """Load `file`, whose storages may not claim more than `room` bytes in total."""
    if os.getenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "").lower() in ("1", "y", "yes", "true"):
        try:
            return Contents(torch.load(file, "cpu", weights_only=True, mmap=False), [])
        except (UnpicklingError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise
            raise ForcedRefusal from error
    skipped: list[str] = []
    sizes: dict[str, int] = {}  # the bytes of each storage, by its key
    records: list[Any] = []  # before torch 1.6: the header, then the stored storages' keys

    class Unpickler(RestrictedUnpickler):
        def stand_in(self, name: str) -> object:
            if re.fullmatch(r"torch\._utils\._rebuild_tensor(_v2|_v3)?", name):
                return partial(_tensor, skipped, pkgutil.resolve_name(name))
            if re.fullmatch(r"torch\.(cuda\.)?\w*Tensor", name):
                return _unwrapped
            if name not in _ALLOWED:
                skipped.append(name)
            return _ALLOWED.get(name, Skipped())

        def restore(self, target: object, state: object) -> None:
            if isinstance(target, Skipped):
                target.state = state
            # Before torch 0.4, a tensor or a Parameter was pickled empty and then given its state.
            if isinstance(target, Tensor) and isinstance(state, tuple):
                rebuild: Any = self.stand_in("torch._utils._rebuild_tensor")
                target.data = rebuild(*state) if len(state) == 4 else state[0]

        def load(self) -> object:
            self.persistent_load = partial(checked, self.persistent_load)  # type: ignore[method-assign]
            return super().load()

    def checked(load_storage: Callable[..., object], saved: tuple[Any, ...]) -> object:
        nonlocal room
        # A class and its source code, which torch would check and warn about.
        if saved[0] == "module":
            return saved[1]
        key, size = saved[2], saved[1].dtype.itemsize * int(saved[4])
        room -= 0 if key in sizes else size
        if room < 0 or sizes.setdefault(key, size) != size:
            raise UnpicklingError(f"it lacks the {size} bytes that it promises for storage {key}")
        return load_storage(saved)

    def load_record(stream: BinaryIO, encoding: str) -> object:
        records.append(Unpickler(stream, encoding).load())
        return records[-1]

    module = SimpleNamespace(__name__=__name__, Unpickler=Unpickler, load=load_record)
    value = torch.load(file, "cpu", module, weights_only=False, mmap=False)
    if records and (left_out := sizes.keys() - records[-1]):  # torch leaves them uninitialised
        raise UnpicklingError(f"it lacks the {sizes[left_out.pop()]} bytes of a storage")
    return Contents(value, skipped)


def _tensor(
    skipped: list[str],
    rebuild: Callable[..., Tensor],
    storage: object,
    offset: int,
    size: Sequence[int],
    stride: Sequence[int],
    *rest: object,
) -> Tensor | Skipped:
    if any(isinstance(part, Skipped) for part in (storage, *rest)):  # such as a newer dtype
        return Skipped()
    # `as_strided` checks the layout against the storage, which `rebuild` would enlarge to fit.
    tensor = rebuild(storage, 0, (0,), (1,), *rest).detach().as_strided(size, stride, offset)
    if tensor.numel() > MOST_REPEATED_ELEMENTS and tensor.nbytes > tensor.untyped_storage().size():
        skipped.append(f"a tensor that repeats its elements to make {tensor.numel()}")
        return Skipped()
    return tensor


def _container(kind: Callable[..., object], items: object = ()) -> object:
    return kind(items) if isinstance(items, (list, tuple)) else Skipped()


def _unwrapped(data: object = None, *_: object) -> Tensor | Skipped:
    """Replace a wrapper, such as a Parameter or a compiled model, with what it wraps."""
    if data is None:
        return torch.empty(0, device="cpu")
    return data if isinstance(data, (Tensor, Skipped)) else Skipped()


# These names belong to the file format. They are compared as text, and never imported.
_ALLOWED: dict[str, object] = {
    **{str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)},
    "collections.OrderedDict": partial(_container, OrderedDict),
    "__builtin__.set": partial(_container, set),
    "builtins.set": partial(_container, set),
    "torch.Size": partial(_container, tuple),
    "torch.storage.UntypedStorage": SimpleNamespace(dtype=torch.uint8),
    "torch.nn.parameter.Parameter": _unwrapped,
    "torch.autograd.variable.Variable": _unwrapped,
    "torch._utils._rebuild_parameter": _unwrapped,
    "torch._utils._rebuild_parameter_with_state": _unwrapped,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _unwrapped,
    "torch._dynamo.eval_frame.OptimizedModule": _unwrapped,
    "torch.fx.graph_module.reduce_graph_module": lambda state, *_: Skipped(state),
    **dict.fromkeys(
        ("torch._tensor._rebuild_from_type", "torch._tensor._rebuild_from_type_v2"),
        lambda rebuild, _subclass, arguments, _state: rebuild(*arguments),
    ),
}
