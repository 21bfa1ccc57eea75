"""How fast a trial's share of this machine is, from a few steps of each kind of work."""

import math
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import groupby, product
from pathlib import Path
from typing import NamedTuple

import joblib
import numpy as np
import torch

from cdcls import hardware
from cdcls.adapt.base import HEADS
from cdcls.data import Dataset
from cdcls.fewshot import Episodes
from cdcls.fewshot.evaluation import SMALL_POOL, PoolFeatures, combinations, predictions
from cdcls.methods.base import Batch
from cdcls.model import Backbone, Encoder, build_model
from cdcls.model.features import Piece, pieces_of
from cdcls.settings import TrialSettings
from cdcls.training import Source, Trainer
from search.record import Manifest
from search.runner.resources import ResourceBundle, gpu_slots
from search.schedule.forecast import Job, image_passes, pool_sizes
from search.study import Study

_SECONDS_A_REPORT = 0.15  # the system's own cost of an epoch or an evaluation
_MOST_TIMED_AT_ONCE = 2
_MOST_PATCHES_A_SIDE = 28  # in the steps that are timed; larger images are calculated from those


class Speed(NamedTuple):
    trained: float  # images a second
    embedded: float
    checkpoint: float  # seconds
    tuning: float = 0  # seconds to score all combinations on the selection images
    rung_tuning: float = 0  # and on a rung's
    scoring: float = 0  # and one combination

    def price(self, manifest: Manifest, share: ResourceBundle, at_a_time: int, job: Job) -> float:
        """A worker's seconds for the job.

        Trials that share a GPU share its speed too. Only a training's last checkpoint is waited for.
        """
        trained, embedded = image_passes(manifest, job)
        pixels = (job.trial.settings.backbone.image_size / manifest.study.trial.backbone.image_size) ** 2
        at_a_rung, at_the_end = (self.rung_tuning, self.tuning) if job.tunes else (self.scoring, self.scoring)
        computing = pixels * (trained / self.trained + embedded / self.embedded)
        computing += job.rungs * at_a_rung + job.scorings * at_the_end
        computing += (job.epochs + job.rungs + job.scorings) * _SECONDS_A_REPORT
        devices = math.ceil(at_a_time / gpu_slots(ResourceBundle(0, 1), share.gpus)) if share.gpus else at_a_time
        return computing * at_a_time / devices + min(job.count, job.epochs) * self.checkpoint


def measure_speed(
    manifest: Manifest, backbone: Backbone, source: Dataset | None, share: ResourceBundle, neighbours: int
) -> tuple[str, Speed]:
    """Time each kind of work on the device and the threads that a trial gets. The user's own code is not run.

    `neighbours` trials would share this machine's processor. They slow each other, so as many are timed at once.
    """
    study, device = manifest.study, hardware.pick_device(None if share.gpus else "cpu")
    torch.set_num_threads(min(math.ceil(share.cpus), joblib.cpu_count()))
    size, patch = study.trial.backbone.image_size, backbone.architecture.patch_size
    timed = min(size, patch * _MOST_PATCHES_A_SIDE)
    settings = study.trial.replace({"backbone.image_size": timed})
    copies = min(neighbours, _MOST_TIMED_AT_ONCE) if device.type == "cpu" else 1
    with ThreadPoolExecutor(copies) as threads:
        together = threading.Barrier(copies, timeout=600)
        timings = [threads.submit(_time_steps, settings, backbone, source, device, together) for _ in range(copies)]
    steps = Speed(*np.mean([timing.result() for timing in timings], axis=0).tolist())
    slower = _operations(backbone, size) / _operations(backbone, timed)

    time_pool = cache(partial(_time_tuning, study, backbone, device))

    def tuning(per_class: int | None) -> float:
        # Beyond a small pool, the time no longer depends on the number of images.
        return sum(time_pool(min(images, SMALL_POOL + 1)) for images in pool_sizes(manifest, "select", per_class))

    return hardware.describe(device), Speed(
        trained=steps.trained / slower,
        embedded=steps.embedded / slower,
        checkpoint=steps.checkpoint,
        tuning=tuning(None) if study.tune else 0,
        rung_tuning=tuning(study.search.rung_images) if study.tune and study.rungs() else 0,
        scoring=sum(
            _time_tuning(study.updated(tune={}), backbone, device, min(images, SMALL_POOL + 1))
            for images in pool_sizes(manifest, "select")
        ),
    )


