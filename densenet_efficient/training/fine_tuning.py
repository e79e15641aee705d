"""Starting a run from `--weights`: a file, or another run."""

from pathlib import Path

from .._text import warn
from ..errors import InputError
from ..interop.weights import MismatchError, load_adapted
from ..models.densenet import DenseNet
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
