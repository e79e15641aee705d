import argparse
import collections
import contextlib
import enum
import io
import os
import pickle
import random
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

from densenet_efficient.errors import InputError
from densenet_efficient.weights.tensor_files import read_tensor_file
from densenet_efficient.weights.torch_pickle import Skipped
from tests.support import same

both_formats = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "old"])


def saved(value, zipped=True, **options):
    buffer = io.BytesIO()
    torch.save(value, buffer, _use_new_zipfile_serialization=zipped, **options)
    return buffer.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "file.pt").write_bytes(content)
        return read_tensor_file(tmp_path / "file.pt").value

    return read


def repacked(content, compression=zipfile.ZIP_STORED, **changes):
    """With right checksums, and with `changes` applied to the records that they name."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(buffer, "w") as new:
        for name in old.namelist():
            change = changes.get(name.partition("/")[2], bytes)
            new.writestr(name, change(old.read(name)), compression)
    return buffer.getvalue()


class Call:
    """Pickles as the call that it is given."""

    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def strided(offset, size, stride):
    rebuild, (storage, *_) = torch.arange(6.0).__reduce_ex__(2)
    return Call(rebuild, (storage, offset, size, stride, False, {}))


@both_formats
@pytest.mark.filterwarnings("ignore")
def test_every_dtype(read, zipped):
    tensors = {}
    for dtype in {d for d in vars(torch).values() if isinstance(d, torch.dtype)}:
        if not str(dtype).startswith(("torch.q", "torch.bits")):
            tensor = torch.randint(2, (3, 16), dtype=torch.uint8).view(dtype)[1:]
            try:
                saved(tensor, zipped)
            except KeyError:  # torch cannot save its sub-byte integers
                continue
            tensors[str(dtype)] = tensor
    assert {"torch.bfloat16", "torch.float8_e4m3fn", "torch.uint16", "torch.bool"} < set(tensors)
    found = read(saved(tensors, zipped))
    for name, tensor in tensors.items():
        assert found[name].dtype == tensor.dtype
        assert torch.equal(found[name].view(torch.uint8), tensor.view(torch.uint8))


class Tagged(torch.Tensor):
    pass


@both_formats
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_views_parameters_and_subclasses(read, zipped, protocol):
    base, wave = torch.randn(4, 6), torch.randn(3, dtype=torch.complex64)
    noted, parameter = torch.randn(2), nn.Parameter(torch.randn(2))
    noted.note = parameter.note = argparse.Namespace()
    tensors = {
        **{"base": base, "transposed": base.t(), "part": base[1:, 2::2], "scalar": base[2, 3]},
        **{"expanded": base[0].expand(5, 6), "empty": torch.empty(0, 3), "none": base[4:]},
        **{"conjugate": wave.conj(), "negative": torch.randn_like(wave).conj().imag},
        **{"parameter": nn.Parameter(torch.randn(2)), "noted": noted, "noted too": parameter},
        "channels last": torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
    }
    found = read(saved([tensors, base.as_subclass(Tagged)], zipped, pickle_protocol=protocol))
    same(found, [tensors, base], 0)
    assert found[0]["channels last"].stride() == tensors["channels last"].stride()
    found[0]["base"].zero_()
    assert not found[0]["part"].any()


@both_formats
def test_a_file_saved_on_cuda(read, zipped):
    def on_cuda(content):
        assert b"X\x03\0\0\0cpu" in content and b"ctorch\nFloat" in content
        content = content.replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:3")
        return content.replace(b"ctorch\nFloat", b"ctorch.cuda\nFloat")

    content = saved(tensor := torch.randn(5), zipped)
    same(
        read(repacked(content, **{"data.pkl": on_cuda}) if zipped else on_cuda(content)), tensor, 0
    )


def test_a_file_from_python_2_and_torch_0_3(read):
    """Byte strings as keys, tensors and Parameters filled in afterwards, and a storage's view."""
    storage = b"(U\x07storagectorch.cuda\nFloatStorage\nU\x0277U\x06cuda:0\x8a\x01\x04%btQ"
    whole, view = storage % b"N", storage % b"U\x0278K\x01K\x03\x87"
    tensor = b"ctorch.cuda\nFloatTensor\n)R(%bK\x01K\x02\x85K\x01\x85tb"
    parameter = b"ctorch.nn.parameter\nParameter\n)\x81(%bNN\x88\x89tb" % (tensor % view)
    rebuilt = b"ctorch._utils\n_rebuild_tensor\n(%bK\x00ctorch\nSize\nK\x02\x85\x85RK\x03\x85tR"
    items = (b"a", tensor % whole, b"b", parameter, b"c", rebuilt % whole)
    body = b"\x80\x02ccollections\nOrderedDict\n](" + b"](U\x01%b%be" * 3 % items + b"e\x85R."
    header = b"".join(pickle.dumps(part, 2) for part in (0x1950A86A20F9469CFC6C, 1001, {}))
    found = read(header + body + b"\x80\x02]U\x0277a." + struct.pack("<q4f", 4, 0, 1, 2, 3))
    assert {k: v.tolist() for k, v in found.items()} == {"a": [1, 2], "b": [2, 3], "c": [0, 3]}


