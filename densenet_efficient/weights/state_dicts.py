"""Finds the networks in a checkpoint, and renames their tensors to match a model's keys."""

from collections import deque
from collections.abc import Collection, Iterator, Mapping
from itertools import takewhile
from typing import NamedTuple

from torch import Tensor

from ..errors import InputError
from .key_names import Order, cifar_networks, from_cifar, head_prefix, is_head, respelled
from .torch_pickle import Skipped

_USUAL_KEYS = ("state_dict", "model", "model_state_dict", "net")
_MAX_DEPTH = 8
# A limit on the total length of the keys of a file's pickled models. A small file can refer to one
# module a very large number of times.
_MAX_KEY_CHARACTERS = 2**23


class Candidate(NamedTuple):
    place: tuple[str, ...]  # its path of keys, plus its prefix if the dict has several networks
    tensors: dict[str, Tensor]
    outside: list[str]  # keys in the same dict that belong to no DenseNet
    is_renamed: bool  # its keys were translated from a CIFAR DenseNet's
    order: Order | None  # the concatenation order, if the key names show it
    is_whole_model: bool

    @property
    def key(self) -> str:
        return ".".join(self.place)


def find_candidates(source: object, own: Mapping[str, Tensor]) -> Iterator[Candidate]:
    """Yield each possible set of weights in `source` for a model with the state dict `own`."""
    anchor = next((name for name in own if "denselayer" in name), None)
    for place, found, is_whole_model in dicts_of_tensors(source):
        state = respelled(found)
        # If the model has no torchvision-style dense layer, it may use the CIFAR names itself.
        orders = cifar_networks(state) if anchor else {}
        for root in orders:
            state = from_cifar(state, root)
        networks = _networks(state, anchor or next(iter(own), ""))
        keys = {trunk: _keys_of(trunk, networks, state, own) for trunk in networks}
        taken = {key for chosen in keys.values() for key in chosen.values()}
        outside = [key for key in state if key not in taken]
        for trunk, (_, theirs) in networks.items():
            root = trunk.removesuffix("features.")
            within = theirs.split(".")[:-1] if len(networks) > 1 else []
            tensors = {name: state[key] for name, key in keys[trunk].items()}
            order = orders.get(root, "last")
            yield Candidate(
                (*place, *within), tensors, outside, root in orders, order, is_whole_model
            )


def _keys_of(
    trunk: str,
    networks: dict[str, tuple[str, str]],
    state: dict[str, Tensor],
    own: Mapping[str, Tensor],
) -> dict[str, str]:
    """Map the model's key names to the keys in `state` of one of the networks in `state`."""
    ours, theirs = networks[trunk]
    others = tuple(o for _, o in networks.values() if o != theirs and o.startswith(theirs))
    # Keys outside the prefix belong to a wrapper module, unless the model is that wrapper.
    keys = {
        name: key
        for key in state
        if key.startswith(theirs)
        and ((name := ours + key.removeprefix(theirs)) in own or not key.startswith(others))
    }
    wanted = {name: tensor.shape for name, tensor in own.items() if is_head(name)}
    if len(prefixes := {*filter(None, map(head_prefix, wanted))}) != 1:
        return keys

    # A wrapper often has its own classifier, while the backbone has none or an unused one.
    (prefix,), path = prefixes, theirs.split(".")[:-1]
    heads = [{name: key for name, key in keys.items() if is_head(name)}]
    for depth in reversed(range(len(path))):
        level = ".".join([*path[:depth], ""])
        if sum(other.startswith(level) for other in networks) == 1:
            start = f"{level}classifier."
            heads.append({prefix + k.removeprefix(start): k for k in state if k.startswith(start)})
    fitting = (h for h in heads if {name: state[key].shape for name, key in h.items()} == wanted)
    head = next(fitting, None) or next(filter(None, heads), {})
    return {name: key for name, key in keys.items() if not is_head(name)} | head


def most_usual(candidates: list[Candidate]) -> Candidate | None:
    """Pick the candidate by the order of `_USUAL_KEYS`, ignoring leading keys that all share."""
    levels = zip(*(c.place for c in candidates))
    shared = len(list(takewhile(lambda keys: len(set(keys)) == 1, levels)))
    usual = [c for c in candidates if set(c.place[shared:]) <= set(_USUAL_KEYS)]
    return min(usual, key=lambda c: [*map(_USUAL_KEYS.index, c.place[shared:])], default=None)


def dicts_of_tensors(source: object) -> Iterator[tuple[tuple[str, ...], dict[str, Tensor], bool]]:
    """Yield each dict of tensors: its path of keys, the dict, and whether it is a pickled model."""
    queue: deque[tuple[tuple[str, ...], object]] = deque([((), source)])
    seen = {id(source): source}  # a pickled dict can contain itself
    characters = 0
    while queue:
        place, value = queue.popleft()
        if isinstance(value, Mapping):
            items = list(value.items())
        elif isinstance(value, (list, tuple)):
            items = list(enumerate(value))
        else:
            items = []
            for key, saved in _entries_of_model(value):
                items.append((key, saved))
                characters += len(key) + 1
                if characters > _MAX_KEY_CHARACTERS:
                    raise InputError("a pickled model contains itself, or too many modules")
        if tensors := {k: v for k, v in items if isinstance(k, str) and isinstance(v, Tensor)}:
            yield place, tensors, isinstance(value, Skipped)
        # Visit the usual keys first, so that a dict stored twice is reported under one of them.
        for key, child in sorted(items, key=lambda item: item[0] not in _USUAL_KEYS):
            is_new = isinstance(child, (Mapping, list, tuple, Skipped)) and id(child) not in seen
            if is_new and len(place) < _MAX_DEPTH:
                seen[id(child)] = child
                queue.append(((*place, str(key) if isinstance(key, (str, int)) else "?"), child))


def _entries_of_model(model: object) -> Iterator[tuple[str, object]]:
    """Yield a pickled module's keys and tensors, with None for entries that a state dict omits."""
    modules = [("", model)]
    for prefix, module in modules:
        if not (isinstance(module, Skipped) and isinstance(state := module.state, dict)):
            continue
        unsaved = state.get("_non_persistent_buffers_set")
        for kind in ("_parameters", "_buffers", "_modules"):
            for name, value in state[kind].items() if isinstance(state.get(kind), dict) else ():
                key = prefix + (name if isinstance(name, str) else "?")
                if kind == "_modules":
                    modules.append((f"{key}.", value))
                is_left_out = kind == "_modules" or (isinstance(unsaved, set) and name in unsaved)
                yield key, None if is_left_out else value


def _networks(keys: Collection[str], anchor: str) -> dict[str, tuple[str, str]]:
    """Find each prefix under which the model's key `anchor` occurs in `keys`.

    Each prefix maps to the leading parts in which the model's key and the saved key differ.
    """
    start = max(anchor.find("denseblock" if "denseblock" in anchor else "denselayer"), 0)
    tail = anchor[start:]
    networks = {}
    for key in keys:
        if key == tail or key.endswith("." + tail):
            ours, theirs = anchor[:start].split("."), key.removesuffix(tail).split(".")
            while ours[1:] and theirs[1:] and ours[-2] == theirs[-2]:
                del ours[-2], theirs[-2]
            networks[key.removesuffix(tail)] = ".".join(ours), ".".join(theirs)
    if "denselayer" not in anchor and networks:  # a key such as conv1.weight recurs in each layer
        outermost = min(networks, key=len)
        return {outermost: networks[outermost]}
    return networks or {"": ("", "")}
