"""Whether this machine's NVIDIA GPUs can train, found by a real step on each.

The step runs in a process of its own, which takes its CUDA contexts with it when it ends, and may crash.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch
from torch.nn import functional as F

_REMEDIES = {  # by a part of PyTorch's message
    "not compiled with CUDA": "Install a build of PyTorch for CUDA.",
    "no NVIDIA driver": "Install a driver for CUDA {cuda}. A container needs NVIDIA's container toolkit on its host.",
    "too old": "Install a driver for CUDA {cuda}, or a build of PyTorch for the CUDA that this driver has.",
    "no kernel image": "Install a build of PyTorch for this GPU. Those for CUDA 12.6 still serve V100 and P100.",
}
_OTHERWISE = "Check the GPU with nvidia-smi, and that no other job holds it."


def gpu_problem() -> str | None:
    """Why this machine's GPUs cannot train and what to install, or None if they can."""
    if os.environ.get("CDCLS_DEVICE") == "cpu" or torch.backends.mps.is_available():
        return None
    ended = subprocess.run([sys.executable, "-P", __file__], capture_output=True, text=True, errors="replace")
    if ended.returncode == 0:
        return None
    return explained(ended.stdout.strip() or f"the step ended with status {ended.returncode}")


def explained(error: str) -> str:
    remedy = next((remedy for symptom, remedy in _REMEDIES.items() if symptom in error), _OTHERWISE)
    cause = error.partition("\n")[0].partition(". Please")[0].rstrip(".")
    return f"PyTorch {torch.__version__} cannot train on the GPU: {cause}. {remedy.format(cuda=torch.version.cuda)}"


def compiler_remark() -> str | None:
    """A note if this machine lacks what Triton needs to compile."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if compiler and Path(sysconfig.get_path("include"), "Python.h").exists():
        return None
    return "Long trainings will be slower, because torch.compile lacks a C compiler or Python's headers. Install both."


def takes_a_step(device: torch.device) -> bool:
    """Run the kinds of kernel that a ViT's training needs: PyTorch's own, cuDNN's and cuBLAS's."""
    images = torch.ones(2, 3, 16, 16, device=device)
    patches = torch.nn.Conv2d(3, 32, kernel_size=4, stride=4, device=device)
    tokens = patches(images).flatten(2).mT.unsqueeze(1).contiguous()
    loss = (F.scaled_dot_product_attention(tokens, tokens, tokens) @ tokens.mT).mean()
    loss.backward()
    torch.optim.AdamW(patches.parameters(), fused=True).step()
    return bool(patches.weight.isfinite().all())


if __name__ == "__main__":
    try:
        torch.cuda.init()
        for index in range(torch.cuda.device_count()):
            if not takes_a_step(torch.device("cuda", index)):
                raise FloatingPointError(f"a step on GPU {index} gave NaN")
    except Exception as error:
        print(error)
        sys.exit(1)
