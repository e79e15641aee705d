"""What the processes that share a SyncBatchNorm's statistics exchange, channel by channel.

Every backend makes the same exchanges in the same order, so the processes need not share one.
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
    positions: int  # the values that a channel has in all processes together
    shares: Tensor  # each process's share of those, as a column
    idle: bool  # this process has no images, and runs on a blank one whose share is zero

    def merge(self, own: Statistics) -> None:
        """Overwrite this process's statistics with those of the whole batch."""
        sent = torch.stack(own)
        gathered = sent.new_empty(len(self.shares), *sent.shape)
        dist.all_gather(list(gathered), sent, self.group)
        means, variances = gathered.unbind(1)
        torch.sum(means * self.shares, 0, out=own.mean)
        torch.sum((variances + (means - own.mean).square_()).mul_(self.shares), 0, out=own.var)

    def average(self, p: Tensor, q: Tensor) -> Tensor:
        """The whole batch's p and q, as two rows, from those of this process's positions alone."""
        both = torch.stack((p, q)).mul_(self.shares[dist.get_rank(self.group)])
        if self.idle:
            both.zero_()  # even if they have overflowed
        dist.all_reduce(both, group=self.group)
        return both
