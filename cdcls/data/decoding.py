"""An image file's bytes → upright pixels: 8-bit RGB, or an array where the file holds more than eight bits."""

import io
import os
import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import PIL
from PIL import Image, ImageOps, TiffImagePlugin

Picture: TypeAlias = Image.Image | np.ndarray

# Part of the caches' keys. Raise the number when the same file would give other pixels or another scan.
DECODER = (3, PIL.__version__)
MAX_PIXELS = 175_000_000
MAX_FILE_BYTES = 2**30

_TOO_LARGE = f"the image has more than {MAX_PIXELS:,} pixels; scale it down"
_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP", "GIF", "PPM", "AVIF")
_READABLE = ".jpg .jpeg .jpe .jfif .png .tif .tiff .bmp .webp .gif .pgm .ppm .avif .heic .heif .dcm .dicom"
_UNREADABLE = ".jp2 .dng .cr2 .nef"  # listed too, so that they are reported and not passed over in silence
IMAGE_SUFFIXES = {*_READABLE.split(), *_UNREADABLE.split()}

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is the limit


class UnreadableImage(Exception):
    """The message says what is wrong with the file, without naming it."""


class Decoded(NamedTuple):
    picture: Picture
    size: tuple[int, int]  # upright, and in full also for a thumbnail
    format: str


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    try:
        if not os.path.isfile(path):
            raise UnreadableImage("the file is missing")
        if os.path.getsize(path) > MAX_FILE_BYTES:
            raise UnreadableImage("the file is larger than 1 GiB; scale the image down")
        return Path(path).read_bytes()
    except OSError as error:
        raise UnreadableImage(f"the file cannot be read ({error.strerror})") from None


def decode(raw: bytes, *, thumbnail: bool = False) -> Decoded:
    """Decode an image file. With `thumbnail`, a JPEG is read whole but at an eighth of its size, to check it."""
    if not raw:
        raise UnreadableImage("the file is empty")
    if raw.startswith(b"version https://git-lfs"):
        raise UnreadableImage("this is a Git LFS pointer; run `git lfs pull` to get the image")
    try:
        return _with_pillow(raw, thumbnail)
    except (UnreadableImage, MemoryError):
        raise
    except Image.UnidentifiedImageError:
        return _without_pillow(raw)
    except Image.DecompressionBombError:
        raise UnreadableImage(_TOO_LARGE) from None
    except Exception as error:  # Pillow's decoders raise many types on damaged input
        raise UnreadableImage(f"the file is truncated or damaged ({error})") from None


