"""Finding image files and decoding them, whatever their mode, to square uint8 arrays."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ..errors import InputError

MAX_PIXELS = 150_000_000
EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif"),
    *(".tif", ".tiff", ".webp", ".ppm", ".pgm", ".pbm", ".pnm"),
)
# Pillow goes by content, not extension, and some of its other readers start programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_CLUTTER = ("__macosx", "@eadir", "thumbs.db", "desktop.ini", "__pycache__")


def visible_entries(folder: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        kept = [e for e in entries if not e.name.startswith(".") and e.name.lower() not in _CLUTTER]
    return sorted(kept, key=lambda entry: entry.name)


def walk(folder: str | Path, parents: tuple[str, ...] = ()) -> Iterator[str]:
    """Visible files at any depth, in order. Links are followed, but not in a circle."""
    real = os.path.realpath(folder)
    if real in parents:
        return
    for entry in visible_entries(folder):
        if entry.is_dir():
            yield from walk(entry.path, (*parents, real))
        else:
            yield entry.path


def is_image_name(path: str) -> bool:
    return path.lower().endswith(EXTENSIONS)


def shorter_side(path: str) -> int:
    with _opened(path) as image:
        return min(image.size)


def read_image(
    path: str, size: int, channels: int = 3, draws: Sequence[float] | None = None
) -> np.ndarray:
    """The upright image's central square, as size x size x channels.

    With `draws` (see `draw_augmentation`) it is a random region instead, perhaps mirrored.
    """
    with _opened(path) as opened:
        opened.draft(None, (4 * size, 4 * size))  # JPEG decodes faster at a smaller scale
        image = _to_rgb(_upright(opened))
    if channels == 1:
        image = image.convert("L")
    width, height = image.size
    flip, top, left, area, aspect = draws or (1.0, 0.5, 0.5, 1.0, 0.5)
    box_width = box_height = float(min(width, height))
    if draws:  # 8% to 100% of the area, with sides from 3:4 to 4:3
        pixels, ratio = (0.08 + 0.92 * area) * width * height, (4 / 3) ** (2 * aspect - 1)
        box_width = min(math.sqrt(pixels * ratio), width)
        box_height = min(math.sqrt(pixels / ratio), height)
    x, y = left * (width - box_width), top * (height - box_height)
    box = (x, y, min(x + box_width, width), min(y + box_height, height))
    image = image.resize((size, size), Image.Resampling.BILINEAR, box)
    return np.array(ImageOps.mirror(image) if flip < 0.5 else image).reshape(size, size, channels)


@contextmanager
def _opened(path: str) -> Iterator[Image.Image]:
    try:
        if not os.path.isfile(path):  # opening a pipe would wait for ever
            raise OSError("not a file")
        # Given a name, Pillow maps the file, and then garbles a TIFF with an EXIF rotation.
        with open(path, "rb") as file, Image.open(file, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise InputError(f"{path}: over the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise InputError(
            f"{path}: not an image of a known format ({', '.join(_FORMATS)})"
        ) from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds
        raise InputError(f"{path}: broken image ({error})") from None


def _upright(image: Image.Image) -> Image.Image:
    image.load()  # a TIFF turns itself here, and drops the tag
    image.getexif()
    image.info.pop("exif", None)  # or Pillow writes the tags back, and fails on any of an odd type
    return ImageOps.exif_transpose(image)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):
        # Pillow's own conversion clips these at 255, which turns a 16-bit image white.
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        white = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
        image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
