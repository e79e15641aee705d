"""Loads weights saved by this package, torchvision, timm or gpleiss's DenseNet."""

import os
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

M = TypeVar("M", bound=nn.Module)

_NESTS = ("state_dict", "model", "model_state_dict")
_OLD_NAME = re.compile(r"(denselayer\d+\.(?:norm|relu|conv))\.([12])\.")
_HEAD = re.compile(r"(^|\.)(classifier|class_layers)\.")
_COUNTER = "num_batches_tracked"


def load_weights(
    model: M, path_or_state_dict: str | os.PathLike[str] | Mapping[str, Any], *, head: bool = True
) -> M:
    """Load a file or a state dict into `model`, and return `model`.

    Old key names, any prefix, and nesting under `state_dict` or `model` are understood. Unless
    every tensor matches it raises ValueError and changes nothing. No code in a file is run.

    Args:
        head: False leaves the classifier as it is, whatever the source has.
    """
    source: Any = path_or_state_dict
    origin = "the state dict" if isinstance(source, Mapping) else f"'{source}'"
    loaded = source if isinstance(source, Mapping) else _read(source)
    given = {_modern(key): tensor for key, tensor in _tensors(loaded, origin).items()}
    own = model.state_dict()
    names = {_modern(key): key for key in own}
    given = _align(given, list(names), origin)

    def wanted(key: str) -> bool:
        return head or not _HEAD.search(key)

    # Files older than torch 0.4.1 have no counters.
    missing = [k for k in names if wanted(k) and k not in given and not k.endswith(_COUNTER)]
    unexpected = [k for k in given if wanted(k) and k not in names and not k.endswith(_COUNTER)]
    matched = {names[k]: tensor for k, tensor in given.items() if wanted(k) and k in names}
    misfits = [
        f"{key} is {tuple(tensor.shape)}, not {tuple(own[key].shape)}"
        for key, tensor in matched.items()
        if tensor.shape != own[key].shape
    ]
    problems = {"missing": missing, "not in the model": unexpected, "wrong size": misfits}
    if any(problems.values()):
        lines = [
            f"\n  {kind} ({len(keys)}): {_listed(keys)}" for kind, keys in problems.items() if keys
        ]
        if all(_HEAD.search(key) for keys in problems.values() for key in keys):
            lines.append("\nOnly the classifier differs: head=False loads the rest.")
        raise ValueError(f"{origin} does not match the model:{''.join(lines)}")
    model.load_state_dict({**own, **matched})
    return model


def _modern(key: str) -> str:
    key = key.replace("_orig_mod.", "").replace("features.norm_final.", "features.norm5.")
    return _OLD_NAME.sub(r"\1\2.", key)


def _read(path: str | os.PathLike[str]) -> Any:
    with Path(path).open("rb") as file:
        start = file.read(9)
    if start[8:] == b"{":  # safetensors: a length of eight bytes, then JSON
        return _read_safetensors(path)
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"'{path}' is not a file of plain tensors, and nothing else is loaded because it could "
            "run code. Save it again with torch.save(model.state_dict(), path)"
        ) from error
    except MemoryError:
        raise
    except Exception as error:  # a damaged file can fail in any way
        raise ValueError(f"'{path}' is damaged or is not a weights file: {error!r}") from error


def _read_safetensors(path: str | os.PathLike[str]) -> dict[str, Tensor]:
    try:
        from safetensors import SafetensorError
        from safetensors.torch import load
    except ImportError as error:
        raise ValueError(f"reading '{path}' needs safetensors: pip install safetensors") from error
    try:
        return load(Path(path).read_bytes())
    except SafetensorError as error:
        raise ValueError(f"'{path}' is a damaged safetensors file: {error}") from error


def _tensors(loaded: Any, origin: str) -> dict[str, Tensor]:
    for _ in range(8):  # a pickled dict can contain itself
        if not isinstance(loaded, Mapping):
            break
        nested = [loaded[key] for key in _NESTS if isinstance(loaded.get(key), Mapping)]
        if not nested:
            found = {
                k: v for k, v in loaded.items() if isinstance(k, str) and isinstance(v, Tensor)
            }
            if found:
                return found
            break
        loaded = nested[0]
    raise ValueError(f"{origin} holds no state dict, at the top or under {', '.join(_NESTS)}")


def _align(given: dict[str, Tensor], names: list[str], origin: str) -> dict[str, Tensor]:
    """Give the source's keys the model's prefix, found by where each has its first dense layer."""
    anchor = next((name for name in names if "denselayer" in name), None)
    if anchor is None or anchor in given:
        return given
    start = anchor.index("denseblock" if "denseblock" in anchor else "denselayer")
    ours, tail = anchor[:start], anchor[start:]
    prefixes = [key.removesuffix(tail) for key in given if key == tail or key.endswith("." + tail)]
    if len(prefixes) > 1:
        raise ValueError(
            f"{origin} holds several DenseNets, under {_listed(prefixes)}; pass one's entries"
        )
    if not prefixes:
        return given
    # What lies outside that prefix is a wrapper's own, unless the model is that wrapper.
    theirs = prefixes[0]
    while ours and theirs and (last := ours.split(".")[-2] + ".") == theirs.split(".")[-2] + ".":
        ours, theirs = ours.removesuffix(last), theirs.removesuffix(last)
    return {ours + k.removeprefix(theirs): v for k, v in given.items() if k.startswith(theirs)}


def _listed(items: list[str], most: int = 12) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if items[most:] else "")
