"""What `--dry-run` reports: the plan, its work, and estimates of time and disk."""

from pathlib import Path
from typing import Any

from cdcls.data import training_side
from search.design.work import Work
from search.kinds import StudyKind, kind_of
from search.launch.plan import Plan
from search.launch.speed import measure_speed
from search.record import Record
from search.runner.cluster import Cluster
from search.runner.node_check import NodeCheck
from search.runner.resources import ResourceBundle
from search.wording.labels import axis_text


def describe_plan(
    plan: Plan, previous: Record | None, cluster: Cluster | None, share: ResourceBundle, at_a_time: int
) -> dict[str, Any]:
    manifest, kind = plan.manifest, kind_of(Record(Path(), plan.manifest))
    stages = kind.forecast()
    at_most = kind.forecast(kind.most_seeds) if kind.adds_seeds else stages
    trial = manifest, plan.backbones[manifest.backbone(manifest.study.trial)], plan.data.source, share
    node = next(iter(cluster.usable_nodes()), None) if cluster else None
    device, speed = cluster.run(node, measure_speed, *trial) if cluster and node else measure_speed(*trial)

    def cost(work: Work) -> dict[str, float]:
        seconds = speed.seconds(work, share, at_a_time)
        return {"trainings": round(work.trainings), "image_passes": round(work.images), "seconds": seconds}

    return {
        "kind": manifest.kind,
        "study": manifest.study.model_dump(mode="json"),
        "source": manifest.source and manifest.source.model_dump(),
        "targets": {name: info.model_dump() for name, info in manifest.targets.items()},
        "opening": list(dict.fromkeys(request.name for request in kind.opening_trials() if request.name)),
        "design": _tuning_lines(kind) + kind.design_lines(),
        "rungs": kind.rungs(),
        "ended": sum(not trial.unfinished for trial in previous.trials) if previous else 0,
        "share": str(share),
        "at_a_time": at_a_time,
        "nodes": _nodes(cluster) if cluster else [],
        "speed": {"node": node and str(node), "device": device, **speed._asdict()},
        "stages": {name: cost(work) for name, work in stages.items()},
        "least": cost(sum(stages.values(), Work())),
        "most": cost(sum(at_most.values(), Work())),
        "disk": _disk(plan, kind, at_most, at_a_time),
    }


def _tuning_lines(kind: StudyKind) -> list[str]:
    if not kind.study.tune:
        return []
    axes = [f"  {name}: {axis_text(choices)}" for name, choices in kind.study.tune.items()]
    return ["Tune:       every training, over these", *axes]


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
    leaders = max(study.confirm.finalists, 3)
    kept = sum(min(work.trainings, leaders) if name == "search" else work.trainings for name, work in stages.items())
    if kind.keeps_optimizer:  # until the end, each trial that may win also keeps Adam's two moments
        kept += 2 * min(kept, leaders + study.confirm.finalists + 4)
    running = 6 * at_a_time if kept else 0  # weights and Adam's two moments, of the last epoch and of the next
    pixels = sum(len(target.dataset) * size**2 for target in plan.data.targets.values())
    pixels += len(plan.data.source) * training_side(plan.data.source, size) ** 2 if plan.data.source else 0
    return {"study": round(weights * (len(plan.backbones) + kept + running + 1)), "cache": 3 * pixels}
