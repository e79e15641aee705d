"""Loads weights saved by this package or by another DenseNet, and reports what it skips."""

import math
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import TypeVar

import torch
from torch import Tensor, nn

from .._text import some
from ..errors import InputError
from ..models.densenet import DenseNet
from ..models.presets import depth_of
from .channel_order import move_new_channels_last, order_in_statistics
from .key_names import Order, is_head, is_spare_buffer, respelled
from .shapes import architecture_of
from .sources import Named, locate
from .state_dicts import Candidate, dicts_of_tensors, find_candidates, most_usual
from .tensor_files import read_tensor_file
from .torch_pickle import Contents

M = TypeVar("M", bound=nn.Module)
Source = Named | Mapping[str, object]

_ELSEWHERE = (
    "To use these weights with --weights or a builder's weights=, load them that way once, save "
    "them with torch.save(model.state_dict(), path), and pass that file"
)


class MismatchError(InputError):
    """The weights could be read, but belong to a different architecture."""


def load_weights(
    model: M,
    path_or_state_dict: Source,
    *,
    head: bool = True,
    key: str | None = None,
    new_channels: Order | None = None,
) -> M:
    """Load trained weights into a model.

    The weights may be under any key or prefix of a checkpoint, or inside a pickled model. They may
    use the parameter names of torchvision, timm, MONAI or the common CIFAR DenseNets. A warning
    lists any tensors that are not loaded, such as those of a wrapper module. Loading a file never
    runs code from it.

    Args:
        model: the network to load the weights into.
        path_or_state_dict: a file, a run folder, a state dict, a name on the Hugging Face Hub such
            as "hf-hub:timm/densenet121.ra_in1k", a downloaded Hub snapshot, or torchvision's
            "DEFAULT".
        head: if False, keep the model's classifier and ignore the one in the weights.
        key: which state dict of a checkpoint to load, such as "state_dict_ema". Join nested keys
            with dots.
        new_channels: "first" if the layers of the saved network return `cat([new, x])`, or "last"
            if they return `cat([x, new])`. This is needed only if neither the running statistics
            nor the parameter names show the order.

    Returns:
        `model`, changed in place.

    Raises:
        ValueError: if any layer does not match. The model is then unchanged.

    Example:
        >>> import torch
        >>> from densenet_efficient import DenseNet, load_weights
        >>> trained = DenseNet(block_config=(2, 2))
        >>> torch.save({"state_dict": trained.state_dict(), "epoch": 3}, "checkpoint.pt")
        >>> model = load_weights(DenseNet(block_config=(2, 2)), "checkpoint.pt")
        >>> torch.equal(model.classifier.weight, trained.classifier.weight)
        True
    """
    if new_channels not in (None, "first", "last"):
        raise InputError(f'new_channels must be "first" or "last", not {new_channels!r}')
    loader = _Loader(model, path_or_state_dict)
    fit = loader.choose(head=head, key=key)
    for note in loader.load(fit, any(map(is_head, fit.matched)), new_channels):
        warnings.warn(note, stacklevel=2)
    return model


def load_adapted(
    model: DenseNet, source: Source, resize_head: bool = False
) -> tuple[bool, list[str]]:
    """Load weights, adapting the filters to the model and skipping a classifier that does not fit.

    With `resize_head`, the model takes the number of classes of the weights. Returns whether the
    classifier was loaded, and messages for the user about what was skipped.
    """
    loader, wants_head = _Loader(model, source, adapt=True), model.num_classes > 0
    with suppress(MismatchError):
        return True, loader.load(loader.choose(), wants_head)
    fit = loader.choose(head=False)
    size = fit.candidate.tensors.get("classifier.weight", torch.empty(0)).shape
    classes = size[0] if size[1:] == (model.num_features,) else None
    if resize_head:
        if classes is None:
            raise InputError(
                f'{loader.origin} has no single Linear under "classifier"; pass num_classes for '
                "a new head, or num_classes=0 for none"
            )
        model.reset_classifier(classes)
        return True, loader.load(loader.choose(), wants_head)
    notes = loader.load(fit, wants_head)
    # A different number of classes means that the user wants a new head. If the head was skipped
    # for any other reason, tell the user.
    if wants_head and classes in (None, model.num_classes):
        notes += loader.notes_on_head()
    return False, notes


