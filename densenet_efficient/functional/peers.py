"""The collectives that SyncBatchNorm needs in a fused block.

Every backend runs the same collectives in the same order, so processes may use different backends.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from ..kernels.interface import Statistics

# Some builds of torch have no distributed package.
if TYPE_CHECKING or dist.is_available():
    from torch.distributed import ProcessGroup
else:
    ProcessGroup = object


@dataclass(frozen=True, eq=False)
class Peers:
    group: ProcessGroup
    positions: int  # the number of values per channel, summed over all processes
    shares: Tensor  # each process's fraction of `positions`, of shape (world size, 1)
    idle: bool  # this process's batch is empty, so it runs a dummy image with a share of zero

    def merge(self, own: Statistics) -> None:
        """Overwrite this process's statistics with those of the whole batch."""
        sent = torch.stack(own)
        gathered = sent.new_empty(len(self.shares), *sent.shape)
        dist.all_gather(list(gathered), sent, self.group)
        means, variances = gathered.unbind(1)
        torch.sum(means * self.shares, 0, out=own.mean)
        torch.sum((variances + (means - own.mean).square_()).mul_(self.shares), 0, out=own.var)

    def average(self, p: Tensor, q: Tensor) -> Tensor:
        """Average this process's p and q over the whole batch, and return them as two rows."""
        both = torch.stack((p, q)).mul_(self.shares[dist.get_rank(self.group)])
        if self.idle:
            both.zero_()  # even if they have overflowed
        dist.all_reduce(both, group=self.group)
        return both
