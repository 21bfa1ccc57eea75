"""What a study will cost: on this machine, on a cluster, or on GPUs that are not here."""

import math
import re
from functools import partial
from pathlib import Path
from typing import Any

from joblib.externals import loky

from cdcls.data import DataSpec, open_dataset, training_side
from cdcls.data.public_sets import benchmark_set
from cdcls.errors import InputError, counted
from cdcls.plugins import use_imports
from cdcls.settings import Part
from search.kinds import KINDS, StudyKind, kind_of
from search.labels import axis_text, duration_text, params_text, seeds_text, value_text
from search.launch.checks import settings_to_check
from search.launch.datasets import is_missing, refuse_missing_data
from search.launch.plan import Plan
from search.launch.speed import Speed, measure_speed
from search.record import DatasetInfo, Manifest, Record
from search.record.manifest import backbone_key
from search.runner.cluster import Cluster
from search.runner.node_check import NodeCheck
from search.runner.resources import ResourceBundle, slots
from search.schedule.checkpoints import LEADERS
from search.schedule.forecast import Job, before_the_start, duration, image_passes, remaining_jobs
from search.study import Study

START_AND_END_SECONDS = 50  # for imports, Ray's start, the report and MLflow


def describe_plan(
    plan: Plan, previous: Record | None, cluster: Cluster | None, share: ResourceBundle, at_a_time: int
) -> dict[str, Any]:
    node, device, speed = _speed(plan, cluster, share, at_a_time)
    weights = max(sum(tensor.nbytes for tensor in backbone.tensors.values()) for backbone in plan.backbones.values())
    side = training_side(plan.data.source, plan.manifest.study.trial.backbone.image_size) if plan.data.source else 0
    return describe_costs(plan.manifest, speed, share, at_a_time) | {
        "ended": sum(not trial.unfinished for trial in previous.trials) if previous else 0,
        "nodes": _nodes(cluster) if cluster else [],
        "speed": {"node": node, "device": device, **speed._asdict()},
        "disk": _disk(plan.manifest, weights, side, at_a_time),
    }


def stages(manifest: Manifest, *, most_seeds: bool = False) -> dict[str, list[Job]]:
    """A whole study's jobs, by stage."""
    kind = kind_of(before_the_start(manifest))
    by_stage: dict[str, list[Job]] = {}
    for job in remaining_jobs(kind.record, seeds=kind.most_seeds if most_seeds and kind.adds_seeds else None):
        by_stage.setdefault(job.stage, []).append(job)
    return by_stage


def describe_costs(manifest: Manifest, speed: Speed, share: ResourceBundle, at_a_time: int) -> dict[str, Any]:
    """The study's design, and the work and time of each stage."""

    def cost(*of_stages: list[Job], extra: float = 0) -> dict[str, float]:
        jobs, price = [job for stage in of_stages for job in stage], partial(speed.price, manifest, share, at_a_time)
        return {
            "trainings": round(_trainings(jobs)),
            "image_passes": round(sum(sum(image_passes(manifest, job)) for job in jobs)),
            "seconds": sum(duration(stage, price, at_a_time) for stage in of_stages) + extra,
        }

    kind, at_least, at_most = kind_of(Record(Path(), manifest)), stages(manifest), stages(manifest, most_seeds=True)
    return {
        "kind": manifest.kind,
        "study": manifest.study.model_dump(mode="json"),
        "source": manifest.source and manifest.source.model_dump(),
        "targets": {name: info.model_dump() for name, info in manifest.targets.items()},
        "opening": list(dict.fromkeys(request.name for request in kind.opening_trials() if request.name)),
        "design": _tuning_lines(kind) + _design_lines(kind),
        "rungs": kind.rungs(),
        "share": str(share),
        "at_a_time": at_a_time,
        "stages": {name: cost(jobs) for name, jobs in at_least.items()},
        "least": cost(*at_least.values(), extra=START_AND_END_SECONDS),
        "most": cost(*at_most.values(), extra=START_AND_END_SECONDS),
    }


def _trainings(jobs: list[Job]) -> float:
    return sum(job.count for job in jobs if job.epochs)


