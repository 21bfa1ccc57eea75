"""An image file's bytes → upright pixels: 8-bit RGB, or an array where the file holds more than eight bits."""

import io
import logging
import os
import re
import stat
import warnings
from itertools import islice
from typing import Any, TypeAlias

import numpy as np
import PIL
from PIL import ExifTags, Image

from cdcls.data.scale import DicomPixels, Window, opacity

Picture: TypeAlias = Image.Image | np.ndarray  # an array is grey (H, W), RGB (H, W, 3) or RGBA (H, W, 4)

# Part of the caches' keys. Raise the number when the same file would give other pixels or another scan.
DECODER = (5, PIL.__version__)
MAX_FILE_BYTES = 2**30
MAX_PIXELS = 175_000_000
HEADER_BYTES = 132  # enough to tell a DICOM file

_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP", "GIF", "PPM", "AVIF")
_READABLE = ".jpg .jpeg .jpe .jfif .png .tif .tiff .bmp .webp .gif .pgm .ppm .avif .heic .heif .dcm .dicom"
_UNREADABLE = ".jp2 .dng .cr2 .nef"  # listed too, so that they are reported and not passed over in silence
IMAGE_SUFFIXES = {*_READABLE.split(), *_UNREADABLE.split()}

_TOO_LARGE = f"the image has more than {MAX_PIXELS:,} pixels; scale it down"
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
logging.getLogger("tifffile").addHandler(logging.NullHandler())  # its remarks on odd tags name no file


class UnreadableImage(Exception):
    """The message says what is wrong with the file and what to do, without naming it."""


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


def decode(raw: bytes, *, thumbnail: bool = False) -> Picture:
    """Decode an image file. With `thumbnail`, a JPEG comes at down to an eighth of its size, which is faster."""
    if not raw:
        raise UnreadableImage("the file is empty; copy it again")
    if raw.startswith(b"version https://git-lfs"):
        raise UnreadableImage("this is a Git LFS pointer; run `git lfs pull` to get the image")
    try:
        if is_dicom(raw):  # first, because its preamble may be a TIFF header
            return from_array(_dicom_pixels(raw))
        if raw.startswith(_TIFF_STARTS):
            return _tiff(raw)
        if raw.startswith(b"\x93NUMPY"):  # as the cache keeps the images of an .npz file
            return from_array(np.load(io.BytesIO(raw), allow_pickle=False))
        if re.match(rb"ftyp(he[iv][cxms]|m[is]f1)", raw[4:12]) and b"avi" not in raw[:64]:  # AVIF may start so too
            return _heic(raw)
        return _with_pillow(raw, thumbnail=thumbnail)
    except (UnreadableImage, MemoryError):
        raise
    except Image.UnidentifiedImageError:
        problem = "this is not a whole JPEG, PNG, TIFF, BMP, WebP or AVIF image; convert it to PNG"
    except Image.DecompressionBombError:
        problem = _TOO_LARGE
    except ModuleNotFoundError as error:
        problem = f"the package that reads it is missing; run `pip install {str(error.name).replace('_', '-')}`"
    except Exception as error:  # the decoders raise many types on damaged input
        reason = " ".join(str(error).split())[:200]
        problem = f"the file is truncated, damaged or unusual ({reason}); copy it again, or convert it to PNG"
    raise UnreadableImage(problem)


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


def _check_pixels(count: int) -> None:
    if count > MAX_PIXELS:
        raise UnreadableImage(_TOO_LARGE)


def _orientation(image: Image.Image) -> Any:
    try:
        return image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # damaged EXIF data raise many types, and do the pixels no harm
        return None


def _with_pillow(raw: bytes, *, thumbnail: bool = False, page: int = 0) -> Picture:
    image = Image.open(io.BytesIO(raw), formats=_FORMATS)
    if page:
        image.seek(page)
    _check_pixels(image.width * image.height)
    if thumbnail:
        image.draft(None, (32, 32))
    image.load()
    if image.format == "PNG" and raw[24:26] in _DEEP_COLOUR_PNG:  # of which Pillow keeps only the high bytes
        import imagecodecs

        return _from_bands(imagecodecs.png_decode(raw), _orientation(image))
    return from_pillow(image)


