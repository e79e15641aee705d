"""The pickle that torch.save writes: tensors and containers are built, and nothing else is.

The dotted names here belong to the file format. They are compared as text and never imported.
"""

import io
import math
import re
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from pickle import UnpicklingError
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .unpickling import RestrictedUnpickler

# An expanded tensor costs the file nothing, but whoever copies it pays for every element.
MOST_REPEATED_ELEMENTS = 2**24

_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
_STORAGES = {
    **dict.fromkeys(("Untyped", "Byte", "QUInt8", "QUInt4x2", "QUInt2x4"), torch.uint8),
    **dict.fromkeys(("Char", "QInt8"), torch.int8),
    **dict.fromkeys(("Int", "QInt32"), torch.int32),
    "Bool": torch.bool,
    "Short": torch.int16,
    "Long": torch.int64,
    "BFloat16": torch.bfloat16,
    "Half": torch.float16,
    "Float": torch.float32,
    "Double": torch.float64,
    "ComplexFloat": torch.complex64,
    "ComplexDouble": torch.complex128,
}


class Skipped:
    """In place of a class, function or object that was not built."""

    def __init__(self, state: object = None) -> None:
        self.state = state  # what the object would have been given, such as a module's attributes

    def __call__(self, *_: object) -> "Skipped":
        return Skipped()

    def __setitem__(self, *_: object) -> None:
        pass

    append = extend = __setitem__


