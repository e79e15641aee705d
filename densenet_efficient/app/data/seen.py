"""The images and patients that some weights were trained on."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from .examples import Examples, Source


@dataclass(frozen=True)
class Seen:
    digests: Tensor = field(default_factory=lambda: torch.zeros(0).long())
    groups: frozenset[str] = frozenset()

    @classmethod
    def in_training(cls, source: Source) -> "Seen":
        groups = filter(None, map(source.groups.get, source.train.paths))
        return cls(source.train.digests, frozenset(groups))

    def __or__(self, other: "Seen") -> "Seen":
        return Seen(torch.cat([self.digests, other.digests]).unique(), self.groups | other.groups)

    def resolved(self, source: Source) -> "Seen":
        """Overridden for old runs, whose digests must be translated to those of `source`."""
        return self

    def covers(self, examples: Examples, groups: dict[str, str]) -> Tensor:
        """For each image, whether it or its patient was trained on."""
        found = torch.isin(examples.digests, self.digests)
        if self.groups and examples.paths:
            found |= torch.tensor([groups.get(path) in self.groups for path in examples.paths])
        return found

    def leave_out(self, source: Source, split: str, whose: str) -> None:
        own = source.splits[split]
        covered = self.covers(own, source.groups)
        equal = int(torch.isin(own.digests, self.digests).sum())
        if count := int(covered.sum()):
            text = (
                f"{count:,} of {len(own):,} images, as {whose} trained on them ({equal:,}) or on "
                f"their patients ({count - equal:,}); --include_trained scores them too"
            )
            if count == len(own) and (split != "test" or "train" not in source.splits):
                source.problems.append(f"nothing is left to score after leaving out {text}")
            source.warnings.append(f"left out {text}")
            source.keep(split, ~covered)
