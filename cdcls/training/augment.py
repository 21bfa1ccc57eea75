"""Random resized crop, colour jitter and flip: drawn once, then applied per image or to a whole batch."""

from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageEnhance
from torch import Tensor
from torch.nn import functional as F

AREA, ASPECT, JITTER = (0.08, 1.0), (3 / 4, 4 / 3), 0.4


class Draws(NamedTuple):
    boxes: np.ndarray  # (B, 4) left, top, width, height in the original's pixels
    flips: np.ndarray  # (B,)
    factors: np.ndarray  # (B, 3) of brightness, contrast and saturation
    orders: np.ndarray  # (B, 3) the order in which those three apply


def draw(sizes: np.ndarray, rng: np.random.Generator) -> Draws:
    """The distribution of torchvision's RandomResizedCrop, ColorJitter and RandomHorizontalFlip."""
    count, width, height = len(sizes), sizes[:, :1], sizes[:, 1:]
    # Ten tries each; the first that fits wins, and the last resort is the largest central crop.
    area = width * height * rng.uniform(*AREA, (count, 10))
    aspect = np.exp(rng.uniform(np.log(ASPECT[0]), np.log(ASPECT[1]), (count, 10)))
    tries = np.rint(np.stack([np.sqrt(area * aspect), np.sqrt(area / aspect)], axis=-1))
    fits = ((tries > 0) & (tries <= sizes[:, None])).all(-1)
    found = fits.any(1, keepdims=True)
    largest = np.minimum(sizes, np.rint(np.hstack([height * ASPECT[1], width / ASPECT[0]])))
    extent = np.where(found, tries[np.arange(count), fits.argmax(1)], largest)
    corner = np.where(found, np.floor(rng.random((count, 2)) * (sizes - extent + 1)), (sizes - extent) // 2)
    return Draws(
        boxes=np.hstack([corner, extent]).astype(np.int64),
        flips=rng.random(count) < 0.5,
        factors=rng.uniform(1 - JITTER, 1 + JITTER, (count, 3)),
        orders=rng.random((count, 3)).argsort(1),
    )


def augment_image(image: Image.Image, draws: Draws, row: int, size: int) -> np.ndarray:
    """The exact path: (size, size, 3) uint8."""
    left, top, width, height = draws.boxes[row].tolist()
    image = image.crop((left, top, left + width, top + height)).resize((size, size), Image.Resampling.BILINEAR)
    for step in draws.orders[row]:
        enhancer = (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color)[step]
        image = enhancer(image).enhance(draws.factors[row, step])
    return np.asarray(image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if draws.flips[row] else image)


def coefficients(draws: Draws, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The draws as the numbers that `augment_batch` multiplies by.

    Geometry (B, 2, 2): centre and half-extent of the crop along x and y, where the image spans −1 to 1.
    Colour (B, 3, 3): each jitter step is a blend of the image, its grey version and its mean grey.
    """
    corner, extent = draws.boxes[:, :2] / sizes, draws.boxes[:, 2:] / sizes
    geometry = np.stack([2 * corner + extent - 1, extent], axis=1)
    geometry[draws.flips, 1, 0] *= -1
    factors = np.take_along_axis(draws.factors, draws.orders, axis=1)
    colour = np.stack([factors, *(np.where(draws.orders == order, 1 - factors, 0) for order in (2, 1))], axis=-1)
    return geometry.astype(np.float32), colour.astype(np.float32)


def augment_batch(images: Tensor, geometry: Tensor, colour: Tensor, size: int) -> Tensor:
    """The batched path: (B, 3, side, side) → (B, 3, size, size), both in [0, 1]."""
    steps = torch.linspace(1 / size - 1, 1 - 1 / size, size, device=images.device)
    inside = 1 - 1 / images.shape[-1]  # the outermost pixel centres; MPS has no border padding
    x, y = (geometry[:, 0, :, None] + geometry[:, 1, :, None] * steps).clamp(-inside, inside).unbind(1)
    grid = torch.stack(torch.broadcast_tensors(x[:, None, :], y[:, :, None]), dim=-1)
    images = F.grid_sample(images, grid, align_corners=False)
    for step in colour[..., None, None, None].unbind(1):
        own, of_grey, of_mean = step.unbind(1)
        grey = 0.299 * images[:, :1] + 0.587 * images[:, 1:2] + 0.114 * images[:, 2:]
        images = torch.addcmul(of_grey * grey + of_mean * grey.mean((2, 3), keepdim=True), images, own).clamp_(0, 1)
    return images


def restyle(content: Tensor, style: Tensor) -> Tensor:
    """The Fourier amplitude of `style` with the phase of `content`. Both are (B, 3, H, W) in [0, 1]."""
    spectrum = torch.polar(torch.fft.rfft2(style).abs(), torch.fft.rfft2(content).angle())
    return torch.fft.irfft2(spectrum, s=content.shape[-2:]).clamp(0, 1)
