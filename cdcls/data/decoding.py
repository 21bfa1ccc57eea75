"""An image file's bytes → upright pixels: 8-bit RGB, or an array where the file holds more than eight bits."""

import io
import os
import re
import stat
import warnings
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import PIL
from PIL import ExifTags, Image

from cdcls.data.scale import DicomPixels, Window

# The error for an image that cannot be read, and the limit on an image's size.

MAX_PIXELS = 175_000_000
TOO_LARGE = f"the image has more than {MAX_PIXELS:,} pixels; scale it down"


class UnreadableImage(Exception):
    """The message says what is wrong with the file and what to do, without naming it."""


def check_pixels(count: int) -> None:
    if count > MAX_PIXELS:
        raise UnreadableImage(TOO_LARGE)


Picture: TypeAlias = Image.Image | np.ndarray  # an array is grey (H, W), RGB (H, W, 3) or RGBA (H, W, 4)

# Part of the caches' keys. Raise the number when the same file would give other pixels or another scan.
DECODER = (5, PIL.__version__)
MAX_FILE_BYTES = 2**30

_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP", "GIF", "PPM", "AVIF")
_READABLE = ".jpg .jpeg .jpe .jfif .png .tif .tiff .bmp .webp .gif .pgm .ppm .avif .heic .heif .dcm .dicom"
_UNREADABLE = ".jp2 .dng .cr2 .nef"  # listed too, so that they are reported and not passed over in silence
IMAGE_SUFFIXES = {*_READABLE.split(), *_UNREADABLE.split()}

_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_DEEP_COLOUR_PNG = (b"\x10\x02", b"\x10\x04", b"\x10\x06")  # the header's bit depth and colour type
# EXIF orientation → what makes the image upright
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is the limit
warnings.filterwarnings("ignore", category=UserWarning, module="PIL.TiffImagePlugin")  # about damaged EXIF tags


class Decoded(NamedTuple):
    picture: Picture
    size: tuple[int, int]  # upright, and in full also for a thumbnail
    format: str


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise UnreadableImage("this is a folder or a device; give an image file")
        if status.st_size > MAX_FILE_BYTES:
            raise UnreadableImage("the file is larger than 1 GiB; scale the image down")
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except (FileNotFoundError, ValueError):  # a path with a zero byte is a ValueError
        raise UnreadableImage("the file is missing; check the path") from None
    except OSError as error:
        raise UnreadableImage(f"the file cannot be read ({error.strerror}); check its disk and permissions") from None


def decode(raw: bytes, *, thumbnail: bool = False) -> Decoded:
    """Decode an image file. With `thumbnail`, a JPEG is read whole but at an eighth of its size, to check it."""
    if not raw:
        raise UnreadableImage("the file is empty; copy it again")
    if raw.startswith(b"version https://git-lfs"):
        raise UnreadableImage("this is a Git LFS pointer; run `git lfs pull` to get the image")
    if is_dicom(raw):  # first, because its preamble may be a TIFF header
        return _without_pillow(raw)
    try:
        return _tiff(raw) if raw.startswith(_TIFF_STARTS) else _with_pillow(raw, thumbnail=thumbnail)
    except (UnreadableImage, MemoryError):
        raise
    except Image.UnidentifiedImageError:
        return _without_pillow(raw)
    except Image.DecompressionBombError:
        raise UnreadableImage(TOO_LARGE) from None
    except ModuleNotFoundError as error:
        raise UnreadableImage(f"the package that reads it is missing; run `pip install {error.name}`") from None
    except Exception as error:  # the decoders raise many types on damaged input
        raise UnreadableImage(f"the file is truncated or damaged ({error}); copy or save it again") from None


def from_pillow(image: Image.Image) -> Picture:
    image.load()
    # ImageOps.exif_transpose would write all the tags again, which fails if any one of them is damaged.
    if (turn := _TURNS.get(_orientation(image))) is not None:
        image = image.transpose(turn)
        # Without its EXIF and XMP data, the image is not turned again when it is read a second time.
        image.info = {key: value for key, value in image.info.items() if key == "transparency"}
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


def _orientation(image: Image.Image) -> Any:
    try:
        return image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # damaged EXIF data raise many types, and do the pixels no harm
        return None


