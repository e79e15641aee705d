"""Other DenseNets' state-dict keys, in torchvision's words."""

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
# A family is known by its first layer, its transitions' norm, its last norm and its head.
_FAMILIES: dict[tuple[str, ...], Order] = {
    ("block1.layer.0.bn1", "trans1.bn1", "bn1", "fc"): "last",  # andreasveit/densenet-pytorch
    ("dense1.0.bn1", "trans1.bn1", "bn1", "fc"): "last",  # bamos/densenet.pytorch
    ("dense1.0.bn1", "trans1.bn1", "bn", "fc"): "last",  # bearpaw/pytorch-classification
    ("dense1.0.bn1", "trans1.bn", "bn", "linear"): "first",  # kuangliu/pytorch-cifar
}


def is_head(name: str) -> bool:
    return _HEAD.fullmatch(name) is not None


def head_prefix(name: str) -> str | None:
    """The start of `name`, up to and with "classifier."."""
    return head[1] if (head := _HEAD.fullmatch(name)) else None


def is_spare_buffer(name: str) -> bool:
    """Whether a network can do without it, as it can without a table of thresholds.

    A state dict does not say which tensors are buffers, so this goes by the name.
    """
    return _OF_A_LAYER.search(name) is None


def respelled(state: Mapping[str, T]) -> dict[str, T]:
    """The state dict under torchvision's names, if its network is laid out as torchvision's."""
    names = list(state)
    for pattern, replacement in _SPELLINGS:
        names = [pattern.sub(replacement, name) for name in names]
    # A head with one child that has tensors, such as Sequential(Linear, Sigmoid), is that child.
    heads = [head for head in map(_HEAD.fullmatch, names) if head]
    children = Counter(prefix for prefix, _ in {head.group(1, 2) for head in heads})
    plain = {head[0]: head[1] + head[3] for head in heads if children[head[1]] == 1}
    return {plain.get(name, name): value for name, value in zip(names, state.values())}


def cifar_networks(keys: Collection[str]) -> dict[str, Order | None]:
    """The prefix of each network that is named as the widely copied CIFAR DenseNets are.

    With it is the order of the family with exactly its names. A mixture may have either.
    """
    roots = [found[1] for found in map(_CIFAR_FIRST_LAYER.fullmatch, keys) if found]
    return dict.fromkeys(roots) | {
        root: order
        for root in roots
        for modules, order in reversed(_FAMILIES.items())
        if all(f"{root}{module}.weight" in keys for module in modules)
    }


def from_cifar(state: Mapping[str, T], root: str) -> dict[str, T]:
    """The state dict with torchvision's names for the keys under `root`."""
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
