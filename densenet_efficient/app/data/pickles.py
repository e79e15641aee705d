"""Reading data set pickles, which may build numeric arrays and nothing else.

The file cannot even call NumPy's constructors, since they can be made to read arbitrary
memory. Stand-ins collect the shape, dtype and bytes, and `np.frombuffer` makes the array.
"""

import io
import re
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ...errors import InputError, reading
from ...weights.unpickling import RestrictedUnpickler


class _Dtype:
    def __init__(self, code: str | bytes, *_: object) -> None:
        code = code.decode("utf-8", "replace") if isinstance(code, bytes) else code
        if not re.fullmatch(r"[iuf][1248]", code):
            raise InputError(f"an array of type {code!r}")
        self.dtype = np.dtype(code)

    def restore(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    def __init__(self, *_: object, array: np.ndarray | None = None) -> None:
        self.array = array

    def restore(self, state: tuple[Any, ...]) -> None:
        shape, dtype, fortran, content = state[-4:]
        self.array = _from_buffer(content, dtype, shape, "F" if fortran else "C")


def _from_buffer(
    content: bytes, dtype: _Dtype, shape: tuple[int, ...], order: Literal["C", "F"]
) -> np.ndarray:
    return np.frombuffer(content, dtype.dtype).reshape(shape, order=order)


_STAND_INS = {
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _Array,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.multiarray.scalar": lambda dtype, raw: _from_buffer(raw, dtype, (), "C").item(),
    "numpy.core.numeric._frombuffer": lambda *parts: _Array(array=_from_buffer(*parts)),
    "_codecs.encode": lambda text, _: text.encode("latin1"),  # bytes, in protocol 2
}


class _Unpickler(RestrictedUnpickler):
    def stand_in(self, name: str) -> object:
        if (name := name.replace("numpy._core.", "numpy.core.")) not in _STAND_INS:
            raise InputError(name)
        return _STAND_INS[name]

    def restore(self, target: object, state: Any) -> None:
        if isinstance(target, (_Dtype, _Array)):
            target.restore(state)


def read_pickle(content: bytes, where: Path) -> dict[object, object]:
    """Loads a dictionary pickled by Python 2 or 3, decoding its byte strings to `str`."""
    with reading(where):
        try:
            loaded = _Unpickler(io.BytesIO(content), encoding="bytes").load()
        except InputError as error:
            raise InputError(
                f"{where} asks for {error}; a data set may hold only numeric arrays, lists and text"
            ) from None
        return {_plain(key): _plain(value) for key, value in loaded.items()}


def _plain(value: object) -> object:
    if isinstance(value, list):
        return [_plain(item) if isinstance(item, bytes) else item for item in value]
    if isinstance(value, bytes):
        return value.decode("utf-8", "replace")
    return value.array if isinstance(value, _Array) else value
