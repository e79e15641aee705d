"""Turning SIGINT and SIGTERM into a request that the loop honours between steps."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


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


def follow_trainer(_worker_id: int) -> None:
    """Make a DataLoader worker end with the trainer, and no sooner.

    Terminals and schedulers signal both, and a worker that died at once would make torch raise
    in the middle of the trainer's step.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "alarm"):
        signal.signal(signal.SIGTERM, lambda *_: signal.alarm(120))
    # torch watches the worker's parent, which under a fork server is not the trainer.
    threading.Thread(target=_exit_after_trainer, daemon=True).start()


def _exit_after_trainer() -> None:
    if (trainer := multiprocessing.parent_process()) is not None:
        trainer.join()
        os._exit(1)
