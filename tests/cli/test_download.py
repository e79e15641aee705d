import functools
import hashlib
import http.server
import io
import os
import pickle
import socket
import tarfile
import threading
from pathlib import Path

import numpy as np
import pytest
from torchvision import datasets

from densenet_efficient.app.data import download

SMALL = ("train", "--depth", 10, "--growth_rate", 4, "--n_epochs", 1)


@pytest.fixture
def server(tmp_path_factory, monkeypatch):
    """Serves a small archive in CIFAR-10's format on loopback, and yields its path."""
    archive = tmp_path_factory.mktemp("served") / "cifar-10-python.tar.gz"
    random = np.random.default_rng(0)
    with tarfile.open(archive, "w:gz") as tar:
        for name, _ in datasets.CIFAR10.train_list + datasets.CIFAR10.test_list:
            rows = random.integers(256, size=(10, 3072), dtype=np.uint8)
            content = pickle.dumps({"data": rows, "labels": list(range(10))})
            member = tarfile.TarInfo(f"cifar-10-batches-py/{name}")
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=archive.parent)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{httpd.server_port}/{archive.name}"
        monkeypatch.setattr(datasets.CIFAR10, "url", url)
        md5 = hashlib.md5(archive.read_bytes()).hexdigest()
        monkeypatch.setattr(datasets.CIFAR10, "tgz_md5", md5)
        yield archive
        httpd.shutdown()


def assert_gave_advice_and_left_nothing(outcome):
    assert "--data" in outcome.err and datasets.CIFAR10.url in outcome.err
    assert os.listdir("data") == os.listdir("runs") == []


def test_cifar10_is_downloaded_once(server, cli):
    assert "45 training, 5 validation, 10 test" in cli(*SMALL).out
    assert Path("data", server.name).read_bytes() == server.read_bytes()
    server.unlink()
    assert "downloading" not in cli(*SMALL).out


@pytest.mark.parametrize("flags", ["--dataset CIFAR-10", "--config cifar10-quick", "--download"])
def test_a_named_data_set_is_downloaded_to_a_new_folder(server, cli, flags):
    cli(*SMALL, *flags.split(), "--data", "new/place")
    assert os.listdir("new/place") == [server.name]


@pytest.mark.parametrize("fault", ["missing", "cut short"])
def test_a_bad_download(server, cli, fault):
    server.unlink() if fault == "missing" else server.write_bytes(server.read_bytes()[:-99])
    assert_gave_advice_and_left_nothing(cli(*SMALL, status=2))


def test_no_network(cli):
    assert_gave_advice_and_left_nothing(cli("train", status=2))


def test_a_server_that_never_answers(cli, monkeypatch):
    monkeypatch.setattr(download, "STALL_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(datasets.CIFAR10, "url", f"http://127.0.0.1:{silent.getsockname()[1]}/")
        outcome = cli("train", status=2)
    assert "timed out" in outcome.err
    assert_gave_advice_and_left_nothing(outcome)


def test_a_mistyped_folder_alone_is_not_downloaded_into(server, cli):
    assert "add --download" in cli(*SMALL, "--data", "dtaa", status=2).err
    assert not Path("dtaa").exists()
