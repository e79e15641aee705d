"""Converts the weights of a DenseNet that concatenates `[new, old]` to our `[old, new]` order.

The tensors have the same shapes in both orders, so weights in the wrong order load without an error
and give wrong results. The state dicts in this file have torchvision's key names, under any prefix,
and their shapes have already been checked against a model.
"""

import re
from collections.abc import Iterator, Mapping
from itertools import count, pairwise, takewhile

import torch
from torch import Tensor

from ..errors import InputError
from .key_names import Order, is_head

_FIRST_LAYER = "denseblock1.denselayer1.conv1.weight"
_TRUNK = r"(conv0|norm[05]|denseblock\d+|transition\d+)\."


def order_in_statistics(state: Mapping[str, Tensor]) -> Order | None:
    """Infer the concatenation order from the running statistics, or return None if it is unclear.

    A layer's first norm reads all the channels that the previous layer's first norm read, so both
    have the same running statistics for those channels. They are at the start of the later norm's
    statistics if new channels go last, and at the end if new channels go first.
    """
    if_first = if_last = 0.0
    for layers in _blocks(state):
        for pair in pairwise(layers):
            for statistic in ("running_mean", "running_var"):
                before, after = (state.get(f"{layer}norm1.{statistic}") for layer in pair)
                if before is not None and after is not None and not before.is_meta:
                    before, after = before.cpu().float(), after.cpu().float()
                    if_last += (after[: len(before)] - before).abs().sum().item()
                    if_first += (after[-len(before) :] - before).abs().sum().item()
    if 100 * if_first < if_last:
        return "first"
    return "last" if 100 * if_last < if_first else None


def move_new_channels_last(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Permute the input channels of every layer that reads a concatenation."""
    trunk = _trunk(state)
    known = re.compile(re.escape(trunk) + _TRUNK)
    head = next((name for name in state if is_head(name)), "").rpartition(".")[0] + "."
    for name in state:
        if not (known.match(name) or (name.startswith(head) and head.endswith("classifier."))):
            raise InputError(
                f"the weights put new channels first, and it is not known how {name} reads them; "
                "load them into the DenseNet alone, with head=False if the head is not one Linear"
            )
    moved = dict(state)

    def reorder(norm: str, reader: str, widths: list[int]) -> None:
        vectors = (f"{norm}.{end}" for end in ("weight", "bias", "running_mean", "running_var"))
        for name, axis in (*((vector, 0) for vector in vectors), (reader, 1)):
            if name in state:
                moved[name] = torch.cat(state[name].split(widths[::-1], axis)[::-1], axis)

    for number, layers in enumerate(_blocks(state), 1):
        widths = [state[f"{layers[0]}conv1.weight"].shape[1]]
        for layer in layers:
            reorder(f"{layer}norm1", f"{layer}conv1.weight", widths)
            widths.append(len(state.get(f"{layer}conv2.weight", state[f"{layer}conv1.weight"])))
        transition = f"{trunk}transition{number}."
        if f"{transition}conv.weight" in state:
            reorder(f"{transition}norm", f"{transition}conv.weight", widths)
        else:
            reorder(f"{trunk}norm5", f"{head}weight", widths)
    return moved


def _trunk(state: Mapping[str, Tensor]) -> str:
    return next((n.removesuffix(_FIRST_LAYER) for n in state if n.endswith(_FIRST_LAYER)), "")


def _blocks(state: Mapping[str, Tensor]) -> Iterator[list[str]]:
    """Yield, for each block, the key prefixes of its layers."""
    trunk = _trunk(state)
    for block in count(1):
        names = (f"{trunk}denseblock{block}.denselayer{layer}." for layer in count(1))
        if not (layers := list(takewhile(lambda name: f"{name}conv1.weight" in state, names))):
            return
        yield layers
