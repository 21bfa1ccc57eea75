"""An image's texture, which stays the same in another light, and how well two textures match."""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image
from scipy.ndimage import gaussian_filter1d


class Grain(NamedTuple):
    """The size of the details that a texture keeps. Lengths are in pixels of a square of `side`."""

    side: int
    finest: float
    coarsest: float
    strongest: float  # details count most at about this multiple of the image's median contrast, and less beyond
    shift: int  # the most by which a copy may be moved
    turns: bool  # whether a copy may be mirrored, or turned by right angles
    margin: float  # of correlation, by which a copy stands out from the other neighbours


GRAINS = (
    # Parts of one kind share their outline and differ in their surface, so the fine grain plays edges down.
    Grain(side=64, finest=0.8, coarsest=1.5, strongest=0.7, shift=4, turns=False, margin=0.35),
    # Blurred or tiny images have no surface to compare, and a copy that is zoomed or tilted matches only coarsely.
    Grain(side=32, finest=0.5, coarsest=1.4, strongest=1.4, shift=3, turns=True, margin=0.4),
)
_LEAST_CONTRAST = 0.1  # grey levels: what is fainter comes from rounding


def texture(image: Image.Image, grain: Grain) -> np.ndarray:
    """(side, side) int8: a float image's details, each divided by the contrast around it."""
    grey = np.asarray(image.resize((grain.side, grain.side), Image.Resampling.BILINEAR))
    details = _blur(grey, grain.finest) - _blur(grey, grain.coarsest)
    contrast = np.sqrt(_blur(np.square(details), grain.coarsest))
    usual = np.median(contrast) + _LEAST_CONTRAST
    weighted = details / (contrast + usual / 2 + np.square(contrast / grain.strongest) / usual)
    return np.rint(64 * weighted).clip(-127, 127).astype(np.int8)


def blurred(fine: np.ndarray) -> np.ndarray:
    """A fine texture as a short vector that a small shift hardly changes, to look up candidates by."""
    return _blur(fine.astype(np.float32), 2)[1::3, 1::3].ravel()


def matches(one: np.ndarray, others: np.ndarray, grain: Grain) -> np.ndarray:
    """(K,) the correlations of a texture with K others, each at its best shift and turn."""
    inner = slice(grain.shift, -grain.shift)
    middles = others[None, :, inner, inner]
    if grain.turns:
        middles = np.concatenate([middles, middles[..., ::-1]])
        middles = np.concatenate([np.rot90(middles, turns, (2, 3)) for turns in range(4)])
    size = middles[0, 0].size
    shifted = sliding_window_view(one.astype(np.float32), middles.shape[2:]).reshape(-1, size)
    flat = middles.reshape(-1, size).astype(np.float32)
    best = (shifted @ flat.T).max(0).reshape(-1, len(others)).max(0)
    lengths = np.linalg.norm(shifted[len(shifted) // 2]) * np.linalg.norm(flat[: len(others)], axis=1)
    return best / np.maximum(lengths, 1)


def _blur(square: np.ndarray, sigma: float) -> np.ndarray:
    """A Gaussian blur. At this size, two matrix products are several times as fast as a filter."""
    kernel = _kernel(len(square), sigma)
    return kernel @ square @ kernel.T


@cache
def _kernel(side: int, sigma: float) -> np.ndarray:
    return gaussian_filter1d(np.eye(side, dtype=np.float32), sigma, axis=0)
