"""A run's network before its first step: its weights, and whether the images suit it."""

from pathlib import Path

import torch
from torch import Tensor

from .._device import autocast
from .._text import warn
from ..errors import InputError
from ..interop.weights import MismatchError, load_adapted
from ..models.densenet import DenseNet
from ..models.presets import IMAGENET
from ..routes.explain import explain
from .config import Config, Settings, network_settings
from .run_folder import RunFolder
from .spec import ModelSpec


def settings_of_weights(path: Path) -> Settings:
    """The architecture of the run that `--weights` names, if it names one."""
    run = RunFolder.named(path)
    if not run.spec.is_file():
        return {}
    network = ModelSpec.read(run.spec).architecture
    return {**network_settings(network), "in_channels": network["in_channels"]}


def namesake_warning(config: Config, settings: Settings) -> list[str]:
    """`--depth 121` takes DenseNet-121's blocks, but keeps the growth rate of CIFAR's networks."""
    named = IMAGENET.get(name := f"densenet{config.depth}")
    if not named or "growth_rate" in settings or list(config.blocks) != named["block_config"]:
        return []
    return [
        f"this network has DenseNet-{config.depth}'s blocks with growth_rate {config.growth_rate}, "
        f"and so far fewer parameters. The real one has {named['growth_rate']}: --model {name}"
    ]


def start_from_weights(model: DenseNet, config: Config, classes: list[str]) -> str:
    assert config.weights
    path = Path(config.weights)
    if path.is_dir():
        path = RunFolder(path).model
    if not path.is_file():
        raise InputError(f"--weights: {path} does not exist; name a weights file or a run's folder")
    try:
        has_head, notes = load_adapted(model, path)
    except MismatchError as error:
        raise InputError(
            f"--weights {path} cannot be loaded into {config.model_name}; give the --model, or "
            f"the depth, growth_rate, bottleneck and small_inputs, that match it. {error}"
        ) from None
    for note in notes:
        warn(note)
    if not has_head:
        return f"weights from {path}, with a new classifier"
    run = RunFolder(path.parent)
    if path == run.model and run.spec.is_file():
        order = _outputs_by_name(ModelSpec.read(run.spec).classes, classes)
        if order != sorted(order):
            for parameter in model.classifier.parameters():
                parameter.detach().copy_(parameter.detach()[order])
            return f"weights from {path}, with the classifier's outputs matched by name"
    return f"weights from {path}"


def _outputs_by_name(old: list[str], new: list[str]) -> list[int]:
    """The old output for each new class: a table's order changes when its rows are sorted."""
    places = {name: place for place, name in enumerate(old)}
    spare = iter(sorted(set(range(len(new))) - {places.get(name) for name in new}))
    return [places[name] if name in places else next(spare) for name in new]


def fewest_in_a_piece(model: DenseNet, config: Config, device: torch.device) -> int:
    """Batch norm needs two images if they shrink to one pixel. Also proves that they fit."""
    try:
        with torch.no_grad():
            last = model.eval().forward_features(blank_images(config, device, 1))
    except InputError:
        raise
    except ValueError as error:
        raise InputError(
            f"image_size {config.image_size} does not suit the model: {error}"
        ) from None
    return 2 if last.shape[-1] == 1 else 1


def routes_taken(model: DenseNet, config: Config, device: torch.device) -> str:
    """The routes and backends that training will take."""
    with autocast(device, config.precision):
        blocks = explain(model.train(), blank_images(config, device, 2))
    # A fused block's reason starts with what it pairs with, which differs from block to block.
    said = (f"{b.backend} ({b.route} route): {b.reason.split('; ', 1)[-1]}" for b in blocks)
    return "; ".join(dict.fromkeys(said))


def blank_images(config: Config, device: torch.device, count: int) -> Tensor:
    assert config.image_size and config.in_channels
    size = (count, config.image_size, config.image_size, config.in_channels)
    return torch.zeros(size, device=device).permute(0, 3, 1, 2)