class TorchUnpickler(RestrictedUnpickler):
    """A file's numbers lie outside its pickle, so the tensors are blank until `fill` is called."""

    def __init__(self, stream: io.BytesIO, room: int = 0) -> None:
        """`room` is the most bytes that the file can hold for its storages."""
        super().__init__(stream, encoding="utf-8")
        self.storages: dict[str, Tensor] = {}  # flat, by their keys in the file
        self.skipped: list[str] = []
        self._room = room
        self._negated: list[Tensor] = []

    def fill(self, stored: Iterable[tuple[str, bytes]], byteorder: str) -> None:
        """`stored` yields keys and their bytes one at a time, so that they are not all held."""
        blank = dict(self.storages)
        for key, content in stored:
            if (storage := blank.pop(key, None)) is None:
                continue
            if len(content) < storage.nbytes:
                raise _lacking(key, storage.nbytes)
            storage.view(torch.uint8).numpy()[:] = np.frombuffer(content, np.uint8, storage.nbytes)
            if byteorder != sys.byteorder:
                storage.untyped_storage().byteswap(storage.dtype)
        for key, storage in blank.items():
            if storage.nbytes:
                raise _lacking(key, storage.nbytes)
        for tensor in self._negated:
            tensor.data = tensor.neg()

    def stand_in(self, name: str) -> object:
        if name in _DTYPES:
            return _DTYPES[name]
        if kind := re.fullmatch(r"torch\.(?:cuda\.|storage\.)?_?(\w*)(Storage|Tensor)", name):
            if kind[2] == "Tensor":
                return _unwrapped
            if kind[1] in _STORAGES:
                return _STORAGES[kind[1]]
        builders: dict[str, object] = {
            "collections.OrderedDict": _ordered_dict,
            "__builtin__.set": _set,
            "builtins.set": _set,
            "torch.Size": _whole_numbers,
            "torch.nn.parameter.Parameter": _unwrapped,
            "torch.autograd.variable.Variable": _unwrapped,
            "torch._dynamo.eval_frame.OptimizedModule": _unwrapped,
            "torch.fx.graph_module.reduce_graph_module": lambda state, *_: Skipped(state),
        }
        if name.startswith("torch."):  # these have moved between modules
            builders |= {
                "tensor": self._tensor,
                "tensor_v2": self._tensor,
                "tensor_v3": self._tensor_of_dtype,
                "parameter": _unwrapped,
                "parameter_with_state": _unwrapped,
                "device_tensor_from_cpu_tensor": _unwrapped,
                "from_type": _subclass,
                "from_type_v2": _subclass,
            }
        return builders.get(name.rpartition("._rebuild_")[2]) or self._skip(name)

    def restore(self, target: object, state: object) -> None:
        if isinstance(target, Skipped):
            target.state = state
        # Before torch 0.4, a tensor or a Parameter was pickled empty and then given its state.
        if isinstance(target, Tensor) and isinstance(state, tuple):
            data = self._tensor(*state) if len(state) == 4 else state[0]
            if isinstance(data, Tensor):
                target.data = data

    def persistent_load(self, saved: tuple[object, ...]) -> object:
        if saved[0] == "module":  # before torch 1.6, a module's class came with its source
            return saved[1]
        _, dtype, key, _device, length, *view = saved
        if not isinstance(dtype, torch.dtype) or not isinstance(key, str):
            raise UnpicklingError("a storage is of an unknown type")
        (length,) = _whole_numbers([length])
        if key not in self.storages:
            self._room -= length * dtype.itemsize
            if self._room < 0:
                raise _lacking(key, length * dtype.itemsize)
            self.storages[key] = torch.empty(length, dtype=dtype, device="cpu")
        storage = self.storages[key].view(dtype)
        if view and isinstance(view[0], tuple):  # before torch 0.4, part of another storage
            return storage.narrow(0, *_whole_numbers(view[0][1:]))
        return storage

    def _skip(self, name: str) -> Skipped:
        self.skipped.append(name)
        return Skipped()

    def _tensor(
        self,
        storage: Tensor | Skipped,
        offset: int,
        size: Sequence[int],
        stride: Sequence[int],
        _requires_grad: object = None,
        _hooks: object = None,
        flags: dict[str, bool] | None = None,
    ) -> Tensor | Skipped:
        if isinstance(storage, Skipped):
            return storage
        size, stride, (offset,) = map(_whole_numbers, (size, stride, [offset]))
        count, stored = math.prod(size), len(storage)
        if count == 0:
            return torch.empty(size, dtype=storage.dtype, device="cpu")
        if offset + sum((n - 1) * step for n, step in zip(size, stride, strict=True)) >= stored:
            raise UnpicklingError(
                f"a tensor of size {size}, strides {stride} and offset {offset} "
                f"does not fit in the {stored} numbers stored for it"
            )
        if count > max(stored, MOST_REPEATED_ELEMENTS):
            return self._skip(f"a tensor that repeats {stored} numbers to make {count}")
        tensor = storage[offset:].as_strided(size, stride)
        if flags and flags.get("conj"):
            tensor = tensor.conj()
        if flags and flags.get("neg"):
            self._negated.append(tensor)
        return tensor

    def _tensor_of_dtype(self, storage: Tensor | Skipped, *rest: Any) -> Tensor | Skipped:
        """For dtypes too new to have a class of storage. The dtype comes before the flags."""
        if isinstance(storage, Skipped) or isinstance(dtype := rest[5], Skipped):
            return Skipped()
        whole = storage[: len(storage) - len(storage) % dtype.itemsize]
        return self._tensor(whole.view(dtype), *rest[:5], *rest[6:])


def _lacking(key: str, size: int) -> UnpicklingError:
    return UnpicklingError(f"it lacks the {size} bytes that it promises for storage {key}")


def _whole_numbers(values: object) -> tuple[int, ...]:
    if not isinstance(values, (list, tuple)) or len(values) > 64:
        raise UnpicklingError("a tensor's size or strides are not a short list")
    if not all(isinstance(n, int) and 0 <= n < 2**63 for n in values):
        raise UnpicklingError("a size, stride or offset is negative, too large or not a number")
    return tuple(values)


def _ordered_dict(items: Sequence[tuple[object, object]] = ()) -> dict[object, object]:
    if not isinstance(items, (list, tuple)):  # Python 2 passes a list
        raise UnpicklingError("an OrderedDict's items are not a list")
    return OrderedDict(items)


def _set(items: object = ()) -> set[object] | Skipped:
    return set(items) if isinstance(items, (list, tuple)) else Skipped()


def _unwrapped(data: object = None, *_: object) -> Tensor | Skipped:
    """A wrapper, such as a Parameter or a compiled model, is read as what it holds."""
    if data is None:
        return torch.empty(0, device="cpu")
    return data if isinstance(data, (Tensor, Skipped)) else Skipped()


def _subclass(
    rebuild: Callable[..., object], _class: object, arguments: tuple[object, ...], _state: object
) -> object:
    return rebuild(*arguments)
