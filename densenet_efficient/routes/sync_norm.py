"""Blocks with SyncBatchNorm: the processes agree on a route before any of them starts it.

Each route has its own sequence of collectives, so a process that chose alone could wait for ever.
"""

import math
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import _torch
from .._setting import Setting
from ..kernels.interface import sum_dtype
from ..ops.peers import Group, Peers

agreed: Setting[Peers] = Setting()  # while a block runs that all processes have voted to fuse


def group_of(norm: nn.Module) -> Group | None:
    """The processes that a call of this module would share statistics with, if any."""
    if not (isinstance(norm, nn.SyncBatchNorm) and norm.training and _is_distributed()):
        return None
    group = norm.process_group or dist.group.WORLD
    return group if dist.get_world_size(group) > 1 else None


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def groups_in(block: nn.Module, x: object) -> list[Group]:
    """Empty, too, for a call that is only being traced."""
    if not (_is_distributed() and isinstance(x, Tensor)) or x.is_meta or _torch.is_exporting():
        return []
    groups: list[Group] = []
    for module in block.modules():
        if (group := group_of(module)) is not None and not any(group is g for g in groups):
            groups.append(group)
    eager = not (torch.compiler.is_compiling() or _torch.missing_name())
    return [] if eager and any(mode.is_infra_mode() for mode in _torch.dispatch_modes()) else groups


@contextmanager
def without_collectives(roots: Sequence[nn.Module]) -> Iterator[None]:
    """For a trial run, which the other processes know nothing of."""
    norms = [norm for root in roots for norm in root.modules() if group_of(norm) is not None]
    for norm in norms:
        norm.training = False
    try:
        yield
    finally:
        for norm in norms:
            norm.training = True


def _gather(group: Group, device: torch.device, own: Sequence[int]) -> list[list[int]]:
    """For each of these numbers, every process's. The host waits, as SyncBatchNorm's does."""
    sent = torch.tensor(own, device=device)
    gathered = sent.new_empty(dist.get_world_size(group), len(own))
    dist.all_gather(list(gathered), sent, group)
    return gathered.T.tolist()


def vote_to_fuse(
    group: Group, x: Tensor, fuses: bool, neighbours: int
) -> tuple[Peers | None, bool]:
    """The peers if all can fuse the block, and whether all would take the same neighbours along."""
    own = fuses, neighbours, x.shape[0] * math.prod(x.shape[2:])
    votes, pairings, counts = _gather(group, x.device, own)
    total = sum(counts)
    if not all(votes) or total < 2:
        return None, False
    shares = torch.tensor([[n / total] for n in counts], dtype=sum_dtype(x.dtype), device=x.device)
    return Peers(group, total, shares, idle=not own[2]), len(set(pairings)) == 1


def all_alike(group: Group, device: torch.device, description: object) -> bool:
    return len(set(_gather(group, device, [zlib.crc32(repr(description).encode())])[0])) == 1
