"""How fast this device multiplies matrices, and how much of that a ViT needs."""

import time
from functools import partial

import torch
from torch.nn import functional as F

from cdcls import hardware
from cdcls.model.blocks import Linear, packed_weights


@torch.no_grad()
def matrix_peak(device, precision):
    """Operations a second: the best of several square products, by PyTorch's way and by ours."""
    dtype, best = torch.bfloat16 if precision == "bf16" else torch.float32, 0
    sides, repeats = ([512, 1024], 5) if device.type == "cpu" else ([4096, 8192], 10)
    for side in sides:
        layer = Linear(side, side, bias=False, device=device, dtype=dtype)
        matrix = torch.randn_like(layer.weight)
        with hardware.autocast(device, precision), packed_weights(layer, side):
            for multiply in [partial(F.linear, weight=layer.weight), layer] * 10:
                started = time.perf_counter()
                for _ in range(repeats):
                    result = multiply(matrix)
                result[0, 0].item()  # waits for a GPU
                best = max(best, 2 * side**3 * repeats / (time.perf_counter() - started))
    return best


def image_operations(architecture, image_size):
    """In the matrix products of one image's forward pass through a stock ViT. Training has three times as many."""
    width, patches = architecture.width, (image_size // architecture.patch_size) ** 2
    tokens = patches + 1 + architecture.registers
    mlp = architecture.mlp_width * (1.5 if architecture.activation == "swiglu" else 2)
    block = tokens * width * (4 * width + mlp + 2 * tokens)
    return 2 * (architecture.depth * block + patches * width * 3 * architecture.patch_size**2)
