"""The files in a run's folder."""

from pathlib import Path

from .._files import CONFUSION, CURVES, ROC, SPEC


class RunFiles:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.spec = path / SPEC
        self.model = path / "model.pt"
        self.results = path / "results.csv"
        self.curves = path / CURVES
        self.confusion, self.roc = path / CONFUSION, path / ROC
        self.checkpoint = path / "checkpoint.pt"
        self.previous = path / "checkpoint-previous.pt"
        self.tensorboard = path / "tensorboard"

    def existing(self) -> list[Path]:
        """What an earlier run left. Checkpoints come last."""
        pictures = (self.curves, self.confusion, self.roc)
        outputs = (self.model, self.results, *pictures, self.tensorboard, self.spec, self.config)
        return [path for path in (*outputs, self.previous, self.checkpoint) if path.exists()]
