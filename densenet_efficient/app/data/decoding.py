"""Opening an image file of any format, colour mode or bit depth."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from ...errors import InputError, RunError
from .dicom import Dicom
from .listing import ONLY_2D, VOLUME_EXTENSIONS, is_dicom
from .picture import FAINT, MAX_PIXELS, Picture

if TYPE_CHECKING:
    from tifffile import TiffPage

# Pillow detects the format from the content, and some of its other readers run external programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_BYTES_PER_PIXEL = {"1": 1, "L": 1, "P": 1, "I;16": 2, "I;16B": 2, "I;16L": 2}  # otherwise 4


@contextmanager
def open_picture(
    path: str, side: int | None = None, background: str = "white", raw_dicom: bool = False
) -> Iterator[Picture]:
    """Errors in the `with` block get the file's name. A JPEG may be downscaled to `side` pixels."""
    try:
        if not os.path.isfile(path):  # opening a pipe would wait for ever
            raise OSError("a broken link" if os.path.islink(path) else "not a file")
        if path.lower().endswith(VOLUME_EXTENSIONS):
            raise InputError(f"it is a volume, and {ONLY_2D}")
        # Given a path, Pillow memory-maps the file, which garbles a TIFF with an EXIF rotation.
        with open(path, "rb") as file:
            yield Dicom(file, raw_dicom) if is_dicom(path) else _picture(file, side, background)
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


def _picture(file: BinaryIO, side: int | None, background: str) -> Picture:
    picture: Picture
    start = file.read(25)
    if start[:2] not in (b"II", b"MM"):
        image = Image.open(file, formats=_FORMATS)
        is_deep = image.format == "PNG" and image.mode != "I;16" and start[24] == 16
        picture = _DeepPng(file, image) if is_deep else _Ordinary(image, side, background)
        # A phone's JPEG (MPO) has a preview or a depth map as its second frame.
        picture.stack = image.format != "MPO" and getattr(image, "is_animated", False)
        return picture
    from tifffile import TiffFile

    pages = TiffFile(file, offset=0).pages
    dtype, kind = pages.first.dtype, pages.first.tags.valueof("PhotometricInterpretation", 1)
    stack = any(page.shape == pages.first.shape for page in pages[1:4])  # ignore thumbnails
    if dtype is not None and kind <= 2 and (dtype.itemsize > 1 or dtype.kind == "i"):
        picture = _DeepTiff(pages.first, dtype, kind)
    else:
        picture = _Ordinary(Image.open(file, formats=_FORMATS), side, background)
    picture.stack = stack
    return picture


class _Ordinary(Picture):
    def __init__(self, image: Image.Image, side: int | None, background: str) -> None:
        if side and image.width * image.height <= MAX_PIXELS:  # the limit is on the full size
            image.draft(None, (side, side))
        self.scalable = not side and image.format in ("JPEG", "MPO")
        # WebP's decoder keeps copies of its own.
        depth = 7 if image.format == "WEBP" else _BYTES_PER_PIXEL.get(image.mode, 4)
        super().__init__(*image.size, depth)
        self.image, self.background, self.floating = image, background, image.mode == "F"
        self.deep = self.floating or image.mode.startswith("I")

    def load(self) -> np.ndarray:
        image = self.image
        image.load()  # Pillow rotates a TIFF here, and removes its orientation tag
        if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            image.info.pop("exif", None)  # or Pillow rewrites the tags, and fails on invalid ones
            ImageOps.exif_transpose(image, in_place=True)
        if self.deep:
            return np.asarray(image, np.float32)[..., None]
        if image.has_transparency_data:
            image = stored = image.convert("RGBA")
            if self.background != "none":
                image = Image.alpha_composite(Image.new("RGBA", image.size, self.background), image)
            image = image.convert("RGB")
            self.hidden = _contrast(image) < FAINT <= _contrast(stored)
        image = image if image.mode in ("L", "RGB") else image.convert("RGB")
        return np.atleast_3d(np.asarray(image))


def _contrast(image: Image.Image) -> float:
    return float(np.ptp(image.getextrema(), axis=1).max()) / 255


class _DeepPng(Picture):
    """A 16-bit PNG with colour or transparency, of which Pillow would keep only 8 bits."""

    def __init__(self, file: BinaryIO, image: Image.Image) -> None:
        super().__init__(*image.size, 12)
        self.file, self.image = file, image

    def load(self) -> np.ndarray:
        from imagecodecs import png_decode

        turn = self.image.getexif().get(ExifTags.Base.Orientation, 1)
        self.file.seek(0)
        values = png_decode(self.file.read())
        varies, colours = np.ptp(values, (0, 1)) > 0, 3 if values.shape[2] > 2 else 1
        self.hidden = varies.any() and not varies[:colours].any()
        return _upright(values[..., :colours], turn).astype(np.float32)


class _DeepTiff(Picture):
    """A TIFF that is signed or has over 8 bits. `kind` is its PhotometricInterpretation tag."""

    def __init__(self, page: "TiffPage", dtype: np.dtype, kind: int) -> None:
        if page.imagedepth > 1:
            raise InputError(f"it is a volume, and {ONLY_2D}")
        if dtype.kind == "c":
            raise InputError("its values are complex; save their magnitudes")
        super().__init__(page.imagewidth, page.imagelength, page.samplesperpixel * dtype.itemsize)
        self.page, self.kind = page, kind
        self.deep, self.floating = dtype.itemsize > 1, dtype.kind == "f"

    def load(self) -> np.ndarray:
        # The channels are on the first axis in a planar TIFF, and on the last otherwise.
        values = np.moveaxis(self.page.asarray(squeeze=False, maxworkers=1)[:, 0], 0, 2)
        values = values.reshape(*values.shape[:2], -1)[..., : 3 if self.kind == 2 else 1]
        values = _upright(values, self.page.tags.valueof("Orientation", 1))
        if not self.deep:
            return values.view(np.uint8) ^ 128
        if self.kind == 0 and values.dtype.kind == "u":
            values = 2**self.page.bitspersample - 1 - values
        return values.astype(np.float32)


def _upright(values: np.ndarray, orientation: object) -> np.ndarray:
    """Applies an EXIF orientation."""
    values = values.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else values
    values = values[::-1] if orientation in (3, 4, 7, 8) else values
    return values[:, ::-1] if orientation in (2, 3, 6, 7) else values
