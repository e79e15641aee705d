"""The names and contents of the files that the commands write."""

import base64
import io
from pathlib import Path
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The default folder for runs, and the files by which the folder reader recognises and skips a run.
RUNS = Path("runs")
SPEC, LOCK = "model.json", ".lock"
PICTURES = CURVES, CONFUSION, ROC = "curves.png", "confusion.png", "roc.png"
# Stored in a plot's metadata, so that a later command knows that it may overwrite the plot.
CREATOR = "densenet-efficient plot"


def figure_bytes(figure: "Figure", file_format: str) -> bytes:
    """Renders a figure. PDF and SVG embed TrueType fonts, since publishers reject Type 3 fonts."""
    import matplotlib

    image = io.BytesIO()
    with matplotlib.rc_context({"pdf.fonttype": 42, "svg.fonttype": "none"}):
        figure.savefig(image, format=file_format, metadata={"Creator": CREATOR})
    content = image.getvalue()
    return _with_font(content.decode()).encode() if file_format == "svg" else content


def _with_font(svg: str) -> str:
    """matplotlib only names an SVG's font, so this embeds the glyphs that are used."""
    from fontTools import subset, ttLib
    from matplotlib.font_manager import FontProperties, findfont

    subsetter, file = subset.Subsetter(), io.BytesIO()
    subsetter.options.drop_tables += ["FFTM"]  # or it logs that it cannot subset this table
    subsetter.populate(text=svg)
    with ttLib.TTFont(str(findfont(FontProperties())), fontNumber=0) as font:
        family = font["name"].getBestFamilyName()
        subsetter.subset(font)
        font.save(file)
    source = f"url(data:font/ttf;base64,{base64.b64encode(file.getvalue()).decode()})"
    rule = f"@font-face{{font-family: '{family}'; src: {source}}}"
    return svg.replace("</style>", f"{rule}</style>", 1)


def is_export(path: Path) -> bool:
    """Whether the file has the metadata that `export` writes, as plain text in both formats."""
    return b'{"architecture": {"' in path.read_bytes()


def serialize(value: object) -> bytes:
    # In memory first: given a file, torch.save turns a full disk into an obscure RuntimeError.
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()
