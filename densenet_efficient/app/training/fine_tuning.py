"""Starting a run from `--weights`, which set the network, the preprocessing and the recipe."""

import json
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from ...errors import InputError, reading
from ...models.densenet import DenseNet
from ...weights.load import MismatchError, load_adapted
from ...weights.shapes import architecture_of
from ...weights.sources import HUB_FILES, existing, is_name
from ...weights.tensor_files import read_tensor_file
from ..data.seen import Seen
from ..keys import as_text
from ..text import warn
from .config import Config, Settings, network_settings, overlay
from .run_data import RunData
from .run_folder import RunFolder
from .spec import ModelSpec

# Tuned on real images; docs/training.md has the comparison. `Config` has the learning rates.
RECIPE: Settings = {
    "optimizer": "adamw",
    "schedule": "cosine",
    "warmup_epochs": 1.0,
    "n_epochs": 10,
    "batch_size": 32,
}
_IMAGENET: Settings = {
    "image_size": 224,
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
}
_INPUT_KEYS = ("image_size", "mean", "std", "window", "fit", "background")


@dataclass
class Start:
    name: str  # as config.yaml records it
    file: Path
    settings: Settings  # the user's settings, over those that the weights imply
    notes: list[str]
    seen: Seen
    classes: list[str] | None  # known only if the weights come from a run

    @classmethod
    def of(cls, given: Settings) -> "Start":
        name, run = given["weights"], None
        try:
            file = existing(name, lambda: _torchvision_name(given))
        except InputError as error:
            raise InputError(f"--weights: {error}") from None
        folder = RunFolder(file.parent)
        if file in (folder.model, folder.checkpoint, folder.previous) and folder.spec.is_file():
            run = RunData(folder, ModelSpec.read(folder.spec))
            network, origin = run.spec.architecture, "the run"
            inputs = {key: value for key in _INPUT_KEYS if (value := getattr(run.spec, key))}
        else:
            network = architecture_of(read_tensor_file(file).value, f"--weights {name}")
            origin, inputs = _published_inputs(file, network["small_inputs"])
        if "image_size" in inputs and (channels := given.get("in_channels")) == 3:
            inputs |= {key: [*inputs[key] * 3][:channels] for key in ("mean", "std")}
        implied = {**network_settings(network), "in_channels": network["in_channels"], **inputs}
        # An explicit auto in a config means the value that the weights imply.
        chosen = {k: x for k, x in given.items() if x is not None or k not in implied}
        if network["in_channels"] not in (1, 3):
            implied["in_channels"] = None
        taken = [f"{key} {as_text(x)}" for key, x in inputs.items() if key not in chosen]
        notes = [f"preprocessing from {origin}: {'; '.join(taken)}"] if taken else []
        return cls(
            name if is_name(name) else str(Path(name).resolve()),
            file,
            overlay(RECIPE | implied, chosen),
            notes,
            run.seen() if run else Seen(),
            run.spec.classes if run else None,
        )

    def load(self, model: DenseNet, config: Config, classes: list[str]) -> str:
        """Load the weights into `model`, and return a note for the user."""
        try:
            has_head, notes = load_adapted(model, self.file)
        except MismatchError as error:
            raise InputError(
                f"--weights {config.weights} cannot be loaded into {config.model_name}. Without "
                f"--model, --depth and the like, the weights choose the network. {error}"
            ) from None
        for note in notes:
            warn(note)
        if not has_head:
            # The first steps' gradients through a random classifier would disturb the features.
            nn.init.zeros_(model.classifier.get_parameter("weight"))
            return f"weights from {config.weights}, with a new classifier"
        order = _outputs_by_name(self.classes or classes, classes)
        if order == sorted(order):
            return f"weights from {config.weights}"
        for parameter in model.classifier.parameters():
            parameter.detach().copy_(parameter.detach()[order])
        return f"weights from {config.weights}, with the classifier's outputs matched by name"


def _torchvision_name(given: Settings) -> str:
    named = given["weights"].partition("_Weights.")
    return named[0].lower() if named[1] else f"densenet{given.get('depth', 121)}"


def _published_inputs(file: Path, small_inputs: bool) -> tuple[str, Settings]:
    """The source of the preprocessing that these weights expect, and its config keys."""
    described = file.with_name("config.json")
    if file.name in HUB_FILES and described.is_file():
        with reading(described, "is not a timm config ({!r})"):
            whole = json.loads(described.read_bytes())
            keys = whole.get("pretrained_cfg", whole)
            if "input_size" in keys:
                inputs = {"image_size": max(keys["input_size"][1:]), "mean": keys["mean"]}
                # The Hub's center crop is ignored: it suits ImageNet, but would cut off parts of a
                # user's images.
                fit = {"fit": "stretch"} if keys.get("crop_mode") == "squash" else {}
                return "the Hub's config", inputs | {"std": keys["std"]} | fit
    return "ImageNet", {} if small_inputs else dict(_IMAGENET)


def _outputs_by_name(old: list[str], new: list[str]) -> list[int]:
    """The index of the old output for each new class. Sorting a table can reorder its classes."""
    places = {name: place for place, name in enumerate(old)}
    spare = iter(sorted(set(range(len(new))) - {places.get(name) for name in new}))
    return [places[name] if name in places else next(spare) for name in new]
