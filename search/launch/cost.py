"""What `--dry-run` reports: the plan, its work, and estimates of time and disk."""

import math
from pathlib import Path
from typing import Any

from cdcls.data import training_side
from cdcls.errors import InputError
from search.design.work import Work
from search.kinds import StudyKind, kind_of
from search.launch.plan import Plan
from search.launch.speed import Speed, measure_speed
from search.record import Record
from search.runner.cluster import Cluster
from search.runner.node_check import NodeCheck
from search.runner.resources import ResourceBundle, slots
from search.schedule.retention import LEADERS
from search.wording.labels import axis_text, duration_text

START_AND_END_SECONDS = 50  # for imports, Ray's start, the report and MLflow


def describe_plan(
    plan: Plan, previous: Record | None, cluster: Cluster | None, share: ResourceBundle, at_a_time: int
) -> dict[str, Any]:
    node, device, speed = _speed(plan, cluster, share, at_a_time)
    kind = kind_of(Record(Path(), plan.manifest))
    return describe_costs(kind, speed, share, at_a_time) | {
        "ended": sum(not trial.unfinished for trial in previous.trials) if previous else 0,
        "nodes": _nodes(cluster) if cluster else [],
        "speed": {"node": node, "device": device, **speed._asdict()},
        "disk": _disk(plan, kind, kind.stages(kind.most_seeds), at_a_time),
    }


def describe_costs(kind: StudyKind, speed: Speed, share: ResourceBundle, at_a_time: int) -> dict[str, Any]:
    """The study's design, and the work and time of each stage."""

    def cost(*stages: Work, extra: float = 0) -> dict[str, float]:
        work, seconds = sum(stages, Work()), sum(speed.seconds(stage, share, at_a_time) for stage in stages)
        return {"trainings": round(work.trainings), "image_passes": round(work.images), "seconds": seconds + extra}

    manifest, stages = kind.manifest, kind.forecast()
    at_most = kind.stages(kind.most_seeds) if kind.adds_seeds else stages
    return {
        "kind": manifest.kind,
        "study": manifest.study.model_dump(mode="json"),
        "source": manifest.source and manifest.source.model_dump(),
        "targets": {name: info.model_dump() for name, info in manifest.targets.items()},
        "opening": list(dict.fromkeys(request.name for request in kind.opening_trials() if request.name)),
        "design": _tuning_lines(kind) + kind.design_lines(),
        "rungs": kind.rungs(),
        "share": str(share),
        "at_a_time": at_a_time,
        "stages": {name: cost(work) for name, work in stages.items()},
        "least": cost(*stages.values(), extra=START_AND_END_SECONDS),
        "most": cost(*at_most.values(), extra=START_AND_END_SECONDS),
    }


def refuse_short_budget(
    plan: Plan, previous: Record | None, cluster: Cluster | None, share: ResourceBundle, at_a_time: int
) -> None:
    """Raises if a new study's budget cannot hold the controls, one trial, its confirmation and the test."""
    study = plan.manifest.study
    if not study.search.budget or (previous and previous.trials):
        return
    one_finalist = study.confirm.replace({"finalists": min(1, study.confirm.finalists)})
    smallest = study.updated(search=study.search.model_copy(update={"trials": 1}), confirm=one_finalist)
    kind = kind_of(Record(Path(), plan.manifest.model_copy(update={"study": smallest})))
    *_, speed = _speed(plan, cluster, share, at_a_time)
    least = describe_costs(kind, speed, share, at_a_time)["least"]["seconds"]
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
    return None, *measure_speed(*trial, at_a_time)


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


def _disk(plan: Plan, kind: StudyKind, stages: dict[str, Work], at_a_time: int) -> dict[str, int]:
    study, size = plan.manifest.study, plan.manifest.study.trial.backbone.image_size
    weights = max(sum(tensor.nbytes for tensor in backbone.tensors.values()) for backbone in plan.backbones.values())
    leaders = max(study.confirm.finalists, LEADERS)
    kept = sum(min(work.trainings, leaders) if name == "search" else work.trainings for name, work in stages.items())
    if kind.keeps_optimizer:  # until the end, each trial that may win also keeps Adam's two moments
        kept += 2 * min(kept, leaders + study.confirm.finalists + 4)
    running = 6 * at_a_time if kept else 0  # weights and Adam's two moments, of the last epoch and of the next
    pixels = sum(len(target.dataset) * size**2 for target in plan.data.targets.values())
    pixels += len(plan.data.source) * training_side(plan.data.source, size) ** 2 if plan.data.source else 0
    return {"study": round(weights * (len(plan.backbones) + kept + running + 1)), "cache": 3 * pixels}
