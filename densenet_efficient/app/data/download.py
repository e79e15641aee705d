"""Downloads a data set, using the URLs and checksums that torchvision lists."""

import tempfile
from pathlib import Path
from urllib.request import urlopen

from ...errors import InputError
from ..text import progress_bar, say

STALL_SECONDS = 30.0


def download(dataset: str, folder: Path) -> None:
    for url, name, md5 in resources(dataset):
        if (folder / name).exists():
            continue
        say(f"downloading {url} to {folder}")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(
                prefix=".download-", dir=folder, ignore_cleanup_errors=True
            ) as scratch:
                _fetch(url, Path(scratch, name), md5)
                Path(scratch, name).replace(folder / name)
        except Exception as error:
            raise InputError(
                f"there is no {dataset} in {folder}, and downloading {url} failed ({error}). "
                f"Put that file in {folder}, or point --data at a copy you have. To try the "
                "trainer offline on generated images, use --config demo"
            ) from None


def resources(dataset: str) -> list[tuple[str, str, str]]:
    """Each file's URL, name and MD5. The file by which a copy is detected is downloaded last."""
    from torchvision import datasets  # slow to import

    if dataset == "fashion-mnist":
        mirror = datasets.FashionMNIST.mirrors[0]
        return [(mirror + name, name, md5) for name, md5 in datasets.FashionMNIST.resources[::-1]]
    if dataset.startswith("svhn"):
        splits = ("test", "train", "extra")[: 3 if dataset == "svhn-extra" else 2]
        return [tuple(datasets.SVHN.split_list[split]) for split in splits]
    cifar = datasets.CIFAR10 if dataset == "cifar10" else datasets.CIFAR100
    return [(cifar.url, cifar.filename, cifar.tgz_md5)]


def _fetch(url: str, target: Path, md5: str) -> None:
    """torchvision's `download_url` would wait for ever on a stalled connection."""
    from torchvision.datasets.utils import check_integrity

    with urlopen(url, timeout=STALL_SECONDS) as response, target.open("wb") as file:
        size = int(response.headers.get("Content-Length", 0))
        with progress_bar(None, target.name, total=size, unit="B", unit_scale=True) as bar:
            while chunk := response.read(2**16):
                bar.update(file.write(chunk))
    if not check_integrity(target, md5):
        raise OSError("its checksum is wrong")
