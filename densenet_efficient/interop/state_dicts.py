"""Finding the networks in a checkpoint, and giving their tensors a model's names."""

from collections import deque
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from torch import Tensor

from .key_names import Order, cifar_order, cifar_roots, from_cifar, respell

_USUAL_KEYS = ("state_dict", "model", "model_state_dict", "net")
_DEEPEST = 8


@dataclass(frozen=True)
class Candidate:
    place: tuple[str, ...]  # the keys that lead to it, then its prefix if it has neighbours
    tensors: dict[str, Tensor]
    is_renamed: bool  # from a CIFAR DenseNet's names
    order: Order | None  # as far as its names tell

    @property
    def key(self) -> str:
        return ".".join(self.place)


def find_candidates(source: object, names: Collection[str]) -> Iterator[Candidate]:
    """Whatever in `source` might be weights for a model with these respelled `names`."""
    anchor = next((name for name in names if "denselayer" in name), None)
    for place, found in _dicts_of_tensors(source):
        state = {name: found[key] for key, name in respell(found).items()}
        # A model with no dense layer of torchvision's may itself have the CIFAR names.
        orders = {root: cifar_order(state, root) for root in cifar_roots(state) if anchor}
        for root in orders:
            renamed = from_cifar(state, root)
            state = {renamed.get(key, key): tensor for key, tensor in state.items()}
        networks = _networks(state, anchor or next(iter(names), ""))
        for prefix, (ours, theirs) in networks.items():
            others = tuple(o for _, o in networks.values() if o != theirs and o.startswith(theirs))
            # What lies outside the prefix is a wrapper's own, unless the model is that wrapper.
            tensors = {
                name: tensor
                for key, tensor in state.items()
                if key.startswith(theirs)
                and (
                    (name := ours + key.removeprefix(theirs)) in names or not key.startswith(others)
                )
            }
            root = prefix.removesuffix("features.")
            within = theirs.split(".")[:-1] if len(networks) > 1 else []
            yield Candidate((*place, *within), tensors, root in orders, orders.get(root, "last"))


def most_usual(candidates: list[Candidate]) -> Candidate | None:
    """The one under the most usual keys, from where their places part."""
    shared = 0
    while all(c.place[shared:] for c in candidates) and (
        len({c.place[shared] for c in candidates}) == 1
    ):
        shared += 1
    usual = [c for c in candidates if set(c.place[shared:]) <= set(_USUAL_KEYS)]
    return min(usual, key=lambda c: [*map(_USUAL_KEYS.index, c.place[shared:])], default=None)


def _dicts_of_tensors(source: object) -> Iterator[tuple[tuple[str, ...], dict[str, Tensor]]]:
    queue: deque[tuple[tuple[str, ...], object]] = deque([((), source)])
    seen = {id(source): source}  # a pickled dict can contain itself
    while queue:
        place, value = queue.popleft()
        if isinstance(value, Mapping):
            items = list(value.items())
        else:
            items = list(enumerate(value)) if isinstance(value, (list, tuple)) else []
        if tensors := {k: v for k, v in items if isinstance(k, str) and isinstance(v, Tensor)}:
            yield place, tensors
        # Usual keys go first, so that a dict that is held twice is known by its usual one.
        for key, child in sorted(items, key=lambda item: item[0] not in _USUAL_KEYS):
            is_new = isinstance(child, (Mapping, list, tuple)) and id(child) not in seen
            if is_new and len(place) < _DEEPEST:
                seen[id(child)] = child
                queue.append(((*place, str(key) if isinstance(key, (str, int)) else "?"), child))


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
