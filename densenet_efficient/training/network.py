"""A run's network before its first step: its weights, and whether the images suit it."""

from pathlib import Path

import torch
from torch import nn

from .._device import autocast
from ..errors import InputError
from ..interop.weights import MismatchError, Weights
from ..models.densenet import DenseNet
from ..routes.explain import explain
from .config import Config
from .run_folder import RunFolder


def start_from_weights(model: nn.Module, config: Config) -> str:
    assert config.weights
    path = Path(config.weights)
    if path.is_dir():
        path = RunFolder(path).model
    if not path.is_file():
        raise InputError(f"--weights: {path} does not exist; name a weights file or a run's folder")
    weights = Weights(path)
    try:
        weights.load_into(model)
    except MismatchError:
        try:
            weights.load_into(model, head=False)
        except MismatchError as error:
            raise InputError(
                f"--weights {path} cannot be loaded into {config.model_name}; depth, growth_rate, "
                f"bottleneck and small_inputs must match it. {error}"
            ) from None
        return f"weights from {path}, with a new classifier"
    return f"weights from {path}"


def routes_taken(model: DenseNet, config: Config, device: torch.device, piece: int) -> str:
    """The routes and backends that training will take. Also proves that the images fit."""
    assert config.image_size and config.mean
    size = config.image_size
    images = torch.zeros(2, size, size, len(config.mean), device=device).permute(0, 3, 1, 2)
    try:
        with torch.no_grad():
            last = model.eval().forward_features(images[:1])
    except ValueError as error:
        raise InputError(f"image_size {size} does not suit the model: {error}") from None
    if piece < 2 and last.shape[-1] == 1:
        raise InputError(
            f"image_size {size} shrinks to one pixel, so batch norm needs two images in each "
            "piece; batch_size must be at least twice processes times accumulation_steps"
        )
    with autocast(device, config.precision):
        blocks = explain(model.train(), images)
    return ", ".join(dict.fromkeys(f"{block.backend} ({block.route} route)" for block in blocks))
