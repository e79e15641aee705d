"""The training loss, with class weights, mixup and cutmix."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.examples import UNKNOWN
from ..device import memory_format
from .config import Config


class Objective:
    def __init__(self, config: Config, labels: Tensor, classes: int, device: torch.device) -> None:
        """`labels` are those of the training split."""
        self.classes, self.smoothing = classes, config.label_smoothing
        self.multi_label = labels.dim() == 2
        self.weights = _balanced(labels, classes).to(device) if config.class_weights else None
        self.mixer = _mixer(config)

    def targets(self, images: Tensor, labels: Tensor, seed: int) -> tuple[Tensor, Tensor]:
        """Return the images and their targets, after any mixup or cutmix.

        An unknown label of a multi-label image is NaN, and so is any mix that includes it.
        """
        if self.multi_label:
            labels = labels.float().masked_fill(labels == UNKNOWN, torch.nan)
        if self.mixer is None:
            return images, labels
        if not self.multi_label:
            labels = (labels[:, None] == torch.arange(self.classes, device=labels.device)).float()
        with torch.random.fork_rng(devices=[]):  # torchvision draws from the global generator
            torch.default_generator.manual_seed(seed)
            images, labels = self.mixer(images, labels)
        return images.contiguous(memory_format=memory_format(images.device)), labels

    def __call__(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the summed loss, and the numbers of wrong predictions and of known labels."""
        if self.multi_label:
            known = ~targets.isnan()
            smoothed = targets.nan_to_num() * (1 - self.smoothing) + self.smoothing / 2
            loss = F.binary_cross_entropy_with_logits(
                logits, smoothed, known.float(), reduction="sum", pos_weight=self.weights
            )
            wrong = ((logits > 0) != (targets > 0.5)) & known
        else:
            loss = F.cross_entropy(
                logits, targets, self.weights, reduction="sum", label_smoothing=self.smoothing
            )
            wrong = logits.argmax(1) != (targets if targets.dim() == 1 else targets.argmax(1))
            known = torch.ones_like(wrong)
        return loss, torch.stack([wrong.sum(), known.sum()])


def _balanced(labels: Tensor, classes: int) -> Tensor:
    """Loss weights that give each class the same total weight.

    For multi-label data they balance each label's positives and negatives.
    """
    if labels.dim() == 2:
        return (labels == 0).sum(0).clamp(min=1) / (labels == 1).sum(0).clamp(min=1)
    counts = labels.bincount(minlength=classes)
    return torch.where(counts > 0, len(labels) / (counts.count_nonzero() * counts), 0)


def _mixer(config: Config) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None:
    if not (config.mixup or config.cutmix):
        return None
    from torchvision.transforms import v2  # slow to import

    kinds = ((v2.MixUp, config.mixup), (v2.CutMix, config.cutmix))
    return v2.RandomChoice([kind(alpha=alpha) for kind, alpha in kinds if alpha])