def from_pillow(image: Image.Image) -> Picture:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        return np.asarray(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def from_array(array: np.ndarray) -> Picture:
    array = array[..., 0] if array.shape[2:] == (1,) else array
    if array.ndim > 1 and array.size:
        if array.dtype == np.uint8 and array.shape[2:] in ((), (3,), (4,)):
            return from_pillow(Image.fromarray(array))
        if array.dtype.kind in "iuf" and array.shape[2:] in ((), (3,)):
            return array
    raise UnreadableImage(f"the array has shape {array.shape} and type {array.dtype}; give uint8 (height, width, 3)")


def _size(picture: Picture) -> tuple[int, int]:
    return picture.size if isinstance(picture, Image.Image) else (picture.shape[1], picture.shape[0])


def _check_pixels(count: int) -> None:
    if count > MAX_PIXELS:
        raise UnreadableImage(_TOO_LARGE)


def _with_pillow(raw: bytes, thumbnail: bool) -> Decoded:
    _check_tiff(raw)
    image = Image.open(io.BytesIO(raw), formats=_FORMATS)
    width, height = image.size
    _check_pixels(width * height)
    if image.format == "TIFF" and getattr(image, "is_animated", False):
        raise UnreadableImage("this TIFF has several pages or bands; save one RGB or grey image per file")
    if thumbnail:
        image.draft(None, (32, 32))
    low_byte_tiles = _low_byte_tiles(image)
    image.load()
    picture = from_pillow(image)
    size = (width, height) if _size(picture) == image.size else (height, width)
    if low_byte_tiles:
        again = Image.open(io.BytesIO(raw), formats=_FORMATS)
        again.tile = low_byte_tiles
        picture = np.asarray(picture, np.uint16) << 8 | np.asarray(from_pillow(again))
    return Decoded(picture, size, str(image.format))


def _low_byte_tiles(image: Any) -> list[Any]:
    """Of 16-bit colour Pillow keeps the high bytes. Told the other byte order, it keeps the low ones."""
    other = {"RGB;16B": "RGB;16L", "RGB;16L": "RGB;16B", "RGB;16N": "RGB;16B"}
    if image.format not in ("PNG", "TIFF") or image.has_transparency_data:
        return []
    if image.format == "PNG":
        return [tile._replace(args=other[tile.args]) for tile in image.tile if tile.args in other]
    return [tile._replace(args=(other[tile.args[0]], *tile.args[1:])) for tile in image.tile if tile.args[0] in other]


def _check_tiff(raw: bytes) -> None:
    """Pillow would call these unidentified, or drop their extra bands."""
    if raw[:4] not in (b"II*\0", b"MM\0*"):
        return
    tags, stream = TiffImagePlugin.ImageFileDirectory_v2(raw[:8]), io.BytesIO(raw)
    stream.seek(tags.next)
    tags.load(stream)
    bands = tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1)
    if bands > 4 or 0 in tags.get(TiffImagePlugin.EXTRASAMPLES, ()):
        raise UnreadableImage(f"this is a multi-band TIFF ({bands} bands); use an RGB copy of the images")
    bits = max(tags.get(TiffImagePlugin.BITSPERSAMPLE, [1]))
    if 3 in tags.get(TiffImagePlugin.SAMPLEFORMAT, ()) and (bands, bits) != (1, 32):
        raise UnreadableImage(
            f"a TIFF of {bands} × {bits}-bit floats is not read; convert it to 32-bit grey, or to 8 or 16 bits"
        )


def _without_pillow(raw: bytes) -> Decoded:
    if raw.startswith(b"\x93NUMPY"):  # as the cache keeps the images of an .npz file
        name, read = "NumPy", _numpy
    elif raw[128:132] == b"DICM":
        name, read = "DICOM", _dicom
    elif re.match(rb"ftyp(he[iv][cxms]|m[is]f1)", raw[4:12]):
        name, read = "HEIC", _heic
    else:
        raise UnreadableImage("this is not a whole JPEG, PNG, TIFF, BMP, WebP or AVIF image; convert another format")
    try:
        picture = read(io.BytesIO(raw))
        return Decoded(picture, _size(picture), name)
    except ModuleNotFoundError as error:
        remedy = f"convert it to PNG, or run `pip install {str(error.name).replace('_', '-')}`"
        raise UnreadableImage(f"{name} is not read without the `formats` extra; {remedy}") from None
    except (UnreadableImage, MemoryError):
        raise
    except Exception as error:  # as with Pillow
        reason = " ".join(str(error).split())[:200]
        raise UnreadableImage(f"this {name} file is not read ({reason}); convert it to PNG") from None


def _numpy(stream: io.BytesIO) -> Picture:
    return from_array(np.load(stream, allow_pickle=False))


def _heic(stream: io.BytesIO) -> Picture:
    import pillow_heif

    file = pillow_heif.open_heif(stream)
    _check_pixels(file.size[0] * file.size[1])
    return from_pillow(file.to_pillow())


def _dicom(stream: io.BytesIO) -> Picture:
    """In the modality's own units, such as Hounsfield's, with the dense tissue bright. No window is applied."""
    import pydicom.pixels

    file = pydicom.dcmread(stream)
    if (frames := int(file.get("NumberOfFrames") or 1)) > 1:
        raise UnreadableImage(f"this DICOM file has {frames} frames; convert each to a PNG")
    _check_pixels(file.get("Rows", 0) * file.get("Columns", 0))
    values = file.pixel_array
    if file.PhotometricInterpretation == "PALETTE COLOR":
        return from_array(pydicom.pixels.apply_color_lut(values, file))
    if file.PhotometricInterpretation == "MONOCHROME1":
        values = (-1 if file.PixelRepresentation else 2**file.BitsStored - 1) - values
    if values.dtype == np.uint8:
        return from_array(values)
    # Always floats, so that files with and without a rescaling share one scale.
    return from_array(pydicom.pixels.apply_modality_lut(values, file).astype(np.float32))