class _Fit:
    """How well a candidate state dict matches `own`, the model's state dict."""

    def __init__(
        self, candidate: Candidate, own: dict[str, Tensor], head: bool, adapt: bool
    ) -> None:
        self.candidate = candidate
        given = {name: x for name, x in candidate.tensors.items() if head or not is_head(name)}
        self.matched = {
            name: _adapt_filters(name, tensor, own[name]) if adapt else tensor
            for name, tensor in given.items()
            if name in own
        }
        extra = _without_counters(name for name in given if name not in own)
        problems = {
            "missing": _without_counters(name for name in own if name not in given),
            "not in the model": [name for name in extra if not is_spare_buffer(name)],
            "wrong size": [
                f"{name} is {tuple(tensor.shape)}, not {tuple(own[name].shape)}"
                for name, tensor in self.matched.items()
                if tensor.shape != own[name].shape
            ],
        }
        self.problems = {kind: names for kind, names in problems.items() if names}
        # Tensors that the model neither has nor needs.
        self.spare = [*filter(is_spare_buffer, extra), *_without_counters(candidate.outside)]


class _Loader:
    """A model, and a source of weights that is read once."""

    def __init__(self, model: nn.Module, source: Source, adapt: bool = False) -> None:
        self.model, self.adapt = model, adapt
        if isinstance(source, Mapping):
            self.origin, self.contents = "the state dict", Contents(source, [])
            return
        path = locate(source, lambda: _name_of(model))
        self.origin, self.contents = f"'{path}'", read_tensor_file(path)

    def load(self, fit: _Fit, wants_head: bool, new_channels: Order | None = None) -> list[str]:
        """Load the matched tensors, and return messages for the user about what was skipped."""
        state, tensors = self.model.state_dict(), fit.matched
        keys = respelled({key: key for key in state})
        if self._order(fit, new_channels) == "first":
            tensors = move_new_channels_last(tensors)
        self.model.load_state_dict(state | {keys[name]: x for name, x in tensors.items()})
        spare = [name for name in fit.spare if wants_head or not is_head(name)]
        note = f"{self.origin} also holds {_listed(spare)}, which the model has no place for"
        return [f"{note}. The rest was loaded"] if spare else []

    def notes_on_head(self) -> list[str]:
        """List the tensors that may be the saved classifier, under any name in any state dict."""
        matrices = [
            f"{'.'.join([*place, key])} {tuple(tensor.shape)}"
            for place, tensors, _ in dicts_of_tensors(self.contents.value)
            for key, tensor in tensors.items()
            if "weight" in key and (tensor.dim() == 2 or is_head(key))
        ]
        wanted = f"Linear({self.model.num_features}, {self.model.num_classes})"
        note = (
            f"the model's classifier is untrained: {self.origin} holds {_listed(matrices)}, but "
            f'under "classifier" no single {wanted} with a bias. To keep that head, save it under '
            '"classifier", set model.classifier to a module like it, and call load_weights'
        )
        return [note] if matrices else []

    def choose(self, head: bool = True, key: str | None = None) -> _Fit:
        """Return the state dict that matches the model, or raise if there is no single choice."""
        own = respelled(self.model.state_dict())
        wanted = {name: tensor for name, tensor in own.items() if head or not is_head(name)}
        fits = [_Fit(found, wanted, head, self.adapt) for found in self._candidates(own, key)]
        good = [fit for fit in fits if not fit.problems]
        # If a file has both a pickled model and a state dict, the state dict has the weights.
        good = [fit for fit in good if not fit.candidate.is_whole_model] or good
        most = max(len(fit.matched) for fit in fits)
        best = good or [fit for fit in fits if len(fit.matched) == most]
        usual = most_usual([fit.candidate for fit in best])
        chosen = next((fit for fit in best if fit.candidate is usual), None)
        if not good:
            raise self._mismatch(chosen or max(best, key=lambda fit: len(fit.candidate.tensors)))
        if chosen is None:
            places = [fit.candidate.key for fit in good]
            raise InputError(
                f"{self.origin} holds several DenseNets that fit, under {_listed(places)}. Choose "
                f"one: load_weights(model, source, key={places[0]!r}). {_ELSEWHERE}"
            )
        return chosen

    def _candidates(self, own: dict[str, Tensor], key: str | None) -> list[Candidate]:
        found = list(find_candidates(self.contents.value, own))
        if not found:
            raise InputError(
                f"{self.origin} holds no state dict.{self._skipped()} Save the weights with "
                "torch.save(model.state_dict(), path)"
            )
        under = [c for c in found if key is None or f"{c.key}.".startswith(f"{key}.")]
        if not under:
            largest = sorted(found, key=lambda candidate: -len(candidate.tensors))
            raise InputError(
                f"{self.origin} holds no state dict under {key!r}; it has tensors under "
                f"{_listed([candidate.key or 'no key' for candidate in largest])}"
            )
        return under

    def _order(self, fit: _Fit, asked: Order | None) -> Order:
        is_ours = any(isinstance(module, DenseNet) for module in self.model.modules())
        if not (asked or is_ours or fit.candidate.is_renamed):
            return "last"  # do not reorder: a third-party model may itself put new channels first
        seen = order_in_statistics(fit.matched)
        if asked and seen and asked != seen:
            raise InputError(
                f"new_channels={asked!r}, but the running statistics in {self.origin} are those "
                f"of a network that puts new channels {seen}"
            )
        order = asked or seen or fit.candidate.order
        if order is None:
            raise InputError(
                f"{self.origin} does not show in which order its network concatenates. Look at "
                "its layers' torch.cat, and call load_weights with new_channels='last' for "
                f"[x, new] or new_channels='first' for [new, x]. {_ELSEWHERE}"
            )
        return order

    def _mismatch(self, fit: _Fit) -> MismatchError:
        where = f", under {fit.candidate.key}," if fit.candidate.key else ""
        lines = [f"{self.origin}{where} does not match the model:"]
        lines += [
            f"  {kind} ({len(found)}): {_listed(found)}" for kind, found in fit.problems.items()
        ]
        if all(
            is_head(entry.partition(" ")[0]) for found in fit.problems.values() for entry in found
        ):
            lines.append(
                "Only the classifier differs. To keep it, give the model one of its size "
                "(num_classes); head=False loads the rest without it."
            )
        elif "missing" in fit.problems and self._skipped() and not fit.candidate.is_whole_model:
            lines.append(self._skipped().strip())
        if "missing" in fit.problems and fit.spare:
            lines.append(f"Beside the DenseNet it holds {_listed(fit.spare)}.")
        return MismatchError("\n".join(lines))

    def _skipped(self) -> str:
        names = [name[:200] for name in dict.fromkeys(self.contents.skipped)]
        return f" Skipped, because loading could run code: {some(names, 4)}." if names else ""


