"""What the runs in MLflow say."""

import json
import re
from typing import Any, NamedTuple

from cdcls.markup import markdown_table, markdown_text
from cdcls.score import mean_accuracy
from search.record import Head, Record, Trial
from search.results import tables
from search.results.answer import answer
from search.results.labels import params_text
from search.schedule import ranking

STUDY_TAG, TRIAL_TAG = "cdcls.study", "trial"

# MLflow has no word for pruned or interrupted; the `state` tag tells them apart.
STATUS = {
    "waiting": "SCHEDULED",
    "running": "RUNNING",
    "complete": "FINISHED",
    "finished": "FINISHED",
    "pruned": "KILLED",
    "interrupted": "KILLED",
    "dropped": "KILLED",
    "failed": "FAILED",
}
_SCORES = {"select": "score", "test": "test_score"}


class RunContent(NamedTuple):
    name: str
    state: str
    tags: dict[str, str]
    params: dict[str, str]
    metrics: list[tuple[str, float, int, int]]  # key, value, milliseconds, step
    started: float
    ended: float | None


def trial_content(trial: Trial, head: Head) -> RunContent:
    # Every point has the time that the record gives it, so sending it again adds nothing.
    metrics = []
    for epoch, point in enumerate(trial.curve, start=1):
        values = {f"loss/{_metric_name(name)}": value for name, value in point.losses.items()}
        values |= {} if point.score is None else {"score": point.score}
        metrics += [(key, value, _milliseconds(point.time), epoch) for key, value in values.items()]
    names = target_names(head)
    for part, result in trial.results.items():
        values = {_SCORES[part]: result.score}
        if result.uneven:
            values[f"{_SCORES[part]}_uneven"] = mean_accuracy(result.uneven)
        for target, shots in result.accuracies.items():
            values |= {f"{part}/{names[target]}/{shot}-shot": value for shot, value in shots.items()}
        metrics += [(key, value, _milliseconds(result.time), len(trial.curve)) for key, value in values.items()]

    rates = {f"lr.{group}": float(f"{rate:.6g}") for group, rate in trial.settings.learning_rates().items()}
    tags = {"kind": trial.kind, "state": trial.state, "epochs": str(len(trial.curve))}
    tags |= {"error": trial.error} if trial.error else {}
    tags |= {} if trial.of is None else {"of": str(trial.of)}
    name = f"{trial.number} {params_text(trial.params) or trial.name if trial.kind == 'search' else trial.name}"
    name += f" seed {trial.settings.train.seed}" if trial.kind in ("confirm", "arm") else ""
    # A parameter cannot be changed, so a tuned one waits until it is chosen.
    settled = {key: value for key, value in trial.settings.dotted().items() if key not in trial.untuned}
    params = {_metric_name(key): _text(value) for key, value in (settled | rates).items()}
    return RunContent(name, trial.state, tags, params, metrics, trial.created, trial.ended)


def study_content(record: Record) -> RunContent:
    """What may change when a study is extended is in tags, because parameters cannot."""
    head, best = record.head, ranking.best_trial(record)
    parts = [head.study.description, *answer(record)]
    description = [markdown_text(text) for text in parts if text]
    if (comparisons := tables.comparisons(record)).rows:
        description.append(markdown_table(comparisons.header, comparisons.rows))
    tags = {"kind": "study", "state": head.state, "mlflow.note.content": "\n\n".join(description)[:4900]}
    metrics = []
    if best:
        values = best.settings.dotted()
        tags |= {"best.trial": str(best.number), "best.name": best.name}
        tags |= {
            f"best.{_metric_name(name)}": _text(values[name])
            for name in best.params | head.study.space
            if name in values
        }
        for part, result in best.results.items():
            metrics.append((f"best_{_SCORES[part]}", result.score, _milliseconds(result.time), len(record.trials)))
    params = {f"evaluation.{key}": _text(value) for key, value in head.study.evaluation.dotted().items()}
    return RunContent(
        head.name,
        head.state,
        tags,
        params if record.trials else {},
        metrics,
        head.launches[0].started,
        head.launches[-1].ended,
    )


def target_names(head: Head) -> dict[str, str]:
    """Each target's name as it can stand in a metric's, and still be its own."""
    names = {name: _metric_name(name).replace("/", "_").replace(".", "_")[:100] for name in sorted(head.targets)}
    safe = list(names.values())
    return {name: own if safe.count(own) == 1 else f"{own}-{i + 1}" for i, (name, own) in enumerate(names.items())}


def _metric_name(name: str) -> str:
    return re.sub(r"[^\w./ -]", "_", name)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _milliseconds(seconds: float) -> int:
    return int(1000 * seconds)
