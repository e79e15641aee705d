"""Data augmentation, applied to a whole batch at a time."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

SMALL_IMAGE = 64  # up to this side length, images get the CIFAR stem and the CIFAR augmentation
_DEGREES, _SHRINK = 7.0, 0.1


class Augmentation:
    """One epoch's random numbers, drawn up front so that batching and workers cannot alter them."""

    def __init__(
        self,
        count: int,
        source: torch.Generator,
        flip: bool,
        gentle: bool = False,
        flip_vertical: bool = False,
    ) -> None:
        self.gentle, self.flip_vertical = gentle, flip_vertical
        # Six uniform numbers per image: horizontal flip (if below 0.5), top offset, left offset,
        # area, aspect ratio or angle, and vertical flip (if below 0.5).
        self.draws = torch.cat([torch.rand(count, n, generator=source) for n in (5, 1)], 1)
        if not flip:
            self.draws[:, 0] = 1


def flip_and_crop(images: Tensor, draws: Tensor) -> Tensor:
    """Flips, zero-pads by an eighth of the side and crops N x H x W x C images, in one gather."""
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


def turn_and_shift(images: Tensor, draws: Tensor) -> Tensor:
    """Flips, slightly rotates, shrinks and shifts N x C x H x W images, without cropping them."""
    flip, top, left, area, angle = draws[:, :5].unbind(1)
    angle = (2 * angle - 1) * math.radians(_DEGREES)
    cos, sin = angle.cos(), angle.sin()
    # Zoom out until the rotated corners fit, and then by `slack`, to leave room for the shift.
    slack = _SHRINK * area
    zoom, mirror = (cos + sin.abs()) * (1 + slack), torch.where(flip < 0.5, -1, 1)
    across = [mirror * zoom * cos, -mirror * zoom * sin, slack * (2 * left - 1)]
    down = [zoom * sin, zoom * cos, slack * (2 * top - 1)]
    theta = torch.stack([*across, *down], 1).view(-1, 2, 3)
    grid = F.affine_grid(theta, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, align_corners=False)
