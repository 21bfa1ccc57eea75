"""What `--dry-run` reports: the plan, its work, and estimates of time and disk."""

from typing import Any

from cdcls.data import training_side
from search.launch.plan import Plan
from search.launch.speed import measure_speed
from search.record import Record
from search.runner.cluster import Cluster
from search.runner.fitness import Fitness
from search.runner.resources import Size
from search.schedule.design import opening_trials
from search.schedule.forecast import Work, forecast, with_most_seeds


def describe_plan(
    plan: Plan, previous: Record | None, cluster: Cluster | None, share: Size, at_a_time: int
) -> dict[str, Any]:
    head, stages, at_most = plan.head, forecast(plan.head), forecast(with_most_seeds(plan.head))
    trial = head, plan.backbones[head.backbone(head.study.trial)], plan.source, share
    node = next(iter(cluster.fit_nodes()), None) if cluster else None
    device, speed = cluster.run(node, measure_speed, *trial) if cluster and node else measure_speed(*trial)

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