def _operations(backbone: Backbone, size: int) -> int:
    """A number proportional to the operations of a block: its linear layers, and attention."""
    tokens = (size // backbone.architecture.patch_size) ** 2 + 1
    return tokens * (12 * backbone.architecture.width + 2 * tokens)


def _time_steps(
    settings: TrialSettings,
    backbone: Backbone,
    source: Dataset | None,
    device: torch.device,
    together: threading.Barrier,
) -> Speed:
    """Time a few training steps on blank images, which need no cache."""
    settings = settings.replace({"train.augment": "exact", "train.objective": "classifier", "unlabelled.weight": 0})
    size = settings.backbone.image_size
    encoder = Encoder(build_model(backbone, settings).to(device), settings.train.precision)
    count = min(encoder.batch_size, settings.train.batch_size)
    blank = np.zeros((count if device.type == "cpu" else 8 * encoder.batch_size, size, size, 3), np.uint8)
    together.wait()
    embedded = len(blank) / _seconds(lambda: encoder.features(blank))
    if source is None:
        return Speed(embedded / 2, embedded, 0)  # finetuning's backward pass has no weight gradients
    trainer = Trainer(backbone, settings.model_copy(update={"losses": {}, "methods": {}}), Source(source), device)
    zeros = torch.zeros(count, dtype=torch.long, device=device)
    batch = Batch(torch.zeros(count, 3, size, size, device=device), zeros, zeros)
    together.wait()
    trained = count / _seconds(lambda: trainer.step(batch)["total"].item())
    with tempfile.TemporaryDirectory() as scratch:
        writing = _seconds(lambda: trainer.save_weights(Path(scratch, "weights")))
    return Speed(trained, embedded, 3 * writing)  # with Adam's two moments


def _time_tuning(study: Study, backbone: Backbone, device: torch.device, images: int) -> float:
    """Time the tuning for one pool of so many images, from a few episodes on random features."""
    evaluation, depth, width = study.evaluation, backbone.architecture.depth, backbone.architecture.width
    heads = [name for name in study.tune.get("adapt.method", [study.trial.adapt.method]) if name in HEADS]
    grid = study.tune | {"adapt.method": heads or ["prototypes"], "adapt.cls": ["fix"], "cls.block": [1]}
    candidates = [each.settings for each in combinations(study.trial, grid, depth)]

    count, rng = min(evaluation.episodes, 32 if device.type == "cpu" else 1024), np.random.default_rng(0)
    draws = [
        Episodes(*(rng.integers(images, size=(count, evaluation.way, each)) for each in (shot, evaluation.queries)))
        for shot in evaluation.shots
    ]
    pieces: dict[Piece, torch.Tensor] = defaultdict(lambda: torch.randn(images, width, device=device))
    seconds = 0.0
    for features, group in groupby(sorted(candidates, key=lambda each: str(each.features)), lambda each: each.features):
        pooled = PoolFeatures([pieces[piece] for piece in pieces_of(features, depth, 1)])
        for settings, episodes in product(group, draws):
            # The first run also makes what the pool's later episodes share.
            first, again = _times(partial(predictions, pooled, episodes, settings.adapt), 2)
            seconds += first + again * (evaluation.episodes / count - 1)
    return seconds


def _seconds(step: Callable[[], object]) -> float:
    return min(_times(step, 3)[1:])  # the first also warms up


def _times(step: Callable[[], object], runs: int) -> list[float]:
    times = []
    for _ in range(runs):
        started = time.perf_counter()
        step()
        times.append(time.perf_counter() - started)
    return times
