"""Other DenseNets' state-dict keys, in torchvision's words."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Literal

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
_CIFAR_LAYER = re.compile(r"(?:block(\d+)\.layer|dense(\d+))\.(\d{1,6})\.(bn|conv)([12])")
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


def respell(keys: Iterable[str]) -> dict[str, str]:
    """Each key's name in torchvision, for networks that are laid out as its is."""
    names = {}
    for key in keys:
        names[key] = key
        for pattern, replacement in _SPELLINGS:
            names[key] = pattern.sub(replacement, names[key])
    # A head with one child that has tensors, such as Sequential(Linear, Sigmoid), is that child.
    heads = {key: head for key, name in names.items() if (head := _HEAD.fullmatch(name))}
    children = defaultdict(set)
    for head in heads.values():
        children[head[1]].add(head[2])
    return names | {key: h[1] + h[3] for key, h in heads.items() if len(children[h[1]]) == 1}


def cifar_roots(keys: Iterable[str]) -> list[str]:
    """The prefix of each network that is named as the widely copied CIFAR DenseNets are."""
    return [found[1] for key in keys if (found := _CIFAR_FIRST_LAYER.fullmatch(key))]


def cifar_order(keys: Collection[str], root: str) -> Order | None:
    """The order of the family with exactly these names. A copy that mixes them may have either."""
    for modules, order in _FAMILIES.items():
        if all(f"{root}{module}.weight" in keys for module in modules):
            return order
    return None


def from_cifar(keys: Collection[str], root: str) -> dict[str, str]:
    """torchvision's names for the keys under `root`."""
    norm = "bn" if f"{root}bn.weight" in keys else "bn1"
    head = "fc" if f"{root}fc.weight" in keys else "linear"
    ends = {"conv1": "features.conv0", norm: "features.norm5", head: "classifier"}
    words = {"bn": "norm", "conv": "conv"}
    names = {}
    for key in keys:
        module, _, tensor = key.removeprefix(root).rpartition(".")
        if not key.startswith(root):
            continue
        if layer := _CIFAR_LAYER.fullmatch(module):
            place = f"denseblock{layer[1] or layer[2]}.denselayer{int(layer[3]) + 1}"
            names[key] = f"{root}features.{place}.{words[layer[4]]}{layer[5]}.{tensor}"
        elif step := _CIFAR_TRANSITION.fullmatch(module):
            names[key] = f"{root}features.transition{step[1]}.{words[step[2]]}.{tensor}"
        elif module in ends:
            names[key] = f"{root}{ends[module]}.{tensor}"
    return names
