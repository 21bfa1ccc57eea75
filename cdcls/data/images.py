"""One image → 8-bit RGB, upright, and the square that a model sees of it."""

import os
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np
from PIL import Image

from cdcls.data.cache import map_in_threads
from cdcls.data.decoding import Picture, UnreadableImage, decode, from_array, from_pillow, read_bytes
from cdcls.data.scale import IMAGE_BY_IMAGE, Levels, Scale
from cdcls.errors import InputError

ImageLike: TypeAlias = str | os.PathLike[str] | bytes | Image.Image | np.ndarray

RESIZE_RATIO = 1.15


def read_image(source: ImageLike, scale: Scale = IMAGE_BY_IMAGE) -> Image.Image:
    """A path, a file's bytes, a PIL image, or an array of shape (height, width) or (height, width, channels)."""
    if isinstance(source, np.ndarray) and source.dtype.kind == "f":
        source = _suited_to(scale, source)
    picture = _picture(source)
    return Image.fromarray(scale.eight_bits(picture)).convert("RGB") if isinstance(picture, np.ndarray) else picture


def is_one_image(given: object) -> bool:
    """Whether this is a single image, as against a list or a stack of them."""
    if isinstance(given, np.ndarray) and given.dtype.kind in "iuf":
        return given.ndim == 2 or given.shape[2:] in ((1,), (3,), (4,))
    return isinstance(given, str | os.PathLike | bytes | Image.Image)


def several(images: Iterable[ImageLike]) -> Iterable[ImageLike]:
    if is_one_image(images) or not isinstance(images, Iterable):
        shown = f"one array of shape {images.shape}" if isinstance(images, np.ndarray) else f"{images!r:.200}"
        raise InputError(f"Expected a list of images, got {shown}. Put a single image in a list.")
    return images


def measure_scale(sources: Iterable[ImageLike]) -> Scale:
    """The scale that these images would have as a dataset."""

    def picture_of(source: ImageLike) -> Picture:
        return _picture(_as_eight_bits(source) if isinstance(source, np.ndarray) else source, thumbnail=True)

    pictures = map_in_threads(picture_of, sources)
    return Scale.of(Levels.of(picture) for picture in pictures if isinstance(picture, np.ndarray))


def evaluation_view(image: Image.Image, size: int) -> np.ndarray:
    """Bilinear resize to a square of 1.15 × size, then a centre crop: (size, size, 3) uint8."""
    side = int(RESIZE_RATIO * size)
    margin = round((side - size) / 2)
    return square_view(image, side)[margin : margin + size, margin : margin + size]


def square_view(image: Image.Image, side: int) -> np.ndarray:
    return np.asarray(image.resize((side, side), Image.Resampling.BILINEAR))


CROPS = {"center": evaluation_view, "whole": square_view}


def _suited_to(scale: Scale, floats: np.ndarray) -> np.ndarray:
    """An array of floats as the scale should read it. Raises where it would give another image than was meant."""
    if span := scale.spans.get("float"):
        if span[1] <= 1 and np.nanmedian(floats) > 2:
            raise InputError(
                f"An image has values up to {np.nanmax(floats):g}, but this model reads floats from {span[0]:g} to "
                f"{span[1]:g}. Scale it to that range, or give it as uint8."
            )
        return floats
    if floats.shape[2:] == (3,) and (floats < 0).any():
        raise InputError(
            f"A colour image has values down to {np.nanmin(floats):.3g}, as after normalising. "
            "Give it as uint8, or as floats within 0..1 or 0..255."
        )
    return _as_eight_bits(floats)


def _as_eight_bits(array: np.ndarray) -> np.ndarray:
    """Floats in 0..1 or 0..255 that stand for 8-bit pixels, as uint8. Other arrays, such as depth maps, stay."""
    if array.dtype.kind != "f" or not array.size:
        return array
    levels = array.astype(np.float32) * (255 if array.max() <= 1 else 1)
    if not (levels.min() >= 0 and levels.max() <= 255):
        return array
    is_colour = array.shape[2:] in ((3,), (4,)) and levels.max() >= 2
    if is_colour or np.allclose(levels, np.rint(levels), rtol=0, atol=0.001):
        return np.rint(levels).astype(np.uint8)
    return array


def _picture(source: ImageLike, *, thumbnail: bool = False) -> Picture:
    try:
        if isinstance(source, np.ndarray):
            return from_array(source)
        if isinstance(source, Image.Image):
            return from_pillow(source)
        if not isinstance(source, str | os.PathLike | bytes):
            raise UnreadableImage(f"got a {type(source).__name__}; give a path, bytes, a PIL image or a NumPy array")
        return decode(source if isinstance(source, bytes) else read_bytes(source), thumbnail=thumbnail)
    except UnreadableImage as problem:
        name = source if isinstance(source, str | os.PathLike) else "An image"
        raise InputError(f"{name}: {problem}") from None
