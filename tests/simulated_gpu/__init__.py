"""Two simulated CUDA devices, so that the GPU's code path runs on any machine.

Tensors stay in the host's memory, and a label on their storage says where they count as being. The simulation refuses
what CUDA refuses: operands on different devices, and waiting for a result while a graph is recorded. A graph replays
the operators that it saw, and none of the Python around them. It shows nothing about kernels, streams, memory or speed.
It relies on private names of PyTorch, so it may need care when the pinned version changes.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from unittest.mock import patch

import torch

from cdcls import hardware
from cdcls.model import blocks
from tests.simulated_gpu import placement, runtime
from tests.simulated_gpu.operators import CheckedOperators, PlacedFactories


def ignore(*arguments, **options):
    pass


def cpu_autocast(device, precision):
    return torch.autocast("cpu", torch.bfloat16, enabled=hardware.resolve_precision(precision, device) == "bf16")


@contextmanager
def simulated_gpus():
    empty = torch.empty  # another thread pins the batches, and PyTorch's modes hold for one thread only
    replacements = [
        (torch.Tensor, placement.TENSOR_METHODS),
        (torch.cuda, runtime.CUDA_FUNCTIONS),
        (torch.cuda, dict.fromkeys(["_lazy_init", "synchronize", "empty_cache", "manual_seed_all", "Stream"], ignore)),
        (torch.cuda, {"reset_peak_memory_stats": ignore, "stream": lambda stream: nullcontext()}),
        (torch, {"compile": lambda function, **options: function}),
        (torch, {"empty": lambda *size, pin_memory=False, **options: empty(*size, **options)}),
        (torch.optim.Optimizer, {"_accelerator_graph_capture_health_check": ignore}),
        (torch.utils.checkpoint, {"_infer_device_type": lambda *tensors: "cpu"}),  # whose generator it saves
        (hardware, {"autocast": cpu_autocast}),
        (blocks, {"_gains_from_packing": lambda bf16: False}),  # a packed weight has no storage to label
    ]
    with ExitStack() as stack:
        for owner, attributes in replacements:
            stack.enter_context(patch.multiple(owner, create=True, **attributes))
        with PlacedFactories(), CheckedOperators():
            yield
