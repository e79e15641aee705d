import gzip
import io
import os
import pickle
import re
import struct
import tarfile

import numpy as np
import pytest
import torch
from PIL import Image

from densenet_efficient.app.data import cifar
from densenet_efficient.app.data.cifar import CIFAR10, CIFAR10_CLASSES, CIFAR100
from densenet_efficient.app.data.config import DataConfig
from densenet_efficient.app.data.pickles import read_pickle
from densenet_efficient.app.data.prepare import load_data
from densenet_efficient.app.data.seeds import generator
from densenet_efficient.errors import InputError

PIXELS = np.random.default_rng(0).integers(256, size=(120, 32, 32, 3), dtype=np.uint8)


def load(path, **settings):
    return load_data(DataConfig(data=str(path), **{"valid_size": 0, **settings}))


def pairs(split):
    return sorted(zip(split.labels.tolist(), (image.tobytes() for image in split.images.numpy())))


def expected(images, labels):
    return sorted(zip(map(int, labels), (image.tobytes() for image in images)))


def write_cifar(root, kind):
    """100 training and 20 test images as pickles, binary records, archives and class folders."""
    names = CIFAR10_CLASSES if kind is CIFAR10 else [f"class{n:02}" for n in range(100)]
    labels = np.arange(120) * 7 % kind.num_classes
    pickles, binary = root / "py" / kind.folders[0], root / "bin" / kind.folders[1]
    pickles.mkdir(parents=True)
    binary.mkdir(parents=True)
    parts = [*np.split(np.arange(100), len(kind.batches) - 1), np.arange(100, 120)]
    for name, part in zip(kind.batches, parts):
        rows = PIXELS[part].transpose(0, 3, 1, 2).reshape(-1, 3072)
        batch = {b"data": rows, f"{kind.key_prefix}labels".encode(): labels[part].tolist()}
        (pickles / name).write_bytes(pickle.dumps(batch, protocol=2))
        coarse = [labels[part] // 5] * (kind.label_bytes - 1)
        records = np.column_stack([*coarse, labels[part], rows]).astype(np.uint8)
        (binary / f"{name}.bin").write_bytes(records.tobytes())
    (pickles / kind.meta).write_bytes(pickle.dumps({f"{kind.key_prefix}label_names": names}))
    (binary / kind.names_file).write_text("\n".join(names) + "\n\n")
    for folder, name in ((pickles, "py.tar.gz"), (binary, "bin.tar.gz")):
        with tarfile.open(root / name, "w:gz", compresslevel=1) as archive:
            archive.add(folder, folder.name)
    for index, (image, label) in enumerate(zip(PIXELS, labels)):
        folder = root / "folders" / ("train" if index < 100 else "test") / names[label]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{index}.png", compress_level=0)
    return names, labels


@pytest.mark.parametrize("kind", [CIFAR10, CIFAR100], ids=["cifar10", "cifar100"])
def test_every_layout_gives_the_same_examples_in_the_same_order(tmp_path, kind):
    names, labels = write_cifar(tmp_path, kind)
    config, first = load(tmp_path / "py")
    assert config.dataset == f"cifar{kind.num_classes}"
    assert pairs(first.train) == expected(PIXELS[:100], labels[:100])
    assert pairs(first.test) == expected(PIXELS[100:], labels[100:])
    assert config.mean == pytest.approx(PIXELS[:100].mean((0, 1, 2)) / 255, abs=1e-4)
    assert config.std == pytest.approx(PIXELS[:100].std((0, 1, 2)) / 255, abs=1e-4)
    for layout in (f"py/{kind.folders[0]}", "bin", "py.tar.gz", "bin.tar.gz", "folders"):
        for dataset in (None, config.dataset):
            _, data = load(tmp_path / layout, dataset=dataset)
            assert (data.classes, data.fingerprint) == (names, first.fingerprint), layout
            assert torch.equal(data.train.images, first.train.images)
            assert torch.equal(data.train.labels, first.train.labels)


@pytest.fixture
def root(tmp_path):
    write_cifar(tmp_path, CIFAR10)
    return tmp_path


def test_a_built_in_data_set_keeps_its_recipe_and_its_unstratified_split(root):
    whole = load(root / "py")[1].train
    order = torch.randperm(100, generator=generator(5, "split"))
    for layout in ("py", "folders"):
        config, data = load(root / layout, dataset="cifar10", valid_size=None, seed=5)
        assert torch.equal(data.valid.images, whole.images[order[:10]])
        assert torch.equal(data.train.images, whole.images[order[10:]])
        assert (config.augmentation, config.mirrors) == ("standard", True)
    config, _ = load(root / "folders")
    assert (config.augmentation, config.mirrors, config.fit) == ("gentle", False, "pad")


def test_the_validation_split_is_seeded_and_apart(root):
    splits = [load(root / "py", valid_size=None, seed=seed)[1] for seed in (1, 1, 2)]
    assert len(splits[0].valid) == 10
    assert pairs(splits[0].valid) == pairs(splits[1].valid) != pairs(splits[2].valid)
    whole = pairs(load(root / "py")[1].train)
    assert sorted(pairs(splits[0].train) + pairs(splits[0].valid)) == whole


def relabelled(label):
    return lambda raw: pickle.dumps({**pickle.loads(raw), b"labels": [0] * 19 + [label]})


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("py/*/data_batch_3", lambda raw: raw[:-500], "data_batch_3 is truncated"),
        ("py/*/data_batch_3", relabelled(10), "image 19 has label 10; labels must be from 0 to 9"),
        ("py/*/test_batch", relabelled(-1), "test_batch: image 19 has label -1"),
        ("py/*/test_batch", relabelled(1.5), "has label 1.5"),
        ("py/*/test_batch", relabelled("cat"), "must be a list of whole numbers"),
        ("py/*/test_batch", lambda _: pickle.dumps({"data": [1]}), "must be a uint8 array"),
        ("py/*/test_batch", None, "lacks test_batch"),
        ("py/*/batches.meta", lambda _: pickle.dumps({}), "must list 10 class names"),
        ("bin/*/test_batch.bin", lambda raw: raw[:-1], "test_batch.bin is truncated"),
        ("bin/*/data_batch_2.bin", lambda raw: raw[: 3073 * 5], "data_batch_2.bin is truncated"),
        ("bin/*/data_batch_2.bin", lambda raw: b"\xff" + raw[1:], "image 0 has label 255"),
        ("py.tar.gz", lambda raw: raw[: len(raw) // 2], "not an intact tar archive"),
        ("py.tar.gz", lambda raw: raw[:-8] + bytes(8), "not an intact tar archive"),
        ("py.tar.gz", lambda _: b"<html>", "not an intact tar archive"),
    ],
)
def test_damaged_cifar_is_named(root, name, damage, message):
    (path,) = root.glob(name)
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(InputError, match=re.escape(message)):
        load(root / name.split("/")[0])


@pytest.mark.parametrize("compression", ["gz", "bz2", "xz"])
def test_an_archive_damaged_in_the_middle_is_named(root, compression):
    path = root / f"cifar.tar.{compression}"
    with tarfile.open(path, f"w:{compression}") as archive:
        archive.add(root / "bin", "bin")
    assert len(load(path)[1].test) == 20
    raw = bytearray(path.read_bytes())
    raw[len(raw) // 2] ^= 0xFF
    path.write_bytes(raw)
    with pytest.raises(InputError, match="not an intact tar archive"):
        load(path)


def test_an_archive_writes_nothing(root, monkeypatch):
    work = root / "a" / "b"
    work.mkdir(parents=True)
    monkeypatch.chdir(work)
    with tarfile.open("odd.tar", "w") as archive:
        archive.add(root / "py" / CIFAR10.folders[0], "../up")
        archive.addfile(tarfile.TarInfo(str(root / "absolute")), io.BytesIO())
        link = tarfile.TarInfo("test_batch")
        link.type, link.linkname = tarfile.SYMTYPE, str(root / "py.tar.gz")
        archive.addfile(link)
    before = set(root.rglob("*"))
    assert len(load("odd.tar")[1].test) == 20
    assert set(root.rglob("*")) == before
    monkeypatch.setattr(cifar, "MAX_MEMBER_BYTES", 1000)
    with pytest.raises(InputError, match="over the limit"):
        load("odd.tar")


@pytest.mark.parametrize("protocol", range(6))
def test_pickled_arrays_of_every_protocol(protocol):
    array = np.asfortranarray(np.arange(6, dtype=">i4").reshape(2, 3))
    found = read_pickle(pickle.dumps({"a": array, b"b": [np.int64(3), b"x"]}, protocol), "p")
    assert found["a"].tolist() == array.tolist() and found["b"] == [3, "x"]


def test_a_python_2_pickle():
    content = (
        b"\x80\x02}U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b"
        b"\x87R(K\x01K\x02\x85cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xff"
        b"J\xff\xff\xff\xffK\x00tb\x89U\x02\x07\xfetbs."
    )
    assert read_pickle(content, "p")["data"].tolist() == [7, 254]


def test_a_pickle_builds_nothing_but_numeric_arrays(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    for value in (MakesFolder(), np.array([None]), np.zeros(1, "u1,u1")):
        with pytest.raises(InputError, match=r"^batch asks for"):
            read_pickle(pickle.dumps({"data": value}), "batch")
    assert not (tmp_path / "made").exists()


def test_svhn(tmp_path):
    savemat = pytest.importorskip("scipy.io").savemat
    labels = np.arange(120) % 10 + 1
    for name, part in (("train", slice(50)), ("extra", slice(50, 100)), ("test", slice(100, 120))):
        content = {"X": PIXELS[part].transpose(1, 2, 3, 0), "y": labels[part, None].astype(float)}
        savemat(tmp_path / f"{name}_32x32.mat", content)
    config, data = load(tmp_path)
    assert (config.dataset, config.mirrors) == ("svhn", False)
    assert pairs(data.train) == expected(PIXELS[:50], labels[:50] % 10)
    assert len(load(tmp_path, dataset="svhn-extra")[1].train) == 100
    os.truncate(tmp_path / "test_32x32.mat", 5000)
    with pytest.raises(InputError, match=r"test_32x32\.mat is truncated"):
        load(tmp_path)


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_fashion_mnist(tmp_path, suffix):
    images, labels = PIXELS[:20, :28, :28, 0], np.arange(20, dtype=np.uint8) % 10
    for split in ("train", "t10k"):
        for name, array in (("images-idx3", images), ("labels-idx1", labels)):
            raw = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape)
            raw += array.tobytes()
            path = tmp_path / f"{split}-{name}-ubyte{suffix}"
            path.write_bytes(gzip.compress(raw) if suffix else raw)
    config, data = load(tmp_path)
    assert (config.image_size, len(config.mean), data.classes[9]) == (28, 1, "Ankle boot")
    assert pairs(data.test) == expected(images, labels)
    os.truncate(path, path.stat().st_size - 3)
    with pytest.raises(InputError, match=f"{path.name} is truncated"):
        load(tmp_path)


def test_mnist_is_not_taken_for_fashion_mnist(tmp_path):
    folder = tmp_path / "MNIST/raw"
    folder.mkdir(parents=True)
    for split in ("train", "t10k"):
        images = struct.pack(">4I", 0x803, 3, 28, 28) + PIXELS[:3, :28, :28, 0].tobytes()
        (folder / f"{split}-images-idx3-ubyte").write_bytes(images)
        (folder / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2I3B", 0x801, 3, 5, 0, 4))
    with pytest.raises(InputError, match="--dataset fashion-mnist"):
        load(folder.parent)
    assert len(load(folder.parent, dataset="fashion-mnist")[1].train) == 3


def test_debians_fashion_mnist():
    folder = "/usr/share/datasets/fashion-mnist"
    if not os.path.isdir(folder):
        pytest.skip("needs the dataset-fashion-mnist package")
    config, data = load(folder)
    assert data.train.labels.bincount().tolist() == [6000] * 10
    assert (len(data.test), config.mean, config.std) == (10_000, (0.286,), (0.353,))