def _with_pillow(raw: bytes, *, thumbnail: bool = False, page: int = 0) -> Decoded:
    image = Image.open(io.BytesIO(raw), formats=_FORMATS)
    if page:
        image.seek(page)
    width, height = image.size
    check_pixels(width * height)
    if thumbnail:
        image.draft(None, (32, 32))
    image.load()
    if image.format == "PNG" and raw[24:26] in _DEEP_COLOUR_PNG:  # of which Pillow keeps only the high bytes
        import imagecodecs

        picture = _from_bands(imagecodecs.png_decode(raw), _orientation(image))
    else:
        picture = from_pillow(image)
    size = (width, height) if _size(picture) == image.size else (height, width)
    return Decoded(picture, size, str(image.format))


def _tiff(raw: bytes) -> Decoded:
    """A TIFF file. Pillow misreads many of those that have more than eight bits, so tifffile reads them."""
    from cdcls.data import tiff

    page = tiff.main_page(raw)
    if not tiff.is_deep(page):
        return _with_pillow(raw, page=page.index)
    picture = _from_bands(tiff.deep_pixels(page), page.tags.valueof("Orientation"))
    return Decoded(picture, _size(picture), "TIFF")


def _from_bands(values: np.ndarray, orientation: Any) -> Picture:
    """The upright picture of an array whose bands are grey or RGB, and then perhaps alpha."""
    if orientation in (5, 6, 7, 8):
        values = values.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        values = values[:, ::-1]
    if orientation in (3, 4, 7, 8):
        values = values[::-1]
    if values.shape[2] == 2:
        values = values[..., [0, 0, 0, 1]]
    return values if values.shape[2] == 4 else from_array(values)


def _without_pillow(raw: bytes) -> Decoded:
    if is_dicom(raw):
        name, read = "DICOM", _dicom
    elif raw.startswith(b"\x93NUMPY"):  # as the cache keeps the images of an .npz file
        name, read = "NumPy", _numpy
    elif re.match(rb"ftyp(he[iv][cxms]|m[is]f1)", raw[4:12]):
        name, read = "HEIC", _heic
    else:
        raise UnreadableImage("this is not a whole JPEG, PNG, TIFF, BMP, WebP or AVIF image; convert it to PNG")
    try:
        picture = read(raw)
        return Decoded(picture, _size(picture), name)
    except ModuleNotFoundError as error:
        remedy = f"convert it to PNG, or run `pip install {str(error.name).replace('_', '-')}`"
        raise UnreadableImage(f"{name} is not read without the `formats` extra; {remedy}") from None
    except (UnreadableImage, MemoryError):
        raise
    except Exception as error:  # as with Pillow
        reason = " ".join(str(error).split())[:200]
        raise UnreadableImage(f"this {name} file is not read ({reason}); convert it to PNG") from None


def _dicom(raw: bytes) -> Picture:
    return from_array(dicom_pixels(raw))


def _numpy(raw: bytes) -> Picture:
    return from_array(np.load(io.BytesIO(raw), allow_pickle=False))


def _heic(raw: bytes) -> Picture:
    import pillow_heif

    file = pillow_heif.open_heif(io.BytesIO(raw))
    check_pixels(file.size[0] * file.size[1])
    return from_pillow(file.to_pillow())


# Single-frame DICOM files. They need pydicom, of the `formats` extra.

HEADER_BYTES = 132


def is_dicom(start: bytes) -> bool:
    return start[128:HEADER_BYTES] == b"DICM"


def patient_of(raw: bytes) -> str | None:
    """The patient's id in an image file, if it is a DICOM file that has one."""
    if not is_dicom(raw):
        return None

    import pydicom

    return str(pydicom.dcmread(io.BytesIO(raw), specific_tags=["PatientID"]).get("PatientID") or "").strip() or None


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
    rescaled = pydicom.pixels.apply_modality_lut(values, file).astype(np.float32).view(DicomPixels)
    if file.get("Modality") not in ("CT", "PT") and not file.PixelRepresentation and np.array_equal(rescaled, values):
        rescaled.bits = file.BitsStored
    if file.PhotometricInterpretation == "MONOCHROME2":
        rescaled.window = _window(file)
    return rescaled


def _window(file: Any) -> Window | None:
    """The first of a file's windows."""
    try:
        center, width = (float(np.ravel(file.get(tag))[0]) for tag in ("WindowCenter", "WindowWidth"))
    except (TypeError, ValueError):  # it is absent or damaged, which does the pixels no harm
        return None
    return center - width / 2, center + width / 2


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
