"""The processes that decode image files. They are started once, since spawning takes seconds."""

import multiprocessing
import os
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing import resource_tracker

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ...errors import InputError, RunError
from ..keys import integer_variable
from . import picture
from .images import ImageReader

Job = tuple[list[str], list[list[float]] | None]  # a batch's files, and their random numbers
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def is_worker_death(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and str(error).startswith("DataLoader worker")


def worker_count(asked: int | None, decoding_cost: int) -> int:
    """Returns `asked`, or else one per core: at most 8, and within the decoding memory budget."""
    if asked is not None:
        return asked
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    share = (cores or 1) // max(1, integer_variable("LOCAL_WORLD_SIZE", 1))
    return max(1, min(8, share, picture.BUDGET_BYTES // max(1, decoding_cost)))


class Workers:
    """Wraps a DataLoader and acts as its sampler, so one loader serves every split and epoch."""

    def __init__(self, reader: ImageReader, count: int, pin: bool) -> None:
        self.reader, self.count, self.pin = reader, count, pin
        self.loader: DataLoader[Tensor | Exception] | None = None

    def read(self, jobs: Iterator[Job]) -> Iterator[Tensor]:
        """Yields a batch for each job. Calling it again abandons the remaining jobs."""
        self.jobs = jobs
        if self.loader is None:
            self.loader = DataLoader(
                _Batches(self.reader),
                batch_size=None,
                sampler=self,
                num_workers=self.count,
                persistent_workers=self.count > 0,
                pin_memory=self.pin,
                worker_init_fn=_follow_trainer,
                generator=torch.Generator(),  # leave the global RNG, which dropout uses, alone
            )
        with _signals_held():
            batches = iter(self.loader)
        for batch in batches:
            if isinstance(batch, Exception):
                raise batch
            yield batch

    def __iter__(self) -> Iterator[Job]:
        return self.jobs

    def close(self) -> None:
        self.loader = None  # torch ends the processes when nothing refers to it


@dataclass(frozen=True)
class _Batches(Dataset[Tensor | Exception]):
    reader: ImageReader

    def __getitem__(self, job: Job) -> Tensor | Exception:
        paths, draws = job
        try:
            images = [self.reader.read(x, draws[i] if draws else None) for i, x in enumerate(paths)]
        except (InputError, RunError) as error:
            return error  # raised here, it would come back wrapped in a traceback
        return torch.from_numpy(np.stack(images))


@contextmanager
def _signals_held() -> Iterator[None]:
    """Blocks the stop signals. New workers inherit that until `_follow_trainer` runs in them."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    if multiprocessing.get_start_method() != "fork":
        resource_tracker.ensure_running()  # starting it later would unblock the signals
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _follow_trainer(_worker_id: int) -> None:
    """Make a DataLoader worker end with the trainer, and no sooner.

    Terminals and schedulers signal both, and a worker that died at once would make torch raise
    in the middle of the trainer's step.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "alarm"):
        signal.signal(signal.SIGTERM, lambda *_: signal.alarm(120))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # the reader has its own limit
    # torch watches the worker's parent, which under a fork server is not the trainer.
    threading.Thread(target=_exit_after_trainer, daemon=True).start()


def _exit_after_trainer() -> None:
    if (trainer := multiprocessing.parent_process()) is not None:
        trainer.join()
        os._exit(1)
