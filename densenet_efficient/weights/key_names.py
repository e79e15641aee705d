"""Translates the state-dict keys of other DenseNets to torchvision's key names."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Literal, TypeVar

T = TypeVar("T")
Order = Literal["first", "last"]  # where a layer's new channels go in the concatenation

_SPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"_orig_mod\.", ""),  # torch.compile
        (r"features\.norm_final\.", "features.norm5."),  # gpleiss
        (r"(denselayer\d+\.(?:norm|relu|conv))\.([12])\.", r"\1\2."),  # before torch 0.4
        (r"(denselayer\d+)\.layers\.", r"\1."),  # MONAI
        (r"(^|\.)class_layers\.", r"\1classifier."),  # MONAI
    )
]
_HEAD = re.compile(r"((?:.*\.)?classifier\.)(?:(.+)\.)?([^.]+)")
_OF_A_LAYER = re.compile(
    r"(^|\.)((weight|bias|running_)[^.]*$|(dense(block|layer)|transition|conv|norm|relu|pool)\d)"
)

_CIFAR_FIRST_LAYER = re.compile(r"(.*\.|)(?:block1\.layer|dense1)\.0\.conv1\.weight")
_CIFAR_LAYER = re.compile(r"(?:block(\d+)\.layer|dense(\d+))\.(\d{1,6})\.((?:bn|conv)[12])")
_CIFAR_TRANSITION = re.compile(r"trans(\d+)\.(bn|conv)1?")
# An implementation is recognised by the names of its first layer, its transitions' norm, its last
# norm and its classifier.
_FAMILIES: dict[tuple[str, ...], Order] = {
    ("block1.layer.0.bn1", "trans1.bn1", "bn1", "fc"): "last",  # andreasveit/densenet-pytorch
    ("dense1.0.bn1", "trans1.bn1", "bn1", "fc"): "last",  # bamos/densenet.pytorch
    ("dense1.0.bn1", "trans1.bn1", "bn", "fc"): "last",  # bearpaw/pytorch-classification
    ("dense1.0.bn1", "trans1.bn", "bn", "linear"): "first",  # kuangliu/pytorch-cifar
}


def is_head(name: str) -> bool:
    return _HEAD.fullmatch(name) is not None


def head_prefix(name: str) -> str | None:
    """Return the start of `name` up to and including "classifier.", if it has that part."""
    return head[1] if (head := _HEAD.fullmatch(name)) else None


def is_spare_buffer(name: str) -> bool:
    """Whether this is a buffer that no layer needs, such as a table of decision thresholds.

    A state dict does not record which tensors are buffers, so this is judged from the name.
    """
    return _OF_A_LAYER.search(name) is None


def respelled(state: Mapping[str, T]) -> dict[str, T]:
    """Rename the keys to torchvision's, for a network that has torchvision's structure."""
    names = list(state)
    for pattern, replacement in _SPELLINGS:
        names = [pattern.sub(replacement, name) for name in names]
    # If only one child of the classifier has tensors, as in Sequential(Linear, Sigmoid), treat that
    # child as the classifier.
    heads = [head for head in map(_HEAD.fullmatch, names) if head]
    children = Counter(prefix for prefix, _ in {head.group(1, 2) for head in heads})
    plain = {head[0]: head[1] + head[3] for head in heads if children[head[1]] == 1}
    return {plain.get(name, name): value for name, value in zip(names, state.values())}


def cifar_networks(keys: Collection[str]) -> dict[str, Order | None]:
    """Find the networks that use the key names of the widely copied CIFAR DenseNets.

    Returns each network's key prefix and its concatenation order. The order is None unless the
    names are exactly those of one known implementation.
    """
    roots = [found[1] for found in map(_CIFAR_FIRST_LAYER.fullmatch, keys) if found]
    return dict.fromkeys(roots) | {
        root: order
        for root in roots
        for modules, order in reversed(_FAMILIES.items())
        if all(f"{root}{module}.weight" in keys for module in modules)
    }


def from_cifar(state: Mapping[str, T], root: str) -> dict[str, T]:
    """Rename the keys under the prefix `root` from a CIFAR DenseNet's names to torchvision's."""
    norm = "bn" if f"{root}bn.weight" in state else "bn1"
    head = "fc" if f"{root}fc.weight" in state else "linear"
    ends = {"conv1": "features.conv0", norm: "features.norm5", head: "classifier"}

    def renamed(key: str) -> str:
        module, _, tensor = key.removeprefix(root).rpartition(".")
        name = ends.get(module)
        if layer := _CIFAR_LAYER.fullmatch(module):
            block, number = layer[1] or layer[2], int(layer[3]) + 1
            name = f"features.denseblock{block}.denselayer{number}.{layer[4]}"
        elif step := _CIFAR_TRANSITION.fullmatch(module):
            name = f"features.transition{step[1]}.{step[2]}"
        return f"{root}{name.replace('bn', 'norm')}.{tensor}" if name else key

    return {renamed(key) if key.startswith(root) else key: value for key, value in state.items()}
