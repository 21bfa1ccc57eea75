"""A training step as a CUDA graph. Launching its thousand kernels takes longer than a fast GPU needs to run them."""

import logging
import os
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import TypeAlias

import torch
from torch import Tensor

from cdcls import hardware
from cdcls.model import ClsViT

log = logging.getLogger(__name__)

Work: TypeAlias = Callable[..., dict[str, Tensor]]  # leaves gradients on the parameters, and returns the losses

STEPS_WORTH_COMPILING = 2_000


def can_use_cuda_graphs(device: torch.device) -> bool:
    return device.type == "cuda" and os.environ.get("CDCLS_CUDA_GRAPHS") != "0"


class CudaGraphStep:
    """Records the work on its first batch, and replays that for each batch of the same size.

    The work must draw no random numbers, and must launch the same kernels whatever its inputs hold.
    """

    def __init__(self, model: ClsViT, parameters: Iterable[Tensor], steps: int) -> None:
        self.model, self.parameters = model, list(parameters)
        self.compiles = steps >= STEPS_WORTH_COMPILING
        self.graph: torch.cuda.CUDAGraph | None = None
        self.inputs: list[Tensor | None] = []

    def __call__(self, work: Work, *inputs: Tensor | None) -> dict[str, Tensor]:
        if not self.inputs:
            self.inputs = [each if each is None else each.clone() for each in inputs]
            self._record(work)
        if self.graph is None or _shapes(inputs) != _shapes(self.inputs):
            return work(*inputs)
        for recorded, given in zip(self.inputs, inputs, strict=True):
            if recorded is not None and given is not None:
                recorded.copy_(given)
        self.graph.replay()
        for parameter, gradient in zip(self.parameters, self.gradients, strict=True):
            parameter.grad = gradient
        return {name: loss.clone() for name, loss in self.losses.items()}

    def _record(self, work: Work) -> None:
        torch.cuda.empty_cache()
        try:
            self._warm_up(work)
        except Exception as error:  # the compiler needs Triton and a C compiler, and has no common type of error
            if not self.compiles or hardware.is_out_of_memory(error):
                raise
            log.warning("torch.compile failed, so training goes on without it: %s", str(error).partition("\n")[0])
            self.compiles = False
            self._warm_up(work)
        # A graph keeps its memory to itself. Evaluation and an epoch's last batch may need as much again.
        if torch.cuda.mem_get_info()[0] < torch.cuda.memory_reserved():
            return
        graph = torch.cuda.CUDAGraph()
        # "thread_local" lets another thread pin the next batch meanwhile.
        recording = torch.cuda.graph(graph, stream=_stream(), capture_error_mode="thread_local")
        try:
            with self.model.compiled_blocks(self.compiles), recording:
                self.losses = work(*self.inputs)
        except RuntimeError as error:  # the text is kept, so that running out of memory is still recognised
            raise RuntimeError(f"Recording a CUDA graph failed. CDCLS_CUDA_GRAPHS=0 does without: {error}") from error
        self.graph, self.gradients = graph, [parameter.grad for parameter in self.parameters]

    def _warm_up(self, work: Work) -> None:
        """Run the work before recording it. What is compiled, tuned or allocated on first use cannot be recorded."""
        torch.cuda.synchronize()
        try:
            with self.model.compiled_blocks(self.compiles), torch.cuda.stream(_stream()):
                work(*self.inputs)
        finally:
            torch.cuda.synchronize()
            for parameter in self.parameters:
                parameter.grad = None


def _shapes(tensors: Sequence[Tensor | None]) -> list[torch.Size]:
    return [tensor.shape for tensor in tensors if tensor is not None]


@cache
def _stream() -> torch.cuda.Stream:
    """The one stream for all trials of a worker. cuBLAS never frees a stream's workspace."""
    return torch.cuda.Stream()
