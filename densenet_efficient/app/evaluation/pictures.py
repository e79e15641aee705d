"""Plots of a run's results: a confusion matrix, ROC curves and heat maps."""

import io
import warnings
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ..._text import printable
from ..data.images import ImageReader
from ..files import figure_bytes
from ..training.metrics import Scores

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_NAMED, _MOST_NUMBERED = 60, 25  # classes
_SMALLEST_HEAT_MAP = 448


def scores_picture(scores: Scores, classes: list[str], title: str, file_format: str) -> bytes:
    """ROC curves for a multi-label run, and otherwise a confusion matrix."""
    draw = roc_curves if scores.multi_label else confusion_matrix
    figure = draw(scores, [_literal(name, 40) for name in classes])
    figure.suptitle(_literal(title, 90), fontsize="medium")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a script that the font lacks
        return figure_bytes(figure, file_format)


def confusion_matrix(scores: Scores, classes: list[str]) -> "Figure":
    from matplotlib.figure import Figure  # without pyplot: no window and no global state
    from sklearn import metrics

    count = len(classes)
    matrix = metrics.confusion_matrix(scores.labels, scores.logits.argmax(1), labels=range(count))
    shares = matrix / matrix.sum(1, keepdims=True).clip(1)
    side = min(5 + count / 5, 14)
    figure = Figure(figsize=(side + 1.5, side), layout="constrained")
    axes = figure.subplots()
    drawn = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="nearest")
    figure.colorbar(drawn, label="share of the true class")
    axes.set(xlabel="predicted class", ylabel="true class")
    if count <= _MOST_NAMED:
        axes.set_xticks(range(count), classes, rotation=45, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(count), classes)
    for row, column in zip(*matrix.nonzero()) if count <= _MOST_NUMBERED else ():
        colour = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, matrix[row, column], ha="center", va="center", c=colour, size=8)
    return figure


def roc_curves(scores: Scores, classes: list[str]) -> "Figure":
    from matplotlib.figure import Figure
    from sklearn.metrics import roc_curve

    figure = Figure(figsize=(9, 6), layout="constrained")
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], color="lightgrey")
    scored = [(name, xy, x) for name, xy, x in zip(classes, scores.known(), scores.aurocs) if xy]
    for index, (name, known, auroc) in enumerate(scored):
        style = ("-", "--", ":")[index // 10 % 3]
        axes.plot(*roc_curve(*known)[:2], style, color=f"C{index}", label=f"{auroc:.3f}  {name}")
    axes.set(xlabel="false positive rate", ylabel="true positive rate", aspect="equal")
    if 0 < len(scored) <= 30:
        title = f"AUROC, mean {scores.auroc:.3f}"
        axes.legend(title=title, loc="upper left", bbox_to_anchor=(1.02, 1))
    return figure


def heat_map_ground(path: str, reader: ImageReader) -> np.ndarray:
    """The network's input image, in greyscale and enlarged for viewing."""
    return replace(reader, size=max(reader.size, _SMALLEST_HEAT_MAP), channels=1).read(path)


def heat_map(ground: np.ndarray, activations: Tensor) -> bytes:
    """Overlay `activations` on `ground` as a PNG, from transparent at the lowest value to red."""
    from matplotlib import colormaps

    heat = F.interpolate(activations[None, None], ground.shape[:2], mode="bilinear")[0, 0].numpy()
    heat = (heat - heat.min()) / (np.ptp(heat) or 1)
    opacity = 0.55 * heat[..., None]
    pixels = (1 - opacity) * ground + opacity * 255 * colormaps["autumn_r"](heat)[..., :3]
    image = io.BytesIO()
    Image.fromarray(pixels.round().astype(np.uint8)).save(image, "PNG")
    return image.getvalue()


def _literal(text: str, longest: int) -> str:
    """Shorten `text`, and escape dollar signs, which matplotlib would read as a formula."""
    text = printable(text)
    return (text if len(text) <= longest else text[: longest - 3] + "...").replace("$", r"\$")
