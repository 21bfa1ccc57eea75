"""Files of tensors. We write safetensors, and read those or PyTorch's restricted pickles."""

import argparse
import errno
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from cdcls.errors import InputError
from cdcls.storage import atomic_write


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    with atomic_write(path) as draft:
        draft.touch()
        mode = draft.stat().st_mode
        plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        try:
            safetensors.torch.save_file(plain, draft, metadata)
        except safetensors.SafetensorError as error:
            code = re.search(r"os error (\d+)", str(error))
            raise OSError(int(code[1]) if code else errno.EIO, str(error), str(path)) from None
        draft.chmod(mode)  # safetensors may ignore the umask, and other nodes' users need to read this


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}
    except (safetensors.SafetensorError, FileNotFoundError) as error:
        raise InputError(f"{path} is missing or damaged ({error}). Copy or download it again.") from None


def read_checkpoint(path: Path) -> Any:
    """Whatever a checkpoint holds, without running any code from it."""
    if not path.is_file():
        raise InputError(f"{path} is missing. Copy or download it again.")
    with path.open("rb") as file:
        start = file.read(32)
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer. Run `git lfs pull` to get the weights.")
    if start[8:9] == b"{" or path.suffix == ".safetensors":
        return read_tensors(path)
    # DINO's and iBOT's full checkpoints keep their command line, and some scripts keep NumPy numbers.
    scalar: Any = np.float64(0).__reduce__()[0]
    harmless = [argparse.Namespace, np.dtype, scalar, (scalar, "numpy.core.multiarray.scalar")]
    harmless += [type(np.dtype(code)) for code in ("f4", "f8", "i4", "i8")]
    try:
        with torch.serialization.safe_globals(harmless):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged archive can raise anything
        if isinstance(error, pickle.UnpicklingError) and (asked := re.search(r"GLOBAL (\S+)", str(error))):
            raise InputError(
                f"{path} asks for {asked[1]}, which could run code. Save only its state dict, "
                "with torch.save or safetensors."
            ) from None
        raise InputError(f"{path} is not a whole PyTorch or safetensors file. Copy or download it again.") from None


def host_copies(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies on the CPU, of which no two share memory."""
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
