"""Private names of torch, probed as `_torch.py` probes the others."""

from torch import Tensor

from .._torch import _probe

will_execute = _probe("torch._C", "_will_engine_execute_node")
dict_version = _probe("torch._C", "_dynamo.guards.dict_version")
lazy_clone = _probe("torch", "_lazy_clone")
_storage_address = _probe("torch._C", "_data_address")


def _address(x: Tensor) -> int:
    start = _storage_address(x)
    return start and start + int(x.storage_offset()) * x.itemsize


# `data_ptr` counts as a write, and so moves a copy-on-write tensor. torch 2.11 lacks this method.
address = getattr(Tensor, "const_data_ptr", _address)
