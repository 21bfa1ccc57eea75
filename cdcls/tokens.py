"""Random tokens that depend on a seed alone."""

import zlib

import numpy as np
import torch
from torch import Tensor


def random_tokens(count: int, width: int, std: float, seed: int, purpose: str) -> Tensor:
    """(count, width) normal tokens, the same on every device. Each purpose has a stream of its own."""
    generator = np.random.default_rng([seed, zlib.crc32(purpose.encode())])
    return torch.from_numpy(generator.normal(0, std, (count, width))).float()