def refuse_short_budget(
    plan: Plan, previous: Record | None, cluster: Cluster | None, share: ResourceBundle, at_a_time: int
) -> None:
    """Raises if a new study's budget cannot hold the controls, one trial, its confirmation and the test."""
    study = plan.manifest.study
    if not study.search.budget or (previous and previous.trials):
        return
    one_finalist = study.confirm.replace({"finalists": min(1, study.confirm.finalists)})
    one_trial = study.search.model_copy(update={"trials": 1, "first": study.search.first[:1]})
    smallest = study.updated(search=one_trial, confirm=one_finalist)
    manifest = plan.manifest.model_copy(update={"study": smallest})
    *_, speed = _speed(plan, cluster, share, at_a_time)
    least = describe_costs(manifest, speed, share, at_a_time)["least"]["seconds"]
    if least > study.search.budget:
        enough = math.ceil(1.1 * least / 60)  # with room for the next measurement to differ
        raise InputError(
            f"search.budget is {duration_text(study.search.budget)}, but the trials that a verdict cannot do without "
            f"take about {duration_text(least)} here. Give --budget {enough}m or more, or use fewer epochs or seeds."
        )


def _speed(plan: Plan, cluster: Cluster | None, share: ResourceBundle, at_a_time: int) -> tuple[str | None, str, Speed]:
    """The node that was timed, if it is a cluster's; its device; and the speed."""
    manifest = plan.manifest
    trial = manifest, plan.backbones[manifest.backbone(manifest.study.trial)], plan.data.source, share
    if cluster and (node := next(iter(cluster.usable_nodes()), None)):
        return str(node), *cluster.run(node, measure_speed, *trial, min(at_a_time, slots(node.size, share)))
    if not share.gpus:
        return None, *measure_speed(*trial, at_a_time)
    with loky.ProcessPoolExecutor(1) as process:  # which takes its memory on the GPU with it when it ends
        device, speed = process.submit(measure_speed, *trial, at_a_time).result()
    return None, device, speed


def _design_lines(kind: StudyKind) -> list[str]:
    study, seeds = kind.study, seeds_text(kind.least_seeds, kind.most_seeds)
    if kind.trial_kind != "search":
        return [f"Arms:       {', '.join(study.arms)}; {seeds} each"] if study.arms else []
    stopping = f"stopped early at epochs {kind.rungs()}" if kind.rungs() else "not stopped early"
    lines = [
        f"Controls:   {', '.join(request.name for request in kind.opening_trials() if request.kind == 'control')}",
        f"Search:     {kind.expected_trials()} trials by {study.search.sampler}, {stopping}",
    ]
    for name, axis in study.space.items():
        lines.append(f"  {name}: {axis_text(axis)}")
        for key, values in study.when.get(name, {}).items():
            lines[-1] += f"; when {key} is {' or '.join(map(value_text, values))}"
    if study.search.proxy:
        lines.append(f"Proxy:      {params_text(study.search.proxy)}")
    if study.confirm.finalists:
        lines.append(f"Confirm:    {counted(study.confirm.finalists, 'finalist')}, {seeds}")
    return lines


def _tuning_lines(kind: StudyKind) -> list[str]:
    if not kind.study.tune:
        return []
    axes = [f"  {name}: {axis_text(choices)}" for name, choices in kind.study.tune.items()]
    return ["Tune:       each trained model is scored with every combination of these, and keeps the best", *axes]


def _nodes(cluster: Cluster) -> list[dict[str, Any]]:
    """A description of each node.

    `fit` is None for a node that was not checked, such as a head on which no trial has room.
    """
    described = []
    for node in sorted(cluster.nodes(), key=str):
        check = cluster.checks.get(node)
        fit = None if check is None else check.problem is None
        described.append({"name": str(node), **node.size._asdict(), "fit": fit, **(check or NodeCheck())._asdict()})
    return described


def _disk(manifest: Manifest, weights: int, source_side: int, at_a_time: int) -> dict[str, int]:
    """Bytes, given those of a backbone's `weights`, and the side at which the source's images are cached."""
    study, size = manifest.study, manifest.study.trial.backbone.image_size
    trainings = {name: _trainings(jobs) for name, jobs in stages(manifest, most_seeds=True).items()}
    leaders = max(study.confirm.finalists, LEADERS) + len(manifest.targets) - 1
    kept = sum(min(count, leaders) if name == "search" else count for name, count in trainings.items())
    kept += 2 if kept and KINDS[manifest.kind].keeps_optimizer else 0  # the best model's two moments of Adam
    running = 6 * at_a_time if kept else 0  # weights and Adam's two moments, of the last epoch and of the next
    pixels = manifest.source.images * source_side**2 if manifest.source else 0
    for target in manifest.targets.values():
        pixels += (target.images + (target.unlabelled.images if target.unlabelled else 0)) * size**2
        if study.trains_on_unlabelled:
            pool = target.unlabelled.images if target.unlabelled else target.parts.get("select", 0)
            pixels += pool * int(1.5 * size) ** 2
    backbones = len(set(manifest.backbones.values()))
    return {"study": round(weights * (backbones + kept + running + 1)), "cache": 3 * pixels}


