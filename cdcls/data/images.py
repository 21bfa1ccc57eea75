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

ImageLike: TypeAlias = str | os.PathLike[str] | Image.Image | np.ndarray

RESIZE_RATIO = 1.15


def read_image(source: ImageLike, scale: Scale = IMAGE_BY_IMAGE) -> Image.Image:
    """A path, a PIL image, or an array of shape (height, width) or (height, width, channels)."""
    picture = _picture(source)
    return Image.fromarray(scale.eight_bits(picture)).convert("RGB") if isinstance(picture, np.ndarray) else picture


def several(images: Iterable[ImageLike]) -> Iterable[ImageLike]:
    if isinstance(images, str | os.PathLike) or not isinstance(images, Iterable):
        raise InputError(f"Expected a list of images, got {images!r}. Put a single image in a list.")
    return images


def measure_scale(sources: Iterable[ImageLike]) -> Scale:
    """The scale that these images would have as a dataset."""
    pictures = map_in_threads(lambda source: _picture(source, thumbnail=True), sources)
    return Scale.of(Levels.of(picture) for picture in pictures if isinstance(picture, np.ndarray))


def evaluation_view(image: Image.Image, size: int) -> np.ndarray:
    """Bilinear resize to a square of 1.15 × size, then a centre crop: (size, size, 3) uint8."""
    side = int(RESIZE_RATIO * size)
    margin = round((side - size) / 2)
    return square_view(image, side)[margin : margin + size, margin : margin + size]


def square_view(image: Image.Image, side: int) -> np.ndarray:
    return np.asarray(image.resize((side, side), Image.Resampling.BILINEAR))


CROPS = {"center": evaluation_view, "whole": square_view}


def _picture(source: ImageLike, *, thumbnail: bool = False) -> Picture:
    try:
        if isinstance(source, np.ndarray):
            return from_array(source)
        if isinstance(source, Image.Image):
            return from_pillow(source)
        return decode(read_bytes(source), thumbnail=thumbnail).picture
    except UnreadableImage as problem:
        name = source if isinstance(source, str | os.PathLike) else "An image"
        raise InputError(f"{name}: {problem}") from None