def _name_of(model: nn.Module) -> str:
    network = architecture_of(model.state_dict(), "the model")
    return f"densenet{depth_of(network['block_config'], network['bottleneck'])}"


def _without_counters(names: Iterable[str]) -> list[str]:
    """Drop `num_batches_tracked`, which files older than torch 0.4.1 do not have."""
    return [name for name in names if not name.endswith("num_batches_tracked")]


def _adapt_filters(name: str, given: Tensor, own: Tensor) -> Tensor:
    """Adapt convolution filters to another number of input channels, or from 2D to 3D."""
    is_comparable = (
        given.dim() > 2
        and given.numel() > 0
        and given.shape[:1] == own.shape[:1]
        and given.shape[2:] == own.shape[3 if (given.dim(), own.dim()) == (4, 5) else 2 :]
    )
    is_stem = name == "features.conv0.weight"
    if not is_comparable or given.shape == own.shape:
        return given
    if is_stem and given.shape[1] != own.shape[1]:
        # Keep the filters' sum over channels, so that a greyscale image gives the same output.
        given, channels = given.to(own.dtype), own.shape[1]
        tiled = torch.cat([given] * math.ceil(channels / given.shape[1]), 1)[:, :channels]
        given = tiled + (given.sum(1, keepdim=True) - tiled.sum(1, keepdim=True)) / channels
    if given.dim() < own.dim() and given.shape[1] == own.shape[1]:
        # Keep the sum over depth, so that a volume of identical slices gives the same output.
        given = (given.to(own.dtype) / own.shape[2]).unsqueeze(2).expand(own.shape)
    return given


def _listed(items: list[str]) -> str:
    return some(items, 12)
