"""Writing a training's checkpoints: about once a minute, while the next epochs run."""

import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

from torch import Tensor

from cdcls.model.tensors import host_copies, write_tensors
from cdcls.training import Trainer
from search.record import EpochResult
from search.record.copies import evict, publish
from search.schedule.jobs import Trained

INTERVAL = 60.0  # seconds from the start of one checkpoint to that of the next, at the least
SMALL = 2**20  # bytes of learnt weights. A smaller checkpoint costs no more than a report, so each epoch has one


class Checkpoints:
    """Writes checkpoints on a thread. An epoch is reported only once all files up to its own are whole."""

    def __init__(self, folder: Path, attempt: str) -> None:
        self.folder, self.attempt = folder, attempt
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._reports: list[Trained] = []
        self._started = time.monotonic()

    def after_epoch(self, trainer: Trainer) -> None:
        """Begin a checkpoint if one is due and the last is written."""
        if not self._writing and (_is_small(trainer) or time.monotonic() >= self._started + INTERVAL):
            self.start(trainer, with_optimizer=True)
        else:
            self._report(trainer)

    def start(self, trainer: Trainer, *, with_optimizer: bool) -> Path:
        """Begin to write the trainer's state, and return where the weights will be."""
        report = self._report(trainer)
        report.weights = f"{self.attempt}/weights-{trainer.epoch}.safetensors"
        files = {report.weights: host_copies(trainer.state())}
        if with_optimizer:
            report.optimizer = f"{self.attempt}/optimizer-{trainer.epoch}.safetensors"
            files[report.optimizer] = host_copies(trainer.optimizer_state())
        self._writing, self._started = self._thread.submit(self._write, files), time.monotonic()
        if _is_small(trainer):
            wait([self._writing])
        return self.folder / report.weights

    def finished(self) -> Iterator[Trained]:
        """The reports that have not been given yet, unless files are being written."""
        if not self._writing or self._writing.done():
            yield from self.finish()

    def finish(self) -> Iterator[Trained]:
        """Wait for the files, and give the reports that have not been given yet."""
        writing, reports = self._writing, self._reports
        self._writing, self._reports = None, []
        if writing:
            writing.result()
        yield from reports

    def _report(self, trainer: Trainer) -> Trained:
        point = EpochResult(losses=trainer.epoch_losses, time=time.time())
        self._reports.append(Trained(epoch=trainer.epoch, point=point, images=trainer.epoch_images))
        return self._reports[-1]

    def _write(self, files: dict[str, dict[str, Tensor]]) -> None:
        evict(self.folder / "attempts")
        for name, tensors in files.items():
            write_tensors(self.folder / name, tensors)
            publish(self.folder / name)


def _is_small(trainer: Trainer) -> bool:
    groups = trainer.optimizer.param_groups
    return sum(each.nbytes for group in groups for each in group["params"] if each.requires_grad) < SMALL
