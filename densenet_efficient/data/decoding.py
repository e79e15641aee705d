"""Opening an image file of any mode or depth, within a budget of memory."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from .._text import gib
from ..errors import InputError, RunError
from .dicom import Dicom
from .listing import ONLY_2D, VOLUME_EXTENSIONS, is_dicom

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

    def extremes(self) -> tuple[float, float]:
        """Of the finite values. Without any, the first is above the second."""
        low, high = np.inf, -np.inf
        for strip in self.strips():
            if (finite := strip[np.isfinite(strip)]).size:
                low, high = min(low, float(finite.min())), max(high, float(finite.max()))
        return low, high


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
def open_picture(path: str, side: int | None = None, old_dicom: bool = False) -> Iterator[Picture]:
    """Whatever fails inside names the file. A JPEG may be decoded smaller, down to `side`."""
    try:
        if not os.path.isfile(path):  # opening a pipe would wait for ever
            raise OSError("a link that leads nowhere" if os.path.islink(path) else "not a file")
        if path.lower().endswith(VOLUME_EXTENSIONS):
            raise InputError(f"it is a volume, and {ONLY_2D}")
        # Given a name, Pillow maps the file, and then garbles a TIFF with an EXIF rotation.
        with open(path, "rb") as file:
            if is_dicom(path):
                yield _dicom(Dicom(file, old_dicom))
            else:
                yield _deep_tiff(file) or _ordinary(file, side)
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
    if image.format == "PNG" and image.mode != "I;16" and _bytes(file, 25)[24] == 16:
        return _deep_png(file, image)
    deep = image.mode == "F" or image.mode.startswith("I")
    # WebP's decoder keeps copies of its own.
    depth = 7 if image.format == "WEBP" else _BYTES_A_PIXEL.get(image.mode, 4)

    def load() -> Decoded:
        upright = _upright(image)

        def rows(top: int, bottom: int) -> np.ndarray:
            strip = upright.crop((0, top, upright.width, bottom))
            return np.asarray(strip, np.float32)[..., None] if deep else _eight_bits(strip)

        return Decoded(upright.height, upright.width, rows, upright.mode == "F")

    stack = image.format == "TIFF" and getattr(image, "is_animated", False)
    return Picture(shorter, _check_size(*image.size, depth), deep, load, stack)


def _bytes(file: BinaryIO, count: int = -1) -> bytes:
    file.seek(0)
    return file.read(count)


def _deep_png(file: BinaryIO, image: Image.Image) -> Picture:
    """With colour or transparency. Pillow would keep only the high bytes."""

    def load() -> Decoded:
        from imagecodecs import png_decode

        turn = image.getexif().get(ExifTags.Base.Orientation, 1)
        values = png_decode(_bytes(file))
        values = _turned(values[..., : 3 if values.shape[2] > 2 else 1], turn)
        height, width = values.shape[:2]
        return Decoded(height, width, lambda top, bottom: values[top:bottom].astype(np.float32))

    return Picture(min(image.size), _check_size(*image.size, 12), True, load)


def _deep_tiff(file: BinaryIO) -> Picture | None:
    """None unless it is a grey or RGB TIFF that is signed or has more than 8 bits."""
    if _bytes(file, 2) not in (b"II", b"MM"):
        return None
    from tifffile import TiffFile

    pages = TiffFile(file, offset=0).pages
    page, kind = pages.first, pages.first.tags.valueof("PhotometricInterpretation", 1)
    bits, dtype = page.bitspersample, page.dtype
    if dtype is None or kind > 2 or (dtype.itemsize == 1 and dtype.kind != "i"):
        return None
    if page.imagedepth > 1:
        raise InputError(f"it is a volume, and {ONLY_2D}")
    if dtype.kind == "c":
        raise InputError("its values are complex; save their magnitudes")
    cost = _check_size(page.imagewidth, page.imagelength, page.samplesperpixel * dtype.itemsize)

    def load() -> Decoded:
        # Samples lie in planes, along the first axis, or side by side, along the last.
        stored = np.moveaxis(page.asarray(squeeze=False, maxworkers=1)[:, 0], 0, 2)
        stored = stored.reshape(*stored.shape[:2], -1)[..., : 3 if kind == 2 else 1]
        stored = _turned(stored, page.tags.valueof("Orientation", 1))

        def rows(top: int, bottom: int) -> np.ndarray:
            values = stored[top:bottom]
            if dtype.itemsize == 1:
                return values.view(np.uint8) ^ 128
            if kind == 0 and dtype.kind == "u":  # zero is white
                values = 2**bits - 1 - values
            return values.astype(np.float32)

        return Decoded(len(stored), stored.shape[1], rows, dtype.kind == "f")

    shorter = min(page.imagewidth, page.imagelength)
    return Picture(shorter, cost, dtype.itemsize > 1, load, pages.is_multipage)


def _turned(values: np.ndarray, orientation: object) -> np.ndarray:
    """Upright, by EXIF's number."""
    values = values.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else values
    values = values[::-1] if orientation in (3, 4, 7, 8) else values
    return values[:, ::-1] if orientation in (2, 3, 6, 7) else values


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


def _dicom(dicom: Dicom) -> Picture:
    header = dicom.header
    height, width = header.Rows, header.Columns
    # The file's bytes and the array made of them.
    cost = _check_size(width, height, 2 * header.SamplesPerPixel * -(-header.BitsAllocated // 8))

    def load() -> Decoded:
        stored = dicom.stored()
        return Decoded(height, width, lambda top, bottom: dicom.values(stored[top:bottom]))

    return Picture(min(height, width), cost, dicom.deep, load)