def test_archives_that_are_compressed_big_endian_or_without_checksums(read):
    base = torch.randn(5)
    tensors = [base, base[1:]]
    same(read(repacked(saved(tensors), zipfile.ZIP_DEFLATED)), tensors, 0)
    big = {"byteorder": lambda _: b"big", "data/0": lambda _: base.numpy().astype(">f4").tobytes()}
    same(read(repacked(saved(tensors), **big)), tensors, 0)
    torch.serialization.set_crc32_options(False)
    try:
        content = saved(tensors)
    finally:
        torch.serialization.set_crc32_options(True)
    same(read(content), tensors, 0)


@both_formats
def test_storages_are_copied_one_at_a_time(tmp_path, zipped):
    """Beside the tensors, which are not Python's memory, only the old format holds the file."""
    size = (tmp_path / "file.pt").write_bytes(saved([torch.ones(2**16) for _ in range(32)], zipped))
    tracemalloc.start()
    try:
        read_tensor_file(tmp_path / "file.pt")
        assert tracemalloc.get_traced_memory()[1] < (0.25 if zipped else 1.25) * size
    finally:
        tracemalloc.stop()


class Colour(enum.Enum):
    RED = 1


class Items(list):
    pass


class Keyworded:
    def __getnewargs_ex__(self):
        return (), {"size": 1}


@both_formats
@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.filterwarnings("ignore")
def test_other_objects_are_skipped_unbuilt(read, tmp_path, zipped, protocol):
    others = [
        Call(os.mkdir, (str(tmp_path / "made"),)),
        Call(eval, (f"open({str(tmp_path / 'made')!r}, 'w')",)),
        *(argparse.Namespace(lr=0.1), np.float64(0.8), np.eye(2), tmp_path, Colour.RED, len),
        *(Items([1, 2]), collections.defaultdict(list, a=[1]), collections.deque([1]), Keyworded()),
        *(nn.Linear(2, 2), torch.optim.SGD(nn.Linear(2, 2).parameters()), torch.device("cpu")),
        *(torch.eye(2).to_sparse(), torch.empty(2, device="meta"), torch.ones(1).expand(2**40)),
    ]
    plain = [{1, 2}, bytearray(b"ab"), b"\xff", {Colour.RED: 1}]
    value = [others, plain, weight := torch.randn(3)]
    found = read(saved(value, zipped, pickle_protocol=protocol))
    assert [type(other) for other in found[0]] == [Skipped] * len(others)
    same(found[2], weight, 0)
    assert not (tmp_path / "made").exists()


def test_a_refusal_that_torchs_variable_causes_names_it(read, monkeypatch):
    content = io.BytesIO()
    torch.save({"args": argparse.Namespace(), "w": torch.ones(1)}, content)
    monkeypatch.setenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "1")
    with pytest.raises(InputError, match="because TORCH_FORCE_WEIGHTS_ONLY_LOAD is set"):
        read(content.getvalue())


def test_a_file_cannot_change_the_reader(read):
    defaults = b"\x80\x02ctorch\nFloatTensor\nN}U\x0c__defaults__K\x01\x85s\x86b)R."
    assert read(repacked(saved(0), **{"data.pkl": lambda _: defaults})).shape == (0,)


def test_a_torchscript_archive_is_not_handed_to_jit(read, monkeypatch):
    monkeypatch.setattr(torch.jit, "load", lambda *_, **__: pytest.fail("ran it"), raising=False)
    with zipfile.ZipFile(buffer := io.BytesIO(repacked(saved(0))), "a") as archive:
        archive.writestr("archive/constants.pkl", pickle.dumps(()))
    assert isinstance(read(buffer.getvalue()), Skipped)


@pytest.mark.parametrize("name", ["WEIGHTS_ONLY_LOAD", "NO_WEIGHTS_ONLY_LOAD"])
def test_torchs_variables_neither_stop_a_file_nor_let_it_run(read, tmp_path, monkeypatch, name):
    monkeypatch.setenv(f"TORCH_FORCE_{name}", "1")
    same(read(saved(weight := torch.randn(3))), weight, 0)
    with contextlib.suppress(InputError):
        read(saved(Call(os.mkdir, (str(tmp_path / "made"),))))
    assert not (tmp_path / "made").exists()


