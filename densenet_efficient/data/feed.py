"""Batches for the network: fetched, normalised and augmented a whole batch at a time."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from .._keys import integer_variable
from ..errors import InputError
from .examples import Examples, Files, Pixels
from .images import read_image

SMALL_IMAGE = 64  # up to this side, images get the CIFAR stem and the CIFAR augmentation


def draw_augmentation(count: int, source: torch.Generator, flip: bool) -> Tensor:
    """Five uniform numbers an image: mirror (if below a half), top, left, area and aspect."""
    draws = torch.rand(count, 5, generator=source)
    if not flip:
        draws[:, 0] = 1
    return draws


def flip_and_crop(images: Tensor, draws: Tensor) -> Tensor:
    """Mirror, pad with zeros by an eighth of the side, and crop: one gather over N x H x W x C."""
    count, side, _, channels = images.shape
    pad = max(1, round(side / 8))
    padded_side = side + 2 * pad
    top, left = (draws[:, 1:3, None] * (2 * pad + 1)).long().unbind(1)
    steps = torch.arange(side, device=images.device)
    rows, columns = top + steps, left + steps
    columns = torch.where(draws[:, :1] < 0.5, padded_side - 1 - columns, columns)
    rows = rows + padded_side * torch.arange(count, device=images.device)[:, None]
    positions = rows[:, :, None] * padded_side + columns[:, None, :]
    pixels = F.pad(images, (0, 0, pad, pad, pad, pad)).reshape(-1, channels)
    return pixels.index_select(0, positions.view(-1)).view(images.shape)


class Feed:
    def __init__(
        self,
        size: int,
        mean: Sequence[float],
        std: Sequence[float],
        device: torch.device,
        workers: int | None,
    ) -> None:
        self.size, self.device = size, device
        self.mean = 255 * torch.tensor(mean, device=device)
        self.std = 255 * torch.tensor(std, device=device)
        self.workers = _default_workers() if workers is None else workers

    def inputs(self, images: Tensor, draws: Tensor | None = None) -> Tensor:
        """From uint8 N x H x W x C to what the network takes, channels-last."""
        # A mean for each value of a row keeps the inner loop long enough to vectorise.
        width = images.shape[2]
        rows = images.to(self.device).flatten(2).float()
        batch = rows.sub_(self.mean.repeat(width)).div_(self.std.repeat(width)).view(images.shape)
        if draws is not None:
            batch = flip_and_crop(batch, draws.to(self.device))
        batch = batch.permute(0, 3, 1, 2)
        if width != self.size:
            batch = F.interpolate(batch, (self.size, self.size), mode="bilinear", antialias=True)
        return batch

    def batches(
        self, examples: Examples, pieces: list[Tensor], draws: Tensor | None = None
    ) -> Generator[tuple[Tensor, Tensor], None, None]:
        """Inputs and labels for each tensor of indices. `draws` has a row for each example."""
        fetched: Iterator[Tensor]
        if isinstance(examples, Pixels):
            images = examples.images
            fetched = (images.index_select(0, piece.to(images.device)) for piece in pieces)
        elif self.size > SMALL_IMAGE:  # cropped from the full image, so the workers do it
            fetched, draws = self._stream(examples, pieces, draws), None
        else:
            fetched = self._stream(examples, pieces, None)
        for batch, piece in zip(fetched, pieces):
            inputs = self.inputs(batch, None if draws is None else draws[piece])
            yield inputs, examples.labels[piece].to(self.device)

    def _stream(self, files: Files, pieces: list[Tensor], draws: Tensor | None) -> Iterator[Tensor]:
        loader = DataLoader(
            _FileBatches(
                files.paths, [p.tolist() for p in pieces], draws, self.size, len(self.mean)
            ),
            batch_size=None,
            num_workers=min(self.workers, len(pieces)),
            pin_memory=self.device.type == "cuda",
            worker_init_fn=follow_trainer,
            generator=torch.Generator(),  # or it would draw from the one that dropout uses
        )
        for batch in loader:
            if isinstance(batch, InputError):
                raise batch
            yield batch


@dataclass(frozen=True)
class _FileBatches(Dataset[Tensor | InputError]):
    paths: list[str]
    pieces: list[list[int]]
    draws: Tensor | None
    size: int
    channels: int

    def __len__(self) -> int:
        return len(self.pieces)

    def __getitem__(self, number: int) -> Tensor | InputError:
        images = []
        for index in self.pieces[number]:
            draws = None if self.draws is None else self.draws[index].tolist()
            try:
                images.append(read_image(self.paths[index], self.size, self.channels, draws))
            except InputError as error:
                return error  # raised here, it would come back wrapped in a traceback
        return torch.from_numpy(np.stack(images))


def _default_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min(8, (cores or 1) // integer_variable("LOCAL_WORLD_SIZE", 1)))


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
