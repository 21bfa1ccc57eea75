"""The simulated `torch.cuda`: the current device, waiting for results, and graphs."""

from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_leaves


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Graph:
    def __init__(self):
        self.calls = []  # an operator, its arguments and options, and the tensors that its results go to
        self.overwritten = []  # a tensor that was changed in place, and its value before

    def replay(self):
        with torch.no_grad(), torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            for operator, arguments, options, outputs in self.calls:
                results = tensors_in(operator(*arguments, **options))
                for output, result in zip(tensors_in(outputs), results, strict=True):
                    if output.data_ptr() != result.data_ptr():
                        output.copy_(result)


@dataclass
class State:
    device: int = 0
    recording: Graph | None = None
    sync_debug_mode: str = "default"
    memory_fraction: float = 1.0


state = State()


@contextmanager
def setting(name, value):
    before = getattr(state, name)
    setattr(state, name, value)
    try:
        yield
    finally:
        setattr(state, name, before)


@contextmanager
def recording(graph, **options):
    """CUDA runs nothing while it records. Here the operators do run, so their changes are undone."""
    with setting("recording", graph):
        yield
    with torch.no_grad(), torch._C._DisableTorchDispatch():
        for tensor, value in reversed(graph.overwritten):
            tensor.copy_(value)


def wait_for_device(cause):
    if state.recording:
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing: {cause}")
    if state.sync_debug_mode == "error":
        raise RuntimeError(f"called a synchronizing CUDA operation: {cause}")


def index_of(device):
    """The number of a CUDA device, or None for any other."""
    device = torch.device(device)
    if device.type != "cuda":
        return None
    return state.device if device.index is None else device.index


CUDA_FUNCTIONS = {
    "is_available": lambda: True,
    "device_count": lambda: 2,
    "device": lambda device: setting("device", index_of(device)),
    "get_device_name": lambda device=None: "simulated GPU",
    "is_bf16_supported": lambda **options: True,
    "mem_get_info": lambda: (2**40, 2**40),
    "memory_reserved": lambda: 2**30,
    "max_memory_allocated": lambda device=None: 0,
    "max_memory_reserved": lambda device=None: 2**30,
    "get_per_process_memory_fraction": lambda: state.memory_fraction,
    "set_per_process_memory_fraction": lambda fraction: setattr(state, "memory_fraction", fraction),
    "CUDAGraph": Graph,
    "graph": recording,
    "is_current_stream_capturing": lambda: False,
    "get_sync_debug_mode": lambda: state.sync_debug_mode,
    "set_sync_debug_mode": lambda mode: setattr(state, "sync_debug_mode", mode),
}
