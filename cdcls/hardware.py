"""The device: choosing it and its precision, copying batches to it, and telling when its memory has run out."""

import ctypes
import gc
import os
import platform
from functools import cache
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from cdcls.errors import InputError
from cdcls.settings import Precision


def pick_device(name: str | None = None) -> torch.device:
    """The device that is named here or in CDCLS_DEVICE, or else the fastest."""
    name = name or os.environ.get("CDCLS_DEVICE")
    present = ["cuda"] if torch.cuda.is_available() else ["mps"] if torch.backends.mps.is_available() else []
    present.append("cpu")
    if not name:
        return torch.device(present[0])
    if name not in [*present, *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]:
        raise InputError(f"The device {name!r} is not available here. Choose from: {', '.join(present)}.")
    return torch.device(name)


def has_bf16(device: torch.device) -> bool:
    """Whether bf16 runs in hardware. Emulated, it is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    return bool({"avx512_bf16", "amx_bf16", "bf16"} & set(_cpu_info().split()))


@cache
def has_amx() -> bool:
    """Whether the processor has Intel's matrix units."""
    return "amx_bf16" in _cpu_info().split()


def is_amd_cpu() -> bool:
    return "AuthenticAMD" in _cpu_info()


def resolve_precision(precision: Precision, device: torch.device) -> Literal["fp32", "bf16"]:
    """`auto` is bf16 where the hardware has it, since that moves a score less than another seed does."""
    if precision == "auto":
        return "bf16" if has_bf16(device) else "fp32"
    return precision


def autocast(device: torch.device, precision: Precision) -> torch.autocast:
    enabled = resolve_precision(precision, device) == "bf16"
    return torch.autocast(device.type, dtype=torch.bfloat16, enabled=enabled)


def rows_for(device: torch.device, pixels: np.ndarray, rows: np.ndarray) -> Tensor:
    """`pixels[rows]` on the host, in memory that `send` can copy to a GPU without waiting for it."""
    taken = torch.empty(len(rows), *pixels.shape[1:], dtype=torch.uint8, pin_memory=device.type == "cuda")
    np.take(pixels, rows, axis=0, out=taken.numpy(), mode="clip")  # "raise" would copy twice
    return taken


def send(tensor: Tensor, device: torch.device) -> Tensor:
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def take_share_of_gpu(share: float) -> None:
    """Hand back what earlier work has left on the GPU, and keep this process within a share of its memory."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.9 * share if 0 < share < 1 else 1.0)  # the rest is for CUDA's context


def spare_gpu_memory() -> float:
    """The bytes that this process can still take: what the card has free, within its share."""
    free, total = torch.cuda.mem_get_info()
    return min(free, torch.cuda.get_per_process_memory_fraction() * total - torch.cuda.memory_reserved())


def is_out_of_memory(error: BaseException) -> bool:
    phrases = ("out of memory", "can't allocate memory", "ALLOC_FAILED")  # only CUDA's allocator has a type for it
    return isinstance(error, MemoryError) or any(phrase in str(error) for phrase in phrases)


def keep_freed_memory() -> None:
    """Have glibc reuse the memory of freed tensors. By default it hands it back, and each step faults it in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)  # the most that it allows


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    names = [line.partition(":")[2].strip() for line in _cpu_info().splitlines() if "model name" in line]
    return f"{names[0] if names else platform.machine()} ({device.type})"


def _cpu_info() -> str:
    path = Path("/proc/cpuinfo")
    return path.read_text().partition("\n\n")[0] if path.exists() else ""
