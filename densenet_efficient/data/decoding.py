"""Opening an image file of any format, mode or depth."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from ..errors import InputError, RunError
from .dicom import Dicom
from .listing import ONLY_2D, VOLUME_EXTENSIONS, is_dicom
from .picture import MAX_PIXELS, Picture

# Pillow goes by content, not extension, and some of its other readers start programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_BYTES_A_PIXEL = {"1": 1, "L": 1, "P": 1, "I;16": 2, "I;16B": 2, "I;16L": 2}  # otherwise 4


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
            yield Dicom(file, old_dicom) if is_dicom(path) else _picture(file, side)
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


def _picture(file: BinaryIO, side: int | None) -> Picture:
    start = file.read(25)
    if start[:2] in (b"II", b"MM"):
        from tifffile import TiffFile

        pages = TiffFile(file, offset=0).pages
        dtype, kind = pages.first.dtype, pages.first.tags.valueof("PhotometricInterpretation", 1)
        if dtype is not None and kind <= 2 and (dtype.itemsize > 1 or dtype.kind == "i"):
            return _DeepTiff(pages, kind)
    image = Image.open(file, formats=_FORMATS)
    if image.format == "PNG" and image.mode != "I;16" and start[24] == 16:
        return _DeepPng(file, image)
    if side and image.width * image.height <= MAX_PIXELS:  # the limit is on the full size
        image.draft(None, (side, side))
    return _Ordinary(image)


class _Ordinary(Picture):
    def __init__(self, image: Image.Image) -> None:
        # WebP's decoder keeps copies of its own.
        depth = 7 if image.format == "WEBP" else _BYTES_A_PIXEL.get(image.mode, 4)
        super().__init__(*image.size, depth)
        self.image, self.floating = image, image.mode == "F"
        self.deep = self.floating or image.mode.startswith("I")
        self.stack = image.format == "TIFF" and getattr(image, "is_animated", False)

    def load(self) -> None:
        self.image.load()  # a TIFF turns itself here, and drops the tag
        if self.image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            self.image.info.pop("exif", None)  # or Pillow rewrites the tags, and fails on odd ones
            ImageOps.exif_transpose(self.image, in_place=True)
        self.width, self.height = self.image.size

    def rows(self, top: int, bottom: int) -> np.ndarray:
        strip = self.image.crop((0, top, self.width, bottom))
        return np.asarray(strip, np.float32)[..., None] if self.deep else _eight_bits(strip)


class _DeepPng(Picture):
    """With colour or transparency. Pillow would keep only the high bytes."""

    def __init__(self, file: BinaryIO, image: Image.Image) -> None:
        super().__init__(*image.size, 12)
        self.file, self.image = file, image

    def decode(self) -> np.ndarray:
        from imagecodecs import png_decode

        turn = self.image.getexif().get(ExifTags.Base.Orientation, 1)
        self.file.seek(0)
        values = png_decode(self.file.read())
        return _turned(values[..., : 3 if values.shape[2] > 2 else 1], turn)


class _DeepTiff(Picture):
    """Grey or RGB, and signed or of more than 8 bits. Its `kind` is 0 where zero is white."""

    def __init__(self, pages: Any, kind: int) -> None:
        page, dtype = pages.first, pages.first.dtype
        if page.imagedepth > 1:
            raise InputError(f"it is a volume, and {ONLY_2D}")
        if dtype.kind == "c":
            raise InputError("its values are complex; save their magnitudes")
        super().__init__(page.imagewidth, page.imagelength, page.samplesperpixel * dtype.itemsize)
        self.page, self.kind = page, kind
        self.deep, self.floating = dtype.itemsize > 1, dtype.kind == "f"
        self.stack = pages.is_multipage

    def decode(self) -> np.ndarray:
        # Samples lie in planes, along the first axis, or side by side, along the last.
        stored = np.moveaxis(self.page.asarray(squeeze=False, maxworkers=1)[:, 0], 0, 2)
        stored = stored.reshape(*stored.shape[:2], -1)[..., : 3 if self.kind == 2 else 1]
        return _turned(stored, self.page.tags.valueof("Orientation", 1))

    def rows(self, top: int, bottom: int) -> np.ndarray:
        values = self.stored[top:bottom]
        if not self.deep:
            return values.view(np.uint8) ^ 128
        if self.kind == 0 and values.dtype.kind == "u":
            values = 2**self.page.bitspersample - 1 - values
        return values.astype(np.float32)


def _turned(values: np.ndarray, orientation: object) -> np.ndarray:
    """Upright, by EXIF's number."""
    values = values.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else values
    values = values[::-1] if orientation in (3, 4, 7, 8) else values
    return values[:, ::-1] if orientation in (2, 3, 6, 7) else values


def _eight_bits(image: Image.Image) -> np.ndarray:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.atleast_3d(np.asarray(image if image.mode == "L" else image.convert("RGB")))
