"""Turning SIGINT and SIGTERM into a request that the loop honours between steps."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ..data.workers import STOP_SIGNALS


@dataclass
class StopRequest:
    signal_number: int = 0

    def __bool__(self) -> bool:
        return self.signal_number != 0

    def receive(self, number: int, _frame: object) -> None:
        self.signal_number = number


@contextmanager
def deferred_stop() -> Iterator[StopRequest]:
    request = StopRequest()
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, request.receive) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
