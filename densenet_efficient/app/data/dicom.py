"""Reads a DICOM file's pixels, with its rescale or lookup table (LUT) applied."""

from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from ...errors import InputError, require
from .listing import ONLY_2D
from .picture import Picture

if TYPE_CHECKING:
    from pydicom import Dataset


class Dicom(Picture):
    """With `raw`, 8-bit greyscale is windowed too, and MONOCHROME1 is inverted before the LUT."""

    def __init__(self, file: BinaryIO, raw: bool) -> None:
        require("DICOM", "pydicom")
        from pydicom import dcmread

        self.file, self.raw = file, raw
        self.header = header = dcmread(file, stop_before_pixels=True)
        if "Rows" not in header:
            raise InputError("this DICOM file holds no image")
        if (frames := int(header.get("NumberOfFrames") or 1)) > 1:
            raise InputError(f"it has {frames} frames, and {ONLY_2D}")
        # Bytes per pixel, doubled because both the file's bytes and the array are in memory.
        depth = 2 * header.SamplesPerPixel * -(-header.BitsAllocated // 8)
        super().__init__(header.Columns, header.Rows, depth)
        self.kind, self.modality = header.PhotometricInterpretation, _modality(header)
        self.table = next(iter(self.modality.get("ModalityLUTSequence") or ()), None)
        self.stored_bits = header.get("BitsStored", header.BitsAllocated)
        rescaled = (self.modality.RescaleSlope, self.modality.RescaleIntercept) != (1, 0)
        if self.kind.startswith("MONOCHROME"):
            bits = self.stored_bits if self.table is None else self.table.LUTDescriptor[2]
            self.deep = raw or rescaled or bits > 8
            self.bits = bits if self.deep and not rescaled else None
        else:
            bits = header.BitsAllocated if raw else self.stored_bits
            self.deep = self.kind != "PALETTE COLOR" and bits > 8

    def load(self) -> np.ndarray:
        from pydicom import dcmread
        from pydicom.pixels import apply_color_lut

        # pydicom's pixel-only reader fails on deflated files and on a wrong transfer syntax.
        self.file.seek(0)
        try:
            stored = dcmread(self.file).pixel_array
        except RuntimeError as error:  # it lists the decoders that failed or are not installed
            reason = " ".join(str(error).split())
            raise InputError(f"its compression may need another decoder ({reason})") from None
        if self.kind == "PALETTE COLOR":
            # Files differ in which byte of a 16-bit word holds an entry of 8 bits.
            every = np.arange(2**self.stored_bits).astype(stored.dtype)
            wide = apply_color_lut(every, self.header).max() > 255
            return (apply_color_lut(stored, self.header)[..., :3] >> 8 * int(wide)).astype(np.uint8)
        values = self._grey(stored)[..., None] if self.kind.startswith("MONOCHROME") else stored
        return values.astype(np.float32 if self.deep else np.uint8)

    def _grey(self, stored: np.ndarray) -> np.ndarray:
        from pydicom.pixels import apply_modality_lut

        signed, inverted = self.header.get("PixelRepresentation"), self.kind == "MONOCHROME1"
        if self.table is not None and not self.raw:  # the DICOM standard inverts after the LUT
            values = apply_modality_lut(stored, self.modality)
            return 2 ** self.table.LUTDescriptor[2] - 1 - values if inverted else values
        if inverted:  # inverting the stored values also inverts the rescaled ones
            stored = (-1 if signed else 2**self.stored_bits - 1) - stored.astype(np.int64)
        if self.deep:
            return apply_modality_lut(stored, self.modality)
        from_zero = stored.astype(np.int32) + (2 ** (self.stored_bits - 1) if signed else 0)
        return from_zero * 255 // (2**self.stored_bits - 1)


def _modality(header: "Dataset") -> "Dataset":
    """Finds the rescale or modality LUT: in the header, or in one of its functional groups."""
    modality = header
    for name in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        for group in header.get(name) or ():
            modality = next(iter(group.get("PixelValueTransformationSequence") or ()), modality)
    for name, neutral in (("RescaleSlope", 1), ("RescaleIntercept", 0)):
        if modality.get(name) is None:  # absent or empty; pydicom needs both
            setattr(modality, name, neutral)
    return modality
