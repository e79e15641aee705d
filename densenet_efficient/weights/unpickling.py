"""An unpickler that calls only the stand-ins that its subclass provides.

It extends pickle's Python implementation, because the C implementation allocates its memo and byte
strings from sizes in the file, so that one flipped bit can request gigabytes. Both implementations
let a file set any attribute of the functions that `find_class` allows, so some opcodes are replaced
here.
"""

import pickle
import struct
from collections.abc import Callable
from typing import BinaryIO


class RestrictedUnpickler(pickle._Unpickler):
    # Attributes of pickle's unpickler that its type stubs omit.
    stack: list[object]
    read: Callable[[int], bytes]
    pop_mark: Callable[[], list[object]]

    def __init__(self, stream: BinaryIO, encoding: str) -> None:
        """`stream` must be in memory, because a file's `read(n)` allocates n bytes up front."""
        super().__init__(stream, encoding=encoding, errors="replace")

    def stand_in(self, name: str) -> object:
        """Return the replacement for the class or function with this dotted name."""
        raise NotImplementedError

    def restore(self, target: object, state: object) -> None:
        """Give a stand-in its state. pickle would set any attribute of any object here."""
        raise NotImplementedError

    def find_class(self, module: str, name: str) -> object:
        return self.stand_in(f"{module}.{name}")

    def _call(self) -> None:
        arguments, function = self.stack.pop(), self.stack[-1]
        if not isinstance(arguments, tuple):
            raise pickle.UnpicklingError("a call's arguments are not a tuple")
        if not callable(function):
            raise pickle.UnpicklingError(f"{type(function).__name__!r} object is not callable")
        self.stack[-1] = function(*arguments)

    def _call_without_keywords(self) -> None:
        self.stack.pop()
        self._call()

    def _build(self) -> None:
        state = self.stack.pop()
        self.restore(self.stack[-1], state)

    def _add_to_set(self) -> None:
        items = self.pop_mark()
        if isinstance(target := self.stack[-1], set):
            target.update(items)

    def _bytearray(self) -> None:
        (length,) = struct.unpack("<Q", self.read(8))
        self.stack.append(bytearray(self.read(length)))

    def _extension(self) -> None:
        # pickle's extension cache is shared by the whole process, and bypasses find_class.
        raise pickle.UnpicklingError("it names an object by a copyreg code")

    dispatch: dict[int, Callable[..., None]] = {  # type: ignore[misc]  # noqa: RUF012
        **pickle._Unpickler.dispatch,
        pickle.REDUCE[0]: _call,
        pickle.NEWOBJ[0]: _call,
        pickle.NEWOBJ_EX[0]: _call_without_keywords,
        pickle.BUILD[0]: _build,
        pickle.ADDITEMS[0]: _add_to_set,
        pickle.BYTEARRAY8[0]: _bytearray,
        **dict.fromkeys(pickle.EXT1 + pickle.EXT2 + pickle.EXT4, _extension),
    }
