"""Blocks with SyncBatchNorm: the processes agree on a route before any of them starts it.

Each route has its own sequence of collectives, so processes on different routes could deadlock.
"""

import math
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import _torch
from ..functional.peers import Peers, ProcessGroup
from ..kernels.interface import sum_dtype


def group_of(norm: nn.Module) -> ProcessGroup | None:
    """The processes that a call of this module would share statistics with, if any."""
    if not (isinstance(norm, nn.SyncBatchNorm) and norm.training and _is_distributed()):
        return None
    group = norm.process_group or dist.group.WORLD
    return group if dist.get_world_size(group) > 1 else None


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def groups_in(block: nn.Module, x: object) -> list[ProcessGroup]:
    """The process groups of the block's SyncBatchNorms. A call that is being traced has none."""
    if not (_is_distributed() and isinstance(x, Tensor)) or x.is_meta or _torch.is_exporting():
        return []
    groups: list[ProcessGroup] = []
    for module in block.modules():
        if (group := group_of(module)) is not None and not any(group is g for g in groups):
            groups.append(group)
    eager = not (torch.compiler.is_compiling() or _torch.missing_name())
    return [] if eager and any(mode.is_infra_mode() for mode in _torch.dispatch_modes()) else groups


@contextmanager
def without_collectives(roots: Sequence[nn.Module]) -> Iterator[None]:
    """Put SyncBatchNorms in eval mode, for a trial run that other processes do not make."""
    norms = [norm for root in roots for norm in root.modules() if group_of(norm) is not None]
    for norm in norms:
        norm.training = False
    try:
        yield
    finally:
        for norm in norms:
            norm.training = True


class Vote(NamedTuple):
    peers: Peers | None  # None unless every process can fuse the block
    same_neighbours: bool  # whether all would fuse the same following modules with the block
    same_otherwise: bool  # whether all would run the same collectives without fusing


def vote(group: ProcessGroup, x: Tensor, fuses: bool, neighbours: int, otherwise: object) -> Vote:
    """Gather every process's choice. This synchronises with the host, as SyncBatchNorm does.

    `otherwise` describes this process's collectives if it does not fuse. Its repr is compared.
    """
    own = x.shape[0] * math.prod(x.shape[2:])
    ballot = [fuses, neighbours, own, zlib.crc32(repr(otherwise).encode())]
    sent = torch.tensor(ballot, device=x.device)
    gathered = sent.new_empty(dist.get_world_size(group), len(ballot))
    dist.all_gather(list(gathered), sent, group)
    votes, pairings, counts, fallbacks = gathered.T.tolist()
    peers, total = None, sum(counts)
    if all(votes) and total > 1:
        shares = [[count / total] for count in counts]
        weights = torch.tensor(shares, dtype=sum_dtype(x.dtype), device=x.device)
        peers = Peers(group, total, weights, idle=not own)
    return Vote(peers, len(set(pairings)) == 1, len(set(fallbacks)) == 1)
