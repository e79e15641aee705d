"""Generated shapes for the offline demo. They are never a stand-in for a real data set."""

import torch

from .examples import Examples, Source

_SHAPES = ("disc", "ring", "square", "cross", "rows", "columns")
_SIZE = 32


def generate() -> Source:
    source = torch.Generator().manual_seed(0)
    classes = [f"generated-{shape}" for shape in _SHAPES]
    return Source(classes, {"train": _draw(1920, source), "test": _draw(480, source)})


def _draw(count: int, source: torch.Generator) -> Examples:
    """Draws light shapes on dark backgrounds, with random position, size, colour and noise."""

    def uniform(low: float, high: float, *shape: int) -> torch.Tensor:
        return low + (high - low) * torch.rand(count, *shape, generator=source)

    grid = torch.arange(_SIZE)
    radius = uniform(6, 11, 1, 1)
    y = (grid[:, None] - uniform(11, 21, 1, 1)) / radius
    x = (grid[None, :] - uniform(11, 21, 1, 1)) / radius
    distance = x * x + y * y
    box = (x.abs() < 1) & (y.abs() < 1)
    masks = [
        distance < 1,
        (distance < 1) & (distance > 0.4),
        box,
        box & ((x.abs() < 0.3) | (y.abs() < 0.3)),
        box & (y * 2 % 1 < 0.5),
        box & (x * 2 % 1 < 0.5),
    ]
    labels = torch.arange(count) % len(masks)
    mask = torch.stack(masks)[labels, torch.arange(count), :, :, None]
    images = torch.where(mask, uniform(120, 225, 1, 1, 3), uniform(30, 100, 1, 1, 3))
    return Examples(labels, images=(images + uniform(-30, 30, _SIZE, _SIZE, 3)).to(torch.uint8))
