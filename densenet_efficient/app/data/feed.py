"""Batches for the network: fetched, normalised and augmented a whole batch at a time."""

from collections.abc import Generator, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..device import memory_format, upload
from .augment import SMALL_IMAGE, Augmentation, flip_and_crop, turn_and_shift
from .examples import Examples
from .images import ImageReader
from .workers import Workers


class Feed:
    def __init__(
        self,
        reader: ImageReader,
        mean: Sequence[float],
        std: Sequence[float],
        device: torch.device,
        workers: int,
    ) -> None:
        self.size, self.device = reader.size, device
        self.mean = 255 * torch.tensor(mean, device=device)
        self.std = 255 * torch.tensor(std, device=device)
        self.workers = Workers(reader, workers, pin=device.type == "cuda")

    def inputs(self, images: Tensor, crops: Tensor | None = None) -> Tensor:
        """Converts N x H x W x C images from 0 to 255 into normalised N x C x H x W inputs."""
        # Repeating the mean along a whole row makes the inner loop long enough to vectorise.
        width = images.shape[2]
        rows = upload(images, self.device).flatten(2).to(torch.float32, copy=True)
        batch = rows.sub_(self.mean.repeat(width)).div_(self.std.repeat(width)).view(images.shape)
        if crops is not None:
            batch = flip_and_crop(batch, crops)
        batch = batch.permute(0, 3, 1, 2)
        if width != self.size:
            batch = F.interpolate(batch, (self.size, self.size), mode="bilinear", antialias=True)
        return batch

    def batches(
        self, examples: Examples, pieces: list[Tensor], augment: Augmentation | None = None
    ) -> Generator[tuple[Tensor, Tensor], None, None]:
        """Yields inputs and labels for each tensor of indices in `pieces`."""
        crop = augment if augment and not augment.gentle else None
        fetched: Iterator[Tensor]
        if (images := examples.images) is not None:
            fetched = (images.index_select(0, upload(piece, images.device)) for piece in pieces)
        else:
            # A large image is cropped at its full resolution, so the workers do it.
            early, crop = (crop, None) if self.size > SMALL_IMAGE else (None, crop)
            fetched = self.workers.read(
                (examples.take(piece).paths, early.draws[piece].tolist() if early else None)
                for piece in pieces
            )
        for batch, piece in zip(fetched, pieces):
            draws = upload(augment.draws[piece], self.device) if augment else None
            inputs = self.inputs(batch, draws if crop else None)
            if augment and draws is not None:
                if augment.gentle:
                    inputs = turn_and_shift(inputs, draws)
                if augment.flip_vertical:
                    flipped = draws[:, 5, None, None, None] < 0.5
                    inputs = torch.where(flipped, inputs.flip(2), inputs)
            inputs = inputs.contiguous(memory_format=memory_format(self.device))
            yield inputs, upload(examples.labels[piece], self.device)

    def close(self) -> None:
        self.workers.close()
