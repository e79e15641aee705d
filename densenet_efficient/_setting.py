"""A value that a `with` block sets for its own thread."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

T = TypeVar("T")


class Setting(Generic[T]):
    """A thread-local value. torch.compile can read and guard on it, unlike a ContextVar."""

    def __init__(self) -> None:
        self._local = threading.local()

    @property
    def value(self) -> T | None:
        return getattr(self._local, "value", None)

    @contextmanager
    def set(self, value: T | None) -> Iterator[None]:
        before, self._local.value = self.value, value
        try:
            yield
        finally:
            self._local.value = before