def _tiff(raw: bytes) -> Picture:
    """The one page that is not marked as an overview or a mask. Pillow misreads many of more than eight bits."""
    from tifffile import EXTRASAMPLE, PHOTOMETRIC, TiffFile

    pages: Any = TiffFile(io.BytesIO(raw)).pages
    full = list(islice((page for page in pages if not page.aspage().is_reduced and not page.aspage().is_mask), 2))
    page = full[0].aspage() if full else pages.first
    if len(full) > 1 or page.imagedepth > 1:
        raise UnreadableImage("this TIFF has several pages; save one RGB or grey image per file")
    if not full and page.subifds:
        raise UnreadableImage("this is a camera's raw file, or another TIFF that opens on a preview; convert it to PNG")
    if page.samplesperpixel > 4 or EXTRASAMPLE.UNSPECIFIED in page.extrasamples:
        raise UnreadableImage(f"this is a multi-band TIFF ({page.samplesperpixel} bands); use an RGB copy of it")
    _check_pixels(page.imagewidth * page.imagelength)
    if np.max(page.bitspersample) <= 8:
        return _with_pillow(raw, page=page.index)

    if not all(page.databytecounts) and not page.is_tiled:  # tifffile would fill the strips with zeros
        raise ValueError("a part of the image is missing")
    values = np.concatenate(page.asarray(squeeze=False, maxworkers=1)[:, 0], axis=-1)  # its planes, side by side
    bands = {PHOTOMETRIC.MINISWHITE: 1, PHOTOMETRIC.MINISBLACK: 1, PHOTOMETRIC.RGB: 3}.get(page.photometric)
    if not bands or values.shape[2] not in (bands, bands + 1) or values.dtype.kind not in "iuf":
        raise UnreadableImage("this TIFF has more than 8 bits, but is neither grey nor RGB; convert it to RGB")
    if EXTRASAMPLE.ASSOCALPHA in page.extrasamples and opacity(values[..., -1]).min() < 1:
        raise UnreadableImage("this TIFF has more than 8 bits and premultiplied transparency; convert it to PNG")
    if values.dtype.kind == "f":
        values = values.astype(np.float32)
    if page.tags.valueof("PhotometricInterpretation") == PHOTOMETRIC.MINISWHITE:  # also the default of a missing tag
        black = {"u": 2**page.bitspersample - 1, "i": -1, "f": 1}[values.dtype.kind]
        values[..., 0] = black - values[..., 0]
    return _from_bands(values, page.tags.valueof("Orientation"))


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


def _heic(raw: bytes) -> Picture:
    import pillow_heif

    file = pillow_heif.open_heif(io.BytesIO(raw))
    _check_pixels(file.size[0] * file.size[1])
    return from_pillow(file.to_pillow())


def is_dicom(start: bytes) -> bool:
    return start[128:HEADER_BYTES] == b"DICM"


def patient_of(raw: bytes) -> str | None:
    """The patient's id in an image file, if it is a DICOM file that has one."""
    if not is_dicom(raw):
        return None

    import pydicom

    return str(pydicom.dcmread(io.BytesIO(raw), specific_tags=["PatientID"]).get("PatientID") or "").strip() or None


def _dicom_pixels(raw: bytes) -> np.ndarray:
    """The pixels in the modality's own units, such as Hounsfield's, with dense tissue bright. No window is applied."""
    import pydicom.pixels

    file = pydicom.dcmread(io.BytesIO(raw))
    if "Rows" not in file:
        raise UnreadableImage("this DICOM file holds no image, or is cut short; leave it out, or copy it again")
    if (frames := int(file.get("NumberOfFrames") or 1)) > 1:
        raise UnreadableImage(f"this DICOM file has {frames} frames; convert each to a PNG")
    _check_pixels(file.Rows * file.Columns)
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
