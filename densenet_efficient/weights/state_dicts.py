"""Finding the networks in a checkpoint, and giving their tensors a model's names."""

from collections import deque
from collections.abc import Collection, Iterator, Mapping
from itertools import takewhile
from typing import NamedTuple

from torch import Tensor

from ..errors import InputError
from .key_names import Order, cifar_networks, from_cifar, head_prefix, is_head, respelled
from .torch_pickle import Skipped

_USUAL_KEYS = ("state_dict", "model", "model_state_dict", "net")
_DEEPEST = 8
# In the keys of a file's pickled models. A few bytes can put one module in very many places.
_MOST_LETTERS = 2**23


class Candidate(NamedTuple):
    place: tuple[str, ...]  # the keys that lead to it, then its prefix if it has neighbours
    tensors: dict[str, Tensor]
    outside: list[str]  # the keys beside it that belong to no DenseNet
    is_renamed: bool  # from a CIFAR DenseNet's names
    order: Order | None  # as far as its names tell
    is_whole_model: bool

    @property
    def key(self) -> str:
        return ".".join(self.place)


def find_candidates(source: object, own: Mapping[str, Tensor]) -> Iterator[Candidate]:
    """Whatever in `source` might be weights for a model whose respelled state dict is `own`."""
    anchor = next((name for name in own if "denselayer" in name), None)
    for place, found, is_whole_model in dicts_of_tensors(source):
        state = respelled(found)
        # A model with no dense layer of torchvision's may itself have the CIFAR names.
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
    """The keys in `state` of one of its networks, by the names that the model would give them."""
    ours, theirs = networks[trunk]
    others = tuple(o for _, o in networks.values() if o != theirs and o.startswith(theirs))
    # What lies outside the prefix is a wrapper's own, unless the model is that wrapper.
    keys = {
        name: key
        for key in state
        if key.startswith(theirs)
        and ((name := ours + key.removeprefix(theirs)) in own or not key.startswith(others))
    }
    wanted = {name: tensor.shape for name, tensor in own.items() if is_head(name)}
    if len(prefixes := {*filter(None, map(head_prefix, wanted))}) != 1:
        return keys

    # A wrapper often has a head of its own, beside a trunk that has none or an unused one.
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
    """The candidate under the most usual keys, leaving out the first keys that all share."""
    levels = zip(*(c.place for c in candidates))
    shared = len(list(takewhile(lambda keys: len(set(keys)) == 1, levels)))
    usual = [c for c in candidates if set(c.place[shared:]) <= set(_USUAL_KEYS)]
    return min(usual, key=lambda c: [*map(_USUAL_KEYS.index, c.place[shared:])], default=None)


def dicts_of_tensors(source: object) -> Iterator[tuple[tuple[str, ...], dict[str, Tensor], bool]]:
    """Every dict of tensors, the keys that lead to it, and whether it is a pickled model's."""
    queue: deque[tuple[tuple[str, ...], object]] = deque([((), source)])
    seen = {id(source): source}  # a pickled dict can contain itself
    letters = 0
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
                letters += len(key) + 1
                if letters > _MOST_LETTERS:
                    raise InputError("a pickled model contains itself, or too many modules")
        if tensors := {k: v for k, v in items if isinstance(k, str) and isinstance(v, Tensor)}:
            yield place, tensors, isinstance(value, Skipped)
        # Usual keys go first, so that a dict that is held twice is known by its usual one.
        for key, child in sorted(items, key=lambda item: item[0] not in _USUAL_KEYS):
            is_new = isinstance(child, (Mapping, list, tuple, Skipped)) and id(child) not in seen
            if is_new and len(place) < _DEEPEST:
                seen[id(child)] = child
                queue.append(((*place, str(key) if isinstance(key, (str, int)) else "?"), child))


def _entries_of_model(model: object) -> Iterator[tuple[str, object]]:
    """The keys of a module that was not built, with None for all that its state dict leaves out."""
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
    """For each prefix under which the model's key `anchor` recurs: where the two keys differ."""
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