# `--dry-run --gpus N`: what a study would cost on GPUs that are not here, and on data that may not be either.

H200 = Speed(trained=7_263, embedded=15_110, checkpoint=0)  # measured for ViT-S/16 at 224 px, in bf16
_VIT_S_BYTES, _VIT_S_TRAINING_FLOP = 87_000_000, 27.6e9

# From NVIDIA's data sheets: dense TFLOPS in bf16 (in fp32 for a card without it), and the memory's GB/s.
CARDS = {
    "B200": (2250, 8000),
    "H200": (989, 4800),
    "H100": (989, 3350),
    "A100": (312, 2039),
    "L40S": (362, 864),
    "RTX4090": (165, 1008),
    "RTX3090": (71, 936),
    "A10G": (70, 600),
    "L4": (121, 300),
    "T4": (8.1, 320),
}


def training_speed_of(card: str) -> float:
    """Images a second at 224 px. The H200 used a fifth of its arithmetic, so its rate is scaled by the memory's
    bandwidth, up to half of the card's arithmetic.
    """
    name = re.sub(r"NVIDIA|[\s_-]", "", card.upper())
    if name not in CARDS:
        raise InputError(f"--gpu {card} is not known. Choose from {', '.join(CARDS)}, or give its --gpu-speed.")
    teraflops, bandwidth = CARDS[name]
    return min(H200.trained * bandwidth / CARDS["H200"][1], teraflops * 1e12 / 2 / _VIT_S_TRAINING_FLOP)


def price(
    study: Study, kind: type[StudyKind], gpus: int, training_speed: float | None, card: str | None = None
) -> dict[str, Any]:
    """What `describe_plan` gives, from sizes and rates alone. `training_speed` is in images a second, for one GPU."""
    study, device = kind.prepare(study, None), "the GPU of --gpu-speed"
    size = study.trial.backbone.image_size
    if not training_speed:
        training_speed = training_speed_of(card or "H200") * (224 / size) ** 2
        device = "an H200 with ViT-S/16"
        if card:
            device = f"ViT-S/16 on one {card}, scaled from an H200's measured rate by published specifications"
    speed = Speed(training_speed, training_speed * H200.embedded / H200.trained, 0)
    at_a_time = min(gpus, study.resources.max_concurrent or gpus) if kind.needs_ray else 1
    manifest = sketched_manifest(study, kind)
    costs = describe_costs(manifest, speed, ResourceBundle(1, 1), at_a_time)
    return costs | {
        "share": "1 GPU",
        "ended": 0,
        "nodes": [],
        "speed": {"node": None, "device": device, "assumed": True, **speed._asdict()},
        "disk": _disk(manifest, _VIT_S_BYTES, int(1.5 * size), at_a_time),
        "gpu_hours": {bound: gpus * costs[bound]["seconds"] / 3600 for bound in ("least", "most")},
    }


def sketched_manifest(study: Study, kind: type[StudyKind]) -> Manifest:
    """A manifest that knows the data's sizes, and no weights."""
    use_imports(study.imports)
    specs = [spec for spec in (study.source, *study.targets.values()) if spec]
    refuse_missing_data([spec for spec in specs if not benchmark_set(spec.path)])
    targets = {name: _sizes(spec) for name, spec in study.targets.items()}
    for name, info in targets.items():
        role = study.targets[name].role
        parts: list[Part] = [part for part in ("select", "test") if role in (part, "split", "both")]
        info.parts = dict.fromkeys(parts, info.images // 2 if role == "split" else info.images)
    if study.model:
        study = study.updated(trial=study.trial.replace({"train.epochs": 0}))
    backbones = [backbone_key(settings.backbone) for _, settings in settings_to_check(study, kind, {})]
    return Manifest(
        id="",
        name="",
        kind=kind.name,
        study=study,
        source=_sizes(study.source, as_source=True) if study.source else None,
        targets=targets,
        backbones={key: key for key in backbones},
    )


def _sizes(spec: DataSpec, *, as_source: bool = False) -> DatasetInfo:
    if is_missing(spec) and (published := benchmark_set(spec.path)):
        layout, images, classes = "not here: published sizes", published.images, [*map(str, range(published.classes))]
    else:
        dataset = open_dataset(spec, as_source=as_source)
        layout, images, classes = dataset.layout, len(dataset), dataset.classes
    return DatasetInfo(
        fingerprint=spec.path, layout=layout, images=images, classes=classes, groups=None, skipped_images=0, notes=[]
    )
