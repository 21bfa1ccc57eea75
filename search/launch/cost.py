"""What `--dry-run` reports: the plan, its work, and estimates of time and disk."""

import math
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import joblib
import numpy as np
import torch

from cdcls import hardware
from cdcls.data import Dataset, training_side
from cdcls.methods.base import Batch
from cdcls.model import Backbone, Encoder, build_model
from cdcls.settings import TrialSettings
from cdcls.training import Source, Trainer
from search.launch.plan import Plan
from search.record import Record
from search.runner.cluster import Cluster
from search.runner.fitness import Fitness
from search.runner.resources import Size, gpu_slots
from search.schedule.design import opening_trials
from search.schedule.forecast import Work, forecast, with_most_seeds

_MOST_PATCHES_A_SIDE = 28  # in the steps that are timed; larger images are calculated from those


class Speed(NamedTuple):
    trained: float  # images a second
    embedded: float
    checkpoint: float  # seconds

    def seconds(self, work: Work, share: Size, at_a_time: int) -> float:
        """Trials that share a GPU share its speed too. Checkpoints are written meanwhile, unless they take longer."""
        devices = math.ceil(at_a_time / gpu_slots(Size(0, 1), share.gpus)) if share.gpus else at_a_time
        computing = work.trained / self.trained + work.embedded / self.embedded
        return max(computing / devices, work.epochs * self.checkpoint / at_a_time)


def describe_plan(
    plan: Plan, previous: Record | None, cluster: Cluster | None, share: Size, at_a_time: int
) -> dict[str, Any]:
    head, stages, at_most = plan.head, forecast(plan.head), forecast(with_most_seeds(plan.head))
    trial = head.study.trial, plan.backbones[head.backbone(head.study.trial)], plan.source, share
    node = next(iter(cluster.fit_nodes()), None) if cluster else None
    device, speed = cluster.run(node, _time_steps, *trial) if cluster and node else _time_steps(*trial)

    def cost(work: Work) -> dict[str, float]:
        seconds = speed.seconds(work, share, at_a_time)
        return {"trainings": round(work.trainings), "image_passes": round(work.images), "seconds": seconds}

    return {
        "kind": head.kind,
        "study": head.study.model_dump(mode="json"),
        "source": head.source and head.source.model_dump(),
        "targets": {name: facts.model_dump() for name, facts in head.targets.items()},
        "opening": list(dict.fromkeys(wanted.name for wanted in opening_trials(head))),
        "rungs": head.study.rungs() if head.kind == "search" else [],
        "ended": sum(not trial.unfinished for trial in previous.trials) if previous else 0,
        "share": str(share),
        "at_a_time": at_a_time,
        "nodes": _nodes(cluster) if cluster else [],
        "speed": {"node": node and str(node), "device": device, **speed._asdict()},
        "stages": {name: cost(work) for name, work in stages.items()},
        "least": cost(sum(stages.values(), Work())),
        "most": cost(sum(at_most.values(), Work())),
        "disk": _disk(plan, at_most, at_a_time),
    }


def _nodes(cluster: Cluster) -> list[dict[str, Any]]:
    """`fit` is None for a node that was not checked, such as a head on which no trial has room."""
    described = []
    for node in sorted(cluster.nodes(), key=str):
        verdict = cluster.verdicts.get(node)
        fit = None if verdict is None else verdict.problem is None
        described.append({"name": str(node), **node.size._asdict(), "fit": fit, **(verdict or Fitness())._asdict()})
    return described


def _time_steps(settings: TrialSettings, backbone: Backbone, source: Dataset | None, share: Size) -> tuple[str, Speed]:
    """On the device and the threads that a trial gets on this machine."""
    device = hardware.pick_device(None if share.gpus else "cpu")
    torch.set_num_threads(min(math.ceil(share.cpus), joblib.cpu_count()))
    size, patch = settings.backbone.image_size, backbone.architecture.patch_size
    timed = min(size, patch * _MOST_PATCHES_A_SIDE)
    speed = _measure(settings.replace({"backbone.image_size": timed}), backbone, source, device)
    slower = _operations(backbone, size) / _operations(backbone, timed)
    return hardware.describe(device), Speed(speed.trained / slower, speed.embedded / slower, speed.checkpoint)


def _operations(backbone: Backbone, size: int) -> int:
    """In proportion to a block's: its linear layers, and attention."""
    tokens = (size // backbone.architecture.patch_size) ** 2 + 1
    return tokens * (12 * backbone.architecture.width + 2 * tokens)


def _measure(settings: TrialSettings, backbone: Backbone, source: Dataset | None, device: torch.device) -> Speed:
    """From a few steps on blank images. No cache is built for it."""
    settings = settings.replace({"train.augment": "exact", "train.objective": "classifier"})
    size = settings.backbone.image_size
    encoder = Encoder(build_model(backbone, settings).to(device), settings.train.precision)
    count = min(encoder.batch_size, settings.train.batch_size)
    blank = np.zeros((count if device.type == "cpu" else 8 * encoder.batch_size, size, size, 3), np.uint8)
    embedded = len(blank) / _seconds(lambda: encoder.features(blank))
    if source is None:
        return Speed(embedded / 2, embedded, 0)  # finetuning's backward pass has no weight gradients
    trainer = Trainer(backbone, settings.model_copy(update={"losses": {}, "methods": {}}), Source(source), device)
    zeros = torch.zeros(count, dtype=torch.long, device=device)
    batch = Batch(torch.zeros(count, 3, size, size, device=device), zeros, zeros)
    trained = count / _seconds(lambda: trainer.step(batch)["total"].item())
    with tempfile.TemporaryDirectory() as scratch:
        writing = _seconds(lambda: trainer.save_weights(Path(scratch, "weights")))
    return Speed(trained, embedded, 3 * writing)  # with Adam's two moments


def _seconds(step: Callable[[], object]) -> float:
    times = []
    for _ in range(3):  # the first also warms up
        started = time.perf_counter()
        step()
        times.append(time.perf_counter() - started)
    return min(times[1:])


def _disk(plan: Plan, stages: dict[str, Work], at_a_time: int) -> dict[str, int]:
    study, size = plan.head.study, plan.head.study.trial.backbone.image_size
    weights = max(sum(tensor.nbytes for tensor in backbone.tensors.values()) for backbone in plan.backbones.values())
    leaders = max(study.confirm.finalists, 3)
    kept = sum(min(work.trainings, leaders) if name == "search" else work.trainings for name, work in stages.items())
    # Until the end, each that may win also keeps Adam's two moments.
    kept += 2 * min(kept, leaders + study.confirm.finalists + 4) if plan.head.kind != "ablation" else 0
    running = 6 * at_a_time if kept else 0  # weights and Adam's two moments, of the last epoch and of the next
    pixels = sum(len(target.dataset) * size**2 for target in plan.targets.values())
    pixels += len(plan.source) * training_side(plan.source, size) ** 2 if plan.source else 0
    return {"study": round(weights * (len(plan.backbones) + kept + running + 1)), "cache": 3 * pixels}
