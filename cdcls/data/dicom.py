"""Single-frame DICOM files. They need pydicom, of the `formats` extra."""

import io
from typing import Any

import numpy as np

from cdcls.data.scale import DetectorCounts
from cdcls.data.unreadable import UnreadableImage, check_pixels

HEADER_BYTES = 132


def is_dicom(start: bytes) -> bool:
    return start[128:HEADER_BYTES] == b"DICM"


def dicom_pixels(raw: bytes) -> np.ndarray:
    """The pixels in the modality's own units, such as Hounsfield's, with dense tissue bright. No window is applied."""
    import pydicom.pixels

    file = pydicom.dcmread(io.BytesIO(raw))
    if "Rows" not in file:
        raise UnreadableImage("this DICOM file holds no image, or is cut short; leave it out, or copy it again")
    if (frames := int(file.get("NumberOfFrames") or 1)) > 1:
        raise UnreadableImage(f"this DICOM file has {frames} frames; convert each to a PNG")
    check_pixels(file.Rows * file.Columns)
    _decompress_jpeg(file)
    values = file.pixel_array
    if file.PhotometricInterpretation == "PALETTE COLOR":
        return pydicom.pixels.apply_color_lut(values, file)
    if file.PhotometricInterpretation == "MONOCHROME1":
        values = (-1 if file.PixelRepresentation else 2**file.BitsStored - 1) - values
    if values.dtype == np.uint8:
        return values
    # Always floats, so that CT files with and without a rescaling share one scale.
    rescaled = pydicom.pixels.apply_modality_lut(values, file).astype(np.float32)
    if file.get("Modality") in ("CT", "PT") or file.PixelRepresentation or not np.array_equal(rescaled, values):
        return rescaled
    counts = rescaled.view(DetectorCounts)
    counts.bits = file.BitsStored
    return counts


def _decompress_jpeg(file: Any) -> None:
    """Replace lossless JPEG, JPEG-LS and 12-bit JPEG by plain pixels. Pillow, which pydicom calls, reads none."""
    import imagecodecs
    from pydicom import encaps, uid

    syntax = file.file_meta.TransferSyntaxUID
    deep_jpeg = syntax == uid.JPEGExtended12Bit and file.BitsStored > 8
    if not (deep_jpeg or syntax in (uid.JPEGLossless, uid.JPEGLosslessSV1, *uid.JPEGLSTransferSyntaxes)):
        return
    frame = next(encaps.generate_frames(file.PixelData, number_of_frames=1))
    if b"\xff\xd9" not in frame[-16:]:  # libjpeg would fill in what is missing
        raise UnreadableImage("this DICOM file's image is cut short; copy it again")
    if syntax in uid.JPEGLSTransferSyntaxes:
        values = imagecodecs.jpegls_decode(frame)
    else:
        unconverted = "RGB" if file.SamplesPerPixel == 3 else None  # pydicom converts the colours, by the file's tags
        values = imagecodecs.jpeg8_decode(frame, colorspace=unconverted, outcolorspace=unconverted)
    values = values.reshape(file.Rows, file.Columns, file.SamplesPerPixel)
    file.PixelData = values.astype(f"<u{file.BitsAllocated // 8}").tobytes()
    file.PlanarConfiguration = 0
    file.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
