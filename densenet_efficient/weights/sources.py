"""Finding a weights file: by its name in torchvision or on the Hugging Face Hub, or on disk."""

import os
import re
from collections.abc import Callable
from enum import Enum
from pathlib import Path
from urllib.parse import urlparse

import torch

from ..errors import InputError, require

Named = Enum | str | os.PathLike[str]

HUB_FILES = ("model.safetensors", "pytorch_model.bin")
_ON_THE_HUB = re.compile(r"hf[-_]hub:([^@]*)(?:@(.+))?")
_IN_TORCHVISION = re.compile(r"(?:DenseNet(\d+)_Weights\.)?(DEFAULT|IMAGENET1K_V\d+)")


def is_name(source: str) -> bool:
    """Whether `source` is the name of published weights rather than a path."""
    return bool(_ON_THE_HUB.fullmatch(source) or _IN_TORCHVISION.fullmatch(source))


def locate(source: Named, network: Callable[[], str], progress: bool = True) -> Path:
    """Return the path of the weights file, downloading the file if needed.

    `network` returns the model's name, such as "densenet121", which torchvision's weights need.
    """
    if not isinstance(source, (Enum, str, os.PathLike)):
        raise InputError(
            "the weights must be a name, a path or a state dict, not " + type(source).__name__
        )
    if isinstance(source, Enum) or (isinstance(source, str) and _IN_TORCHVISION.fullmatch(source)):
        return _from_torchvision(source, network(), progress)
    if isinstance(source, str) and (named := _ON_THE_HUB.fullmatch(source)):
        path = _from_the_hub(named[1], named[2])
    elif not (path := Path(source).expanduser()).is_dir():
        return path
    if found := next(filter(Path.is_file, (path / x for x in ("model.pt", *HUB_FILES))), None):
        return found
    raise InputError(
        f"'{source}' has no model.pt, which a run writes after its first epoch, and no "
        f"{' or '.join(HUB_FILES)}; name a weights file, a run's folder or a Hub snapshot"
    )


def existing(source: Named, network: Callable[[], str], progress: bool = True) -> Path:
    """Like `locate`, but raise an error that lists the valid sources if the file is missing."""
    if not (path := locate(source, network, progress)).exists():
        raise InputError(
            f"{source} does not exist. The weights must be a file, a run's folder, a Hub name such "
            "as hf-hub:timm/densenet121.ra_in1k, or torchvision's DEFAULT or IMAGENET1K_V1"
        )
    return path


def _from_the_hub(repository: str, revision: str | None) -> Path:
    require("a name on the Hugging Face Hub", "huggingface_hub", "safetensors")
    from huggingface_hub import snapshot_download

    try:
        for name in HUB_FILES:  # most repositories hold both, and one is enough
            wanted = ["config.json", name]
            folder = Path(snapshot_download(repository, revision=revision, allow_patterns=wanted))
            if (folder / name).is_file():
                break
    except Exception as error:  # the exception type depends on the Hub's HTTP library
        reason = " ".join(str(error).split())[:400]
        raise InputError(
            f"cannot download {repository} from the Hugging Face Hub: {reason}"
        ) from None
    return folder


def _from_torchvision(source: Enum | str, network: str, progress: bool) -> Path:
    """Download into torchvision's cache. torchvision's own loader would also call torch.load."""
    from torchvision import models  # slow to import

    if not (enum := getattr(models, f"DenseNet{network.removeprefix('densenet')}_Weights", None)):
        raise InputError(f"torchvision has no weights for {network}")
    try:
        url = enum.verify(source).url
    except (KeyError, TypeError):
        names = ", ".join(enum.__members__)
        raise InputError(f"weights for {network} must be one of {names}, not {source}") from None
    path = Path(torch.hub.get_dir(), "checkpoints", Path(urlparse(url).path).name)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        digest = torch.hub.HASH_REGEX.search(path.name)
        torch.hub.download_url_to_file(url, str(path), digest[1] if digest else None, progress)
    return path
