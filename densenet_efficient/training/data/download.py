"""Fetching a data set from the addresses, and with the checksums, that torchvision lists."""

import tempfile
import threading
import time
from pathlib import Path

from torchvision import datasets
from torchvision.datasets.utils import download_url

from ...errors import InputError
from ..report import say
from .svhn import matlab_reader

STALL_SECONDS = 10.0


def download(dataset: str, folder: Path) -> None:
    for url, name, md5 in _resources(dataset):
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


def _resources(dataset: str) -> list[tuple[str, str, str]]:
    """Address, file name and MD5. The file that marks a copy as present comes last."""
    if dataset == "fashion-mnist":
        mirror = datasets.FashionMNIST.mirrors[0]
        return [(mirror + name, name, md5) for name, md5 in datasets.FashionMNIST.resources[::-1]]
    if dataset.startswith("svhn"):
        matlab_reader()  # better to hear of a missing package before the download than after
        splits = ("test", "train", "extra")[: 3 if dataset == "svhn-extra" else 2]
        return [tuple(datasets.SVHN.split_list[split]) for split in splits]
    cifar = datasets.CIFAR10 if dataset == "cifar10" else datasets.CIFAR100
    return [(cifar.url, cifar.filename, cifar.tgz_md5)]


def _fetch(url: str, target: Path, md5: str) -> None:
    """torchvision sets no timeout and a name look-up obeys none, so watch the file grow."""
    errors: list[Exception] = []

    def work() -> None:
        try:
            download_url(url, target.parent, target.name, md5)
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    size, since = 0, time.monotonic()
    while thread.is_alive():
        thread.join(0.1)
        if target.exists() and target.stat().st_size != size:
            size, since = target.stat().st_size, time.monotonic()
        # Once data has flowed, a pause is more likely a slow link or the checksum.
        elif time.monotonic() - since > STALL_SECONDS * (6 if size else 1):
            raise TimeoutError("the server did not answer")
    if errors:
        raise errors[0]
