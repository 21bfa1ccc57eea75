"""Writing an epoch's checkpoint while the next epoch runs."""

import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

from torch import Tensor

from cdcls.model import write_tensors
from cdcls.model.tensors import host_copies
from cdcls.training import Trainer
from search.record import EpochResult
from search.schedule.jobs import Trained

LARGE = 2**24  # bytes; a smaller checkpoint is written too soon to be worth a late report


class Checkpoints:
    """Writes checkpoints on a thread. An epoch is reported only once its files are whole."""

    def __init__(self, folder: Path, attempt: str) -> None:
        self.folder, self.attempt = folder, attempt
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[Trained] | None = None

    def start(self, trainer: Trainer, *, with_optimizer: bool) -> Path:
        """Begin to write the trainer's state, and return where the weights will be."""
        weights = f"{self.attempt}/weights-{trainer.epoch}.safetensors"
        files, optimizer = {weights: host_copies(trainer.state())}, None
        if with_optimizer:
            optimizer = f"{self.attempt}/optimizer-{trainer.epoch}.safetensors"
            files[optimizer] = host_copies(trainer.optimizer_state())
        point = EpochResult(losses=trainer.epoch_losses, time=time.time())
        report = Trained(
            epoch=trainer.epoch, point=point, weights=weights, optimizer=optimizer, images=trainer.epoch_images
        )
        self._writing = self._thread.submit(self._write, files, report)
        if sum(tensor.nbytes for tensor in files[weights].values()) < LARGE:
            wait([self._writing])
        return self.folder / weights

    def finished(self) -> Iterator[Trained]:
        """The last epoch's report, if it has not been given yet and its files are written."""
        if self._writing and self._writing.done():
            yield from self.finish()

    def finish(self) -> Iterator[Trained]:
        """Wait for the files, and give the last epoch's report if it has not been given yet."""
        writing, self._writing = self._writing, None
        if writing:
            yield writing.result()

    def _write(self, files: dict[str, dict[str, Tensor]], report: Trained) -> Trained:
        for name, tensors in files.items():
            write_tensors(self.folder / name, tensors)
        return report
