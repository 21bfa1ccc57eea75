"""A training step as a CUDA graph. Launching its thousand kernels takes longer than a fast GPU needs to run them."""

import logging
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from cdcls import hardware
from cdcls.errors import WrongReturnError
from cdcls.methods.base import Hooks
from cdcls.model import ClsViT

log = logging.getLogger(__name__)

Work: TypeAlias = Callable[..., dict[str, Tensor]]  # leaves gradients on the parameters, and returns the losses

STEPS_WORTH_COMPILING = 2_000  # on a GPU. A CPU is never compiled for: it gains 10%, for over a minute a shape


def can_use_cuda_graphs(device: torch.device) -> bool:
    return device.type == "cuda" and os.environ.get("CDCLS_CUDA_GRAPHS") != "0"


class CudaGraphStep:
    """Records the work on its first batch, and replays that for each batch of the same size.

    The work must draw no random numbers, and must launch the same kernels whatever its inputs hold. Without room for
    a graph, it still runs with compiled blocks.
    """

    has_broken_a_recording = False  # in this process, which is then not safe to use for another trial

    def __init__(self, model: ClsViT, parameters: Iterable[Tensor], steps: int, user_methods: Sequence[Hooks]) -> None:
        self.model, self.parameters = model, list(parameters)
        self.user_code = " or ".join(method._key for method in user_methods)
        states = (tensor for method in user_methods for tensor in method.state().values())
        self.buffers = [tensor for tensor in states if not isinstance(tensor, nn.Parameter)]
        # A parametrized layer has a class of its own, so every block would be compiled anew.
        self.compiles = steps >= STEPS_WORTH_COMPILING and not any(map(is_parametrized, model.modules()))
        self.recordable = True
        self.forget()

    def forget(self) -> None:
        """Record anew at the next step."""
        self.graph: torch.cuda.CUDAGraph | None = None
        self.inputs: list[Tensor | None] = []
        self.losses: dict[str, Tensor] = {}
        self.gradients: list[Tensor | None] = []

    def give_up_graph(self) -> None:
        """Go on without one, to free its memory."""
        log.warning(
            "The GPU has no room for a CUDA graph, so this trial trains without one, which is slower. Lower "
            "train.batch_size, or give a trial more of the GPU with resources.gpus."
        )
        self.recordable, self.graph, self.losses, self.gradients = False, None, {}, []

    def __call__(self, work: Work, *inputs: Tensor | None) -> dict[str, Tensor]:
        with torch.cuda.device(self.model.device):  # a graph records only the kernels of the current device
            return self._step(work, inputs)

    def _step(self, work: Work, inputs: Sequence[Tensor | None]) -> dict[str, Tensor]:
        if not self.inputs:
            self.inputs = [each if each is None else each.clone() for each in inputs]
            self._record(work)
        if _shapes(inputs) != _shapes(self.inputs):
            return work(*inputs)
        if self.graph is None:
            with self.model.compiled_blocks(self.compiles):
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
            log.warning(
                "torch.compile failed (%s), so training goes on more slowly without it. Check that Triton, a C "
                "compiler and Python's headers are installed.",
                str(error).partition("\n")[0],
            )
            self.compiles = False
            self._warm_up(work)
        if not self.recordable:
            return
        if self.user_code and self._waits_for_the_gpu(work):
            self.recordable = False
            log.warning(
                "%s says that it is replayable, but it waits for the GPU, as an `if` on a tensor or `.item()` does. "
                "This trial trains without a CUDA graph, which is slower. Remove that wait, or remove its "
                "`replayable`.",
                self.user_code,
            )
            return
        # A graph keeps its memory to itself. Evaluation and an epoch's last batch may need as much again.
        if hardware.spare_gpu_memory() < torch.cuda.memory_reserved():
            self.give_up_graph()
            return
        graph = torch.cuda.CUDAGraph()
        # "thread_local" lets another thread pin the next batch meanwhile.
        recording = torch.cuda.graph(graph, stream=_stream(self.model.device), capture_error_mode="thread_local")
        try:
            with self.model.compiled_blocks(self.compiles), recording:
                self.losses = work(*self.inputs)
        except RuntimeError as error:  # the text is kept, so that running out of memory is still recognised
            CudaGraphStep.has_broken_a_recording |= not hardware.is_out_of_memory(error)
            if self.user_code and not hardware.is_out_of_memory(error):
                first_line = str(error).partition("\n")[0]
                raise WrongReturnError(
                    f"{self.user_code} cannot be recorded as a CUDA graph ({first_line}). Remove its `replayable`."
                ) from None
            raise RuntimeError(
                "Recording a CUDA graph failed. To train without one, set the environment variable "
                f"CDCLS_CUDA_GRAPHS=0. The error was: {error}"
            ) from error
        self.graph, self.gradients = graph, [parameter.grad for parameter in self.parameters]

    def _waits_for_the_gpu(self, work: Work) -> bool:
        """Whether the work would break a recording. A broken one can leave the process unable to use the GPU."""

        def strict(*inputs: Tensor | None) -> dict[str, Tensor]:
            before = torch.cuda.get_sync_debug_mode()
            with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
                torch.cuda.set_sync_debug_mode("error")
                try:
                    return work(*inputs)
                finally:
                    torch.cuda.set_sync_debug_mode(before)

        try:
            self._warm_up(strict)
        except RuntimeError as error:
            if "synchronizing" in str(error):
                return True
            raise
        return False

    def _warm_up(self, work: Work) -> None:
        """Run the work before recording it. What is compiled, tuned or allocated on first use cannot be recorded."""
        kept = [buffer.clone() for buffer in self.buffers]
        torch.cuda.synchronize()
        try:
            with self.model.compiled_blocks(self.compiles), torch.cuda.stream(_stream(self.model.device)):
                work(*self.inputs)
        finally:
            torch.cuda.synchronize()
            for parameter in self.parameters:
                parameter.grad = None
            for buffer, value in zip(self.buffers, kept, strict=True):  # a running mean must not count this pass
                buffer.copy_(value)


def _shapes(tensors: Sequence[Tensor | None]) -> list[torch.Size]:
    return [tensor.shape for tensor in tensors if tensor is not None]


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """A device's one stream for all trials of a worker. cuBLAS never frees a stream's workspace."""
    return torch.cuda.Stream(device)