@pytest.fixture
def refuses(read):
    """Checks too that Python allocated little. The sizes in these lies are beyond torch's reach."""

    def refuses(content, reason):
        tracemalloc.start()
        try:
            with pytest.raises(InputError, match=rf"file\.pt is damaged.*{reason}"):
                read(content)
            assert tracemalloc.get_traced_memory()[1] < 2**22
        finally:
            tracemalloc.stop()

    return refuses


@both_formats
@pytest.mark.parametrize(
    ("layout", "reason"),
    [
        ((0, (7,), (1,)), "out of bounds"),
        ((1, (2, 3), (3, 1)), "out of bounds"),
        ((0, (2**45,), (1,)), "out of bounds"),
        ((0, (3, 3), (2**62, 2**62)), "overflowed"),
        ((-1, (2,), (1,)), "invalid storage offset"),
        ((5, (2,), (-1,)), "Negative strides"),
        ((0, (2.0,), (1,)), "tuple of ints"),
        ((0, (2, 3), (1,)), ""),
    ],
)
def test_a_tensor_that_lies(read, refuses, zipped, layout, reason):
    assert read(saved(strided(1, (2, 2), (3, 1)), zipped)).tolist() == [[1, 2], [4, 5]]
    refuses(saved(strided(*layout), zipped), reason)


@both_formats
def test_a_storage_that_lies(refuses, zipped):
    def lie(content):
        return content.replace(b"M\x39\x05", b"\x8a\x06" + (2**45).to_bytes(6, "little"), 1)

    content = saved(torch.zeros(0x539), zipped)
    refuses(repacked(content, **{"data.pkl": lie}) if zipped else lie(content), f"{2**47} bytes")


def test_a_storage_that_is_left_out(refuses):
    """Its tensor must not come back blank."""
    refuses(repacked(saved(torch.ones(3)), **{"data/0": lambda _: b""}), "12 bytes")
    content = saved(torch.ones(3), zipped=False)
    keys = content.rindex(b"\x80\x02]")
    refuses(content[:keys] + pickle.dumps([], 2), "lacks the 12 bytes")


@pytest.mark.parametrize(
    "opcode", [b"B", b"X", b"T", b"\x8b", b"\x8d", b"\x8e", b"\x95", b"\x96", b"Nr"]
)
def test_a_pickle_that_lies(refuses, opcode):
    """Strings, numbers and frames of a gigabyte, and a place that far into the memo."""
    lie = b"\x80\x05" + opcode + struct.pack("<Q", 2**30)
    refuses(repacked(saved(0), **{"data.pkl": lambda _: lie}), "")


def test_an_archive_that_lies(refuses):
    content = saved(torch.zeros(4))
    for field in (20, 24):  # an entry's packed and unpacked sizes, in the index
        at = content.index(b"PK\x01\x02") + field
        refuses(content[:at] + struct.pack("<I", 2**31) + content[at + 4 :], "claim to hold")
    refuses(repacked(content, zipfile.ZIP_DEFLATED, version=lambda _: bytes(2**26)), "claim to")
    refuses(repacked(content, zipfile.ZIP_BZIP2), "compressed")


def test_safetensors_that_lie(refuses):
    content = pytest.importorskip("safetensors.torch").save({"a": torch.zeros(4)})
    refuses(struct.pack("<Q", 2**40) + content[8:], "")
    refuses(content.replace(b"[4]", b"[9]"), "")
    refuses(content[:-1], "")


def test_files_of_another_kind(refuses):
    refuses(b"", "is empty")
    refuses(b"version https://git-lfs.example/spec/v1", "git-lfs")
    np.savez(buffer := io.BytesIO(), a=np.eye(2))
    refuses(buffer.getvalue(), "torch.save did not write this zip")


@both_formats
def test_every_cut_is_refused(read, zipped):
    content = saved({"weight": torch.ones(3), "step": 5}, zipped)
    for length in range(0, len(content), 7 if zipped else 1):
        with pytest.raises(InputError, match="damaged"):
            read(content[:length])


@pytest.mark.filterwarnings("ignore")
def test_damage_to_an_old_file_raises_nothing_else(read):
    """It has no checksums, so some damage passes."""
    content, draw, refused = saved(nn.BatchNorm1d(2).state_dict(), False), random.Random(0), 0
    for _ in range(500):
        damaged = bytearray(content)
        damaged[draw.randrange(len(content))] ^= 1 << draw.randrange(8)
        try:
            read(damaged)
        except InputError:
            refused += 1
    assert refused > 100


def test_a_file_too_large_for_memory_is_named(tmp_path, monkeypatch):
    torch.save({"a": torch.zeros(2)}, tmp_path / "big.pt")
    monkeypatch.setattr(zipfile.ZipFile, "open", lambda *_: bytearray(2**60))
    with pytest.raises(MemoryError, match=r"while reading .*big\.pt, which has"):
        read_tensor_file(tmp_path / "big.pt")
