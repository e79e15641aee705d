"""Loads weights saved by this package or by another DenseNet, all of them or none."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from torch import Tensor, nn

from ..errors import InputError
from ..models.densenet import DenseNet
from .channel_order import move_new_channels_last, order_in_statistics
from .key_names import Order, is_head, respell
from .state_dicts import Candidate, find_candidates, most_usual
from .tensor_files import Contents, read_tensor_file

M = TypeVar("M", bound=nn.Module)
Source = str | os.PathLike[str] | Mapping[str, object]
# From a name, the source's tensor and the model's: the tensor to load.
Adapter = Callable[[str, Tensor, Tensor], Tensor]

_COUNTER = "num_batches_tracked"
_ELSEWHERE = (
    "For --weights or a builder's weights=, load it that way once, and give them the file that "
    "torch.save(model.state_dict(), path) then writes"
)


class MismatchError(InputError):
    """The weights are readable, but are those of another network."""


def load_weights(
    model: M,
    path_or_state_dict: Source,
    *,
    head: bool = True,
    key: str | None = None,
    new_channels: Order | None = None,
) -> M:
    """Load a file, a run's folder or a state dict into `model`, and return `model`.

    The weights may be under any key or prefix, and have torchvision's, timm's, MONAI's or the
    common CIFAR DenseNets' names. Unless every tensor matches it raises ValueError and changes
    nothing. No code in a file is run.

    Args:
        head: False leaves the classifier as it is, whatever the source has.
        key: which state dict to load, such as "state_dict_ema". Dots join nested keys.
        new_channels: "first" if the source's layers return `cat([new, x])`, "last" if
            `cat([x, new])`. Needed only where neither its statistics nor its names tell.
    """
    if new_channels not in (None, "first", "last"):
        raise InputError(f'new_channels must be "first" or "last", not {new_channels!r}')
    Weights(path_or_state_dict).load_into(model, head=head, key=key, new_channels=new_channels)
    return model


@dataclass(frozen=True)
class _Fit:
    candidate: Candidate
    matched: dict[str, Tensor]
    problems: dict[str, list[str]]  # by kind


class Weights:
    """A source of weights, read once."""

    def __init__(self, source: Source) -> None:
        if isinstance(source, Mapping):
            self.origin, self.contents = "the state dict", Contents(source, [])
            return
        path = Path(source).expanduser()
        if path.is_dir():
            path /= "model.pt"
            if not path.exists():
                raise InputError(
                    f"'{source}' has no model.pt, which a run writes after its first epoch; "
                    "name a weights file or a run's folder"
                )
        self.origin, self.contents = f"'{path}'", read_tensor_file(path)

    def load_into(
        self,
        model: nn.Module,
        *,
        head: bool = True,
        key: str | None = None,
        new_channels: Order | None = None,
        adapt: Adapter = lambda name, given, own: given,
    ) -> None:
        state = model.state_dict()
        keys = {name: key for key, name in respell(state).items()}
        fit = self.choose({name: state[keys[name]] for name in keys}, head, key, adapt)
        tensors = fit.matched
        if self._order(fit, model, new_channels) == "first":
            tensors = move_new_channels_last(tensors)
        model.load_state_dict(state | {keys[name]: tensor for name, tensor in tensors.items()})

    def choose(self, own: dict[str, Tensor], head: bool, key: str | None, adapt: Adapter) -> _Fit:
        """The one state dict that fits a model's `own`, which has torchvision's names."""
        wanted = {name: tensor for name, tensor in own.items() if head or not is_head(name)}
        fits = [_fit(found, wanted, head, adapt) for found in self._candidates(own, key)]
        good = [fit for fit in fits if not fit.problems]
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

    def _order(self, fit: _Fit, model: nn.Module, asked: Order | None) -> Order:
        is_ours = any(isinstance(module, DenseNet) for module in model.modules())
        if not (asked or is_ours or fit.candidate.is_renamed):
            return "last"  # as they are: someone else's model may itself put new channels first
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
        elif "missing" in fit.problems and self.contents.skipped:
            lines.append(self._skipped().strip())
        return MismatchError("\n".join(lines))

    def _skipped(self) -> str:
        names = [name[:200] for name in dict.fromkeys(self.contents.skipped)]
        return f" Left unbuilt, since that could run code: {_listed(names, 4)}." if names else ""


def _fit(candidate: Candidate, own: dict[str, Tensor], head: bool, adapt: Adapter) -> _Fit:
    given = {name: t for name, t in candidate.tensors.items() if head or not is_head(name)}
    matched = {name: adapt(name, t, own[name]) for name, t in given.items() if name in own}
    problems = {
        # Files older than torch 0.4.1 have no counters.
        "missing": [name for name in own if name not in given and not name.endswith(_COUNTER)],
        "not in the model": [n for n in given if n not in own and not n.endswith(_COUNTER)],
        "wrong size": [
            f"{name} is {tuple(tensor.shape)}, not {tuple(own[name].shape)}"
            for name, tensor in matched.items()
            if tensor.shape != own[name].shape
        ],
    }
    return _Fit(candidate, matched, {kind: names for kind, names in problems.items() if names})


def _listed(items: list[str], most: int = 12) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if items[most:] else "")
