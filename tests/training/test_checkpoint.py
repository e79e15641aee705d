import os

import pytest
import torch

from densenet_efficient.app.files import serialize
from densenet_efficient.app.training.checkpoint import DamagedFileError, read_tensors


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("mask", [0x01, 0x10])  # 0x10 in an entry's attributes marks a folder
def test_no_flipped_bit_loads_as_other_values(tmp_path, mask):
    state = {"weight": torch.arange(1.0, 9.0), "step": 5}
    whole, path, refused = serialize(state), tmp_path / "c.pt", 0
    for index in range(len(whole)):
        path.write_bytes(whole[:index] + bytes([whole[index] ^ mask]) + whole[index + 1 :])
        try:
            torch.testing.assert_close(read_tensors(path), state, atol=0, rtol=0)
        except DamagedFileError:
            refused += 1
    assert 0 < refused < len(whole)  # padding may change freely


def test_loading_runs_no_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"model": MakesFolder()}, tmp_path / "c.pt")
    with pytest.raises(DamagedFileError, match=r"c\.pt"):
        read_tensors(tmp_path / "c.pt")
    assert not (tmp_path / "made").exists()
