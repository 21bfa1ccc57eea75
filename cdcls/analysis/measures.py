"""Linear CKA over channels, a low-pass filter, and the cosines between a token and the patches."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from cdcls.model import ClsViT


def channel_cka(first: Tensor, second: Tensor) -> float:
    """Linear CKA of two samples (images, channels), with the channels as the examples.

    Each sample enters through its (channels, channels) Gram matrix, so the order of its images is irrelevant.
    """
    centred = (sample.cpu().double() - sample.cpu().double().mean(1, keepdim=True) for sample in (first, second))
    one, other = (sample.T @ sample for sample in centred)
    return float((one * other).sum() / (one.norm() * other.norm()))


def low_pass(images: Tensor, radius: float) -> Tensor:
    """Keep the frequencies within a circle. At `radius` 1 it reaches the spectrum's corners, and keeps all."""
    rows, columns = (torch.fft.fftfreq(side, device=images.device) for side in images.shape[-2:])
    kept = torch.hypot(rows[:, None], columns) <= radius * math.sqrt(0.5) + 1e-6
    return torch.fft.ifft2(torch.fft.fft2(images) * kept).real


@torch.no_grad()
def similarity_maps(model: ClsViT, images: Tensor, tokens: Tensor) -> Tensor:
    """(B, rows, columns): the cosine of `tokens`, (D,) or (B, D), with each patch's embedding at the input."""
    cosines = F.cosine_similarity(model.vit.patch_embed(images), tokens.to(images.device)[..., None, :], dim=-1)
    return cosines.unflatten(1, (math.isqrt(cosines.shape[1]), -1)).cpu()
