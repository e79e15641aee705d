"""The images and the learning rate of each step.

Both are functions of the seed and the position in the run. A checkpoint therefore holds no
generator state, and the images of a step do not depend on the number of processes or workers.
"""

import math

import torch
from torch import Tensor

from ..data.seeds import generator
from .config import Config


def epoch_batches(config: Config, count: int, epoch: int, processes: int) -> list[Tensor]:
    """The image indices of each global batch.

    A short last batch is kept, unless one of its micro-batches would have fewer than two images.
    """
    order = torch.randperm(count, generator=generator(config.seed, "order", epoch))
    batches = list(order.split(config.batch_size))
    smallest = min(config.batch_size, 2 * processes * config.micro_batches)
    return batches[:-1] if len(batches) > 1 and len(batches[-1]) < smallest else batches


def learning_rate(config: Config, epoch: int, step: int, steps_per_epoch: int) -> float:
    """The learning rate of a step. Epochs and steps count from 0."""
    assert config.lr
    done = epoch * steps_per_epoch + step
    warmup = round(config.warmup_epochs * steps_per_epoch)
    if done < warmup:
        return config.lr * (done + 1) / warmup
    if config.schedule == "cosine":
        fraction = (done - warmup) / (config.n_epochs * steps_per_epoch - warmup)
        return config.lr * (1 + math.cos(math.pi * fraction)) / 2
    drops = sum(epoch >= share * config.n_epochs for share in (0.5, 0.75))
    return config.lr / 10**drops
