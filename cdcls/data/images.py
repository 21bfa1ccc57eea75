"""One image file → 8-bit RGB, upright."""

import io
import os
import warnings
from pathlib import Path
from typing import TypeAlias

import numpy as np
from PIL import Image, ImageOps, TiffImagePlugin

from cdcls.errors import InputError

ImageLike: TypeAlias = str | os.PathLike[str] | Image.Image | np.ndarray

MAX_PIXELS = 175_000_000
MAX_FILE_BYTES = 2**30
RESIZE_RATIO = 1.15
SIXTEEN_BIT_RULE = "scaled from the fewest of 8, 10, 12 or 16 bits that hold the image's brightest pixel"

_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP", "GIF", "PPM")
_READABLE = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".bmp", ".webp", ".gif", ".pgm", ".ppm"}
# Listed too, so that they are reported and not passed over in silence.
_UNREADABLE = {".heic", ".heif", ".avif", ".dcm", ".jp2", ".dng", ".cr2", ".nef"}
IMAGE_SUFFIXES = _READABLE | _UNREADABLE

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is the limit


class UnreadableImage(Exception):
    """The message says what is wrong with the file, without naming it."""


def read_image(source: ImageLike) -> Image.Image:
    """A path, a PIL image, or an integer array of shape (height, width) or (height, width, channels)."""
    try:
        if isinstance(source, np.ndarray):
            source = _from_array(source)
        if isinstance(source, Image.Image):
            return _to_rgb(source)
        return decode(read_bytes(source))
    except UnreadableImage as problem:
        name = source if isinstance(source, str | os.PathLike) else "An image"
        raise InputError(f"{name}: {problem}") from None


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    try:
        if not os.path.isfile(path):
            raise UnreadableImage("the file is missing")
        if os.path.getsize(path) > MAX_FILE_BYTES:
            raise UnreadableImage("the file is larger than 1 GiB; scale the image down")
        return Path(path).read_bytes()
    except OSError as error:
        raise UnreadableImage(f"the file cannot be read ({error.strerror})") from None


def decode(raw: bytes, *, thumbnail: bool = False) -> Image.Image:
    """With `thumbnail`, a JPEG is read to its end but at an eighth of its size, which is enough to check it.

    The result's `info` has the full upright `size`, and `bits` if the file has more than eight.
    """
    if not raw:
        raise UnreadableImage("the file is empty")
    if raw.startswith(b"version https://git-lfs"):
        raise UnreadableImage("this is a Git LFS pointer; run `git lfs pull` to get the image")
    try:
        _refuse_many_bands(raw)
        image = Image.open(io.BytesIO(raw), formats=_FORMATS)
        width, height = image.size
        if width * height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if image.format == "TIFF" and getattr(image, "is_animated", False):
            raise UnreadableImage("this TIFF has several pages or bands; save one RGB or grey image per file")
        if thumbnail:
            image.draft(None, (1, 1))
        image.load()
        upright = _to_rgb(image)
    except UnreadableImage:
        raise
    except Image.DecompressionBombError:
        raise UnreadableImage(f"the image has more than {MAX_PIXELS:,} pixels; scale it down") from None
    except Image.UnidentifiedImageError:
        raise UnreadableImage("this is not a whole JPEG, PNG, TIFF, BMP or WebP image") from None
    except Exception as error:  # Pillow's decoders raise many types on damaged input
        raise UnreadableImage(f"the file is truncated or damaged ({error})") from None
    upright.info["size"] = (width, height) if upright.size == image.size else (height, width)
    return upright


def evaluation_view(image: Image.Image, size: int) -> np.ndarray:
    """Bilinear resize to a square of 1.15 × size, then a centre crop: (size, size, 3) uint8."""
    side = int(RESIZE_RATIO * size)
    margin = round((side - size) / 2)
    return square_view(image, side)[margin : margin + size, margin : margin + size]


def square_view(image: Image.Image, side: int) -> np.ndarray:
    return np.asarray(image.resize((side, side), Image.Resampling.BILINEAR))


CROPS = {"center": evaluation_view, "whole": square_view}


def _from_array(array: np.ndarray) -> Image.Image:
    colour = array.ndim == 3 and array.shape[2] in (3, 4) and array.dtype == np.uint8
    grey = (array.ndim == 2 or array.shape[2:] == (1,)) and array.dtype in (np.uint8, np.uint16)
    if not (colour or grey):
        raise UnreadableImage(
            f"the array has shape {array.shape} and type {array.dtype}; give uint8 (height, width, 3)"
        )
    return Image.fromarray(array if colour else array.reshape(array.shape[:2]))


def _to_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() >= 2**16:
            raise UnreadableImage("its pixels are not unsigned integers of up to 16 bits; save it as a PNG")
        bits = next(bits for bits in (8, 10, 12, 16) if int(values.max()) < 2**bits)
        image = Image.fromarray(np.rint(values * np.float32(255 / (2**bits - 1))).astype(np.uint8))
        image.info["bits"] = bits
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _refuse_many_bands(raw: bytes) -> None:
    """Pillow would call such a TIFF unidentified, or drop its extra bands."""
    if raw[:4] not in (b"II*\0", b"MM\0*"):
        return
    tags, stream = TiffImagePlugin.ImageFileDirectory_v2(raw[:8]), io.BytesIO(raw)
    stream.seek(tags.next)
    tags.load(stream)
    bands = tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1)
    if bands > 4 or 0 in tags.get(TiffImagePlugin.EXTRASAMPLES, ()):
        raise UnreadableImage(f"this is a multi-band TIFF ({bands} bands); use an RGB copy of the images")
