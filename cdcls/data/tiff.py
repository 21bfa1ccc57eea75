"""TIFF files: which page holds the image, and its pixels where they have more than eight bits."""

import io
import logging
from itertools import islice
from typing import Any

import numpy as np
from PIL import Image
from tifffile import EXTRASAMPLE, PHOTOMETRIC, TiffFile

from cdcls.data.decoding import UnreadableImage, check_pixels
from cdcls.data.scale import opacity

_COLOUR_BANDS = {PHOTOMETRIC.MINISWHITE: 1, PHOTOMETRIC.MINISBLACK: 1, PHOTOMETRIC.RGB: 3}

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # its remarks on odd tags name no file


def main_page(raw: bytes) -> Any:
    """The page that holds the image. Pages that are marked as its overviews or masks do not count."""
    pages = TiffFile(io.BytesIO(raw)).pages
    first = pages.first
    full = list(islice((page for page in pages if not page.aspage().is_reduced and not page.aspage().is_mask), 2))
    page = full[0].aspage() if full else first
    if len(full) > 1 or page.imagedepth > 1:
        raise UnreadableImage("this TIFF has several pages; save one RGB or grey image per file")
    if not full and first.subifds:
        raise UnreadableImage("this is a camera's raw file, or another TIFF that opens on a preview; convert it to PNG")
    if page.samplesperpixel > 4 or EXTRASAMPLE.UNSPECIFIED in page.extrasamples:
        raise _multi_band(page)
    check_pixels(page.imagewidth * page.imagelength)
    return page


def is_deep(page: Any) -> bool:
    return np.max(page.bitspersample) > 8


def deep_pixels(page: Any) -> np.ndarray:
    """A page as grey, RGB, or either with an alpha band after it. Black is the lowest value."""
    if not all(page.databytecounts) and not page.is_tiled:  # tifffile would fill the strips with zeros
        raise ValueError("a part of the image is missing")
    values = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # (planes, height, width, samples)
    values = np.concatenate(values, axis=-1)
    if page.photometric == PHOTOMETRIC.PALETTE:
        return page.colormap.T[values[..., 0]]
    if page.photometric == PHOTOMETRIC.SEPARATED and values.dtype == np.uint16 and values.shape[2] == 4:
        inks = Image.frombytes("CMYK", values.shape[1::-1], (values >> 8).astype(np.uint8).tobytes())
        return np.asarray(inks.convert("RGB"))
    if page.photometric not in _COLOUR_BANDS or values.dtype.kind not in "iuf":
        raise UnreadableImage("this TIFF has more than 8 bits, but is neither grey, RGB nor CMYK; convert it to RGB")
    bands = _COLOUR_BANDS[page.photometric]
    if values.shape[2] not in (bands, bands + 1):
        raise _multi_band(page)

    if values.dtype.kind == "f":
        values = values.astype(np.float32)
    colour = values[..., :bands]
    if EXTRASAMPLE.ASSOCALPHA in page.extrasamples:  # the colour is stored multiplied by the opacity
        divided = colour / np.maximum(opacity(values[..., bands:]), 1e-6)
        colour[:] = divided if values.dtype.kind == "f" else np.rint(divided).clip(max=np.iinfo(values.dtype).max)
    if page.tags.valueof("PhotometricInterpretation") == PHOTOMETRIC.MINISWHITE:  # also the default of a missing tag
        black = {"u": 2**page.bitspersample - 1, "i": -1, "f": 1}[values.dtype.kind]
        colour[:] = black - colour
    return values


def _multi_band(page: Any) -> UnreadableImage:
    return UnreadableImage(f"this is a multi-band TIFF ({page.samplesperpixel} bands); use an RGB copy of the images")
