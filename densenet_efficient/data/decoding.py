"""Opening an image file of any mode or depth, within a budget of memory."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from .._text import gib
from ..errors import InputError, RunError, require
from .listing import is_dicom

MAX_PIXELS = 150_000_000
WHOLE_PIXELS = 2**24  # up to here an image may be copied whole
BUDGET_BYTES = 2**30  # for the images that are being decoded at one time
# Pillow goes by content, not extension, and some of its other readers start programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_STRIP_PIXELS = 2**20
_BYTES_A_PIXEL = {"1": 1, "L": 1, "P": 1, "I;16": 2, "I;16B": 2, "I;16L": 2}  # otherwise 4


@dataclass(frozen=True)
class Decoded:
    """An upright image. Only a strip of it at a time is ever converted."""

    height: int
    width: int
    # Rows x width x (1 or 3): uint8 or, if it is deep, float32 in the file's own units.
    rows: Callable[[int, int], np.ndarray]
    floating: bool = False  # whether the file holds floats

    def strips(self) -> Iterator[np.ndarray]:
        step = max(1, _STRIP_PIXELS // self.width)
        return (self.rows(top, min(top + step, self.height)) for top in range(0, self.height, step))


@dataclass(frozen=True)
class Picture:
    """An image whose header has been read."""

    shorter_side: int
    cost: int  # bytes held while it is decoded
    deep: bool  # its values are measurements or have more than 8 bits
    load: Callable[[], Decoded]
    stack: bool = False  # a TIFF of several pages, of which the first is read


class Budget:
    """Makes threads wait until their image fits beside the others."""

    def __init__(self) -> None:
        self.used, self.changed = 0, threading.Condition()

    @contextmanager
    def hold(self, cost: int) -> Iterator[None]:
        with self.changed:
            self.changed.wait_for(lambda: not self.used or self.used + cost <= BUDGET_BYTES)
            self.used += cost
        try:
            yield
        finally:
            with self.changed:
                self.used -= cost
                self.changed.notify_all()


@contextmanager
def open_picture(path: str, side: int | None = None) -> Iterator[Picture]:
    """Whatever fails inside names the file. A JPEG may be decoded smaller, down to `side`."""
    try:
        if not os.path.isfile(path):  # opening a pipe would wait for ever
            raise OSError("a link that leads nowhere" if os.path.islink(path) else "not a file")
        # Given a name, Pillow maps the file, and then garbles a TIFF with an EXIF rotation.
        with open(path, "rb") as file:
            yield _dicom(file) if is_dicom(path) else _ordinary(file, side)
    except Image.DecompressionBombError:
        raise InputError(f"{path}: over the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        formats = ", ".join((*_FORMATS, "DICOM"))
        raise InputError(f"{path}: not an image of a known format ({formats})") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except MemoryError:
        raise RunError(
            f"out of memory while decoding {path}. Scale such images down, or use fewer --workers"
        ) from None
    except Exception as error:  # decoders raise many kinds
        raise InputError(f"{path}: broken image ({error})") from None


def _check_size(width: int, height: int, bytes_a_pixel: int) -> int:
    if width * height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if (cost := width * height * bytes_a_pixel) > BUDGET_BYTES:
        raise InputError(
            f"decoding its {width}x{height} pixels takes {gib(cost)}, and the limit is "
            f"{gib(BUDGET_BYTES)}; scale it down"
        )
    return cost + 7 * min(width * height, WHOLE_PIXELS)


def _ordinary(file: BinaryIO, side: int | None) -> Picture:
    image = Image.open(file, formats=_FORMATS)
    shorter = min(image.size)
    _check_size(*image.size, 1)
    if side:
        image.draft(None, (side, side))
    grey = image.mode == "F" or image.mode.startswith("I")
    other_byte = None if grey else _other_byte(image)
    colour = other_byte is not None
    depth = _BYTES_A_PIXEL.get(image.mode, 4) * (1 + colour)
    if image.format == "WEBP":
        depth = 7  # its decoder keeps copies of its own
    cost = _check_size(*image.size, depth)
    tags = getattr(image, "tag_v2", {})
    # Pillow inverts a TIFF whose zero is white only if it has 8 bits or fewer.
    inverted = image.mode.startswith("I;16") and tags.get(262) == 0
    signed = image.mode == "L" and tags.get(339) == (2,)  # Pillow hands over the raw bytes

    def load() -> Decoded:
        high = _upright(image)
        low = _upright(_low_bytes(file)) if colour else None

        def rows(top: int, bottom: int) -> np.ndarray:
            box = (0, top, high.width, bottom)
            if low is not None:
                upper, lower = (np.asarray(x.crop(box), np.float32)[..., :3] for x in (high, low))
                return 256 * upper + (lower[..., 1:2] if other_byte == "RGBA" else lower)
            if grey:
                values = np.asarray(high.crop(box), np.float32)[..., None]
                return 65535 - values if inverted else values
            return _eight_bits(high.crop(box)) ^ 128 if signed else _eight_bits(high.crop(box))

        return Decoded(high.height, high.width, rows, high.mode == "F")

    stack = image.format == "TIFF" and getattr(image, "is_animated", False)
    return Picture(shorter, cost, grey or colour, load, stack)


def _other_byte(image: ImageFile.ImageFile) -> str | None:
    """Pillow reads only the high bytes of 16-bit colour. This raw mode gives the low ones."""
    arguments = image.tile[0][3] if image.tile else None
    mode = arguments[0] if isinstance(arguments, tuple) and arguments else arguments
    bands, _, order = str(mode).partition(";16")
    if (bands, order) == ("LA", "B"):
        return "RGBA"  # whose second byte is the grey's low one
    other = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}.get(order)
    return f"{bands};16{other}" if other and bands in ("RGB", "RGBA", "RGBX") else None


def _low_bytes(file: BinaryIO) -> Image.Image:
    image = Image.open(file, formats=_FORMATS)
    mode = _other_byte(image)
    image.tile = [
        tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode)
        for tile in image.tile
    ]
    return image


def _upright(image: Image.Image) -> Image.Image:
    image.load()  # a TIFF turns itself here, and drops the tag
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image.info.pop("exif", None)  # or Pillow writes the tags back, and fails on an odd one
        ImageOps.exif_transpose(image, in_place=True)
    return image


def _eight_bits(image: Image.Image) -> np.ndarray:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.atleast_3d(np.asarray(image if image.mode == "L" else image.convert("RGB")))


def _dicom(file: BinaryIO) -> Picture:
    require("DICOM", "pydicom")
    from pydicom import dcmread, pixels

    header = dcmread(file, stop_before_pixels=True)
    if "Rows" not in header:
        raise InputError("this DICOM file holds no image")
    if (frames := int(header.get("NumberOfFrames") or 1)) > 1:
        raise InputError(f"it has {frames} frames; save each as a file of its own")
    height, width, kind = header.Rows, header.Columns, header.PhotometricInterpretation
    # The file's bytes and the array made of them.
    cost = _check_size(width, height, 2 * header.SamplesPerPixel * -(-header.BitsAllocated // 8))
    grey, palette = kind.startswith("MONOCHROME"), kind == "PALETTE COLOR"
    modality = header
    # An enhanced file keeps its rescale in a functional group.
    for name in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        for group in header.get(name) or ():
            modality = next(iter(group.get("PixelValueTransformationSequence") or ()), modality)
    for name, neutral in (("RescaleSlope", 1), ("RescaleIntercept", 0)):
        if modality.get(name) is None:  # absent or empty; pydicom needs both
            setattr(modality, name, neutral)

    def load() -> Decoded:
        stored = pixels.pixel_array(file)

        def rows(top: int, bottom: int) -> np.ndarray:
            values = stored[top:bottom]
            if palette:
                values = pixels.apply_color_lut(values, header)[..., :3]
                return (values >> 8 * (values.itemsize - 1)).astype(np.uint8)
            if not grey:
                return values if values.itemsize == 1 else values.astype(np.float32)
            if kind == "MONOCHROME1":  # white is low: mirror the range that can be stored
                signed = header.get("PixelRepresentation", 1)
                values = (-1 if signed else 2**header.BitsStored - 1) - values.astype(np.int64)
            return pixels.apply_modality_lut(values, modality).astype(np.float32)[..., None]

        return Decoded(height, width, rows)

    return Picture(
        min(height, width), cost, grey or (not palette and header.BitsAllocated > 8), load
    )
