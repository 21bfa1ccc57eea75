"""What the runs in MLflow say."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from cdcls.errors import counted
from cdcls.markup import markdown_table, markdown_text
from cdcls.storage import digest
from search.labels import params_text
from search.record import Manifest, Trial
from search.results.answer import answer, group_accuracy_text, model_accuracy_text, model_title
from search.results.cautions import cautions
from search.results.outcome import Outcome, columns_of
from search.results.tables import group_means

STUDY_TAG, TRIAL_TAG, ORDER_TAG, PARENT_TAG = "cdcls.study", "trial", "standing", "mlflow.parentRunId"
NOTE_TAG = "mlflow.note.content"

# Characters that every database behind MLflow holds. SQLite takes more, but PostgreSQL refuses the whole request.
_NAME_LENGTH, _VALUE_LENGTH = 250, 5000

_SCORES = {"select": "score", "test": "test_score"}

Tags = dict[str, str]
Metric = tuple[str, float, int, int]  # key, value, milliseconds, step


class RunContent(NamedTuple):
    name: str
    tags: Tags
    params: dict[str, str]
    metrics: list[Metric]
    started: float
    seconds: float  # in workers

    def within_limits(self) -> "RunContent":
        """The same, with every text cut to what MLflow's databases hold."""
        tags, params = (
            {shortened(key): shortened(value, _VALUE_LENGTH) for key, value in texts.items()}
            for texts in (self.tags, self.params)
        )
        metrics = [(shortened(key), value, time, step) for key, value, time, step in self.metrics]
        return self._replace(name=shortened(self.name), tags=tags, params=params, metrics=metrics)


def shortened(text: str, length: int = _NAME_LENGTH) -> str:
    """Text that a database can store. One that is cut ends in a digest, so that two names stay different."""
    text = text.replace("\0", " ").encode(errors="backslashreplace").decode()
    return text if len(text) <= length else f"{text[: length - 10]}... {digest(text)[:6]}"


def result_tags(outcome: Outcome) -> dict[int, Tags]:
    """By trial, the tags that give a run its result in words, as metrics have no intervals.

    Each seed of a tested arm, control or finalist gets the mean of its group, and the best model gets the star.
    """
    tags: dict[int, Tags] = {}
    for group in outcome.tested_groups:
        result = f"{'best ' if group is outcome.best_settings else ''}settings: {group_accuracy_text(group)}"
        tags |= {seed.number: {"result": result} for seed in group.seeds}
    if model := outcome.best_model:
        meaning = "★ marks the checkpoint with the highest score on the selection images."
        if model.trial.proxy:
            meaning = "★ marks the best trial so far. It ran under the proxy, so it has no model here."
        result = f"{model_title(outcome).lower()}: {model_accuracy_text(model)}"
        tags[model.trial.number] = {"best": "true", "result": result, NOTE_TAG: f"{meaning}\n\n{_description(outcome)}"}
        if limits := cautions(outcome.record):
            tags[model.trial.number]["cautions"] = f"{counted(len(limits), 'caution')}: {' '.join(limits)}"
    return tags


def _description(outcome: Outcome) -> str:
    """The study's answer, its cautions, and the mean of each arm or finalist, in Markdown."""
    parts = [f"**{title}:** " + "  \n".join(map(markdown_text, lines)) for title, lines in answer(outcome)]
    parts += [f"**Caution:** {markdown_text(caution)}" for caution in cautions(outcome.record)]
    parts.append(markdown_text(outcome.record.manifest.study.description or ""))
    if (means := group_means(outcome)).rows:
        parts.append(markdown_table(means.header, means.cells))
    return "\n\n".join(part for part in parts if part)


def trial_content(trial: Trial, manifest: Manifest, results: Tags) -> RunContent:
    """What a trial's run shows. `results` are its `result_tags`."""
    # Every point has the time that the record gives it, so sending it again adds nothing.
    metrics = []
    for epoch, point in enumerate(trial.curve, start=1):
        at = int(1000 * point.time)
        metrics += [(f"loss/{_metric_name(name)}", value, at, epoch) for name, value in point.losses.items()]
        metrics += _scores({"score": point.score}, point.time, epoch)
    names = _target_names(manifest)
    for part, result in trial.results.items():
        values = {_SCORES[part]: result.score, f"{_SCORES[part]}_uneven": result.uneven_score}
        for target, shots in result.accuracies.items():
            values |= {f"{part}/{names[target]}/{shot}-shot": value for shot, value in shots.items()}
        metrics += _scores(values, result.time, len(trial.curve))

    is_best = "best" in results
    rates = {f"lr.{group}": float(f"{rate:.6g}") for group, rate in trial.settings.learning_rates().items()}
    tags = {name: str(value) for name, value in columns_of(trial).items()}
    tags |= {"kind": trial.kind, ORDER_TAG: _standing(trial, best=is_best)}
    tags |= {"proxy": "true"} if trial.proxy else {}
    tags |= {"error": trial.error} if trial.error else {}
    tags |= {} if trial.of is None else {"of": str(trial.of)}
    name = f"{trial.number} {params_text(trial.params) or trial.name if trial.kind == 'search' else trial.name}"
    name += f" seed {trial.settings.train.seed}" if trial.kind in ("confirm", "arm") else ""
    name, tags = f"★ {name}" if is_best else name, tags | results
    # What varies is shown where it has an effect. A parameter cannot be changed, so a tuned one waits for its choice.
    hidden = (manifest.study.space | trial.tune).keys() - trial.params.keys()
    settled = {key: value for key, value in trial.settings.dotted().items() if key not in hidden}
    params = {_metric_name(key): _text(value) for key, value in (settled | rates).items() if trial.kind != "lost"}
    return RunContent(name, tags, params, metrics, trial.created, trial.seconds)


def _standing(trial: Trial, *, best: bool) -> str:
    """A text by which MLflow sorts the runs: the best trial, the study, complete trials, then the rest by epoch."""
    if best or trial.state == "complete":
        tier = "4" if best else "1+" if trial.proxy else "2"  # scores at full size come before the proxy's
        return f"{tier} {trial.score or 0:06.2f}"
    return "0" if trial.score is None else f"1 {max(trial.scores):06} {trial.score:06.2f}"


def study_content(outcome: Outcome, name: str) -> RunContent:
    """What the study's own run shows. What may change when it is extended is in tags, because parameters cannot."""
    record, manifest = outcome.record, outcome.record.manifest
    tags = {"kind": "study", "state": manifest.state, ORDER_TAG: "3", NOTE_TAG: _description(outcome)}
    metrics = []
    if winner := outcome.best_settings:
        tags |= {"best_settings": winner.name, "result": f"best settings: {winner.name}, {group_accuracy_text(winner)}"}
    if model := outcome.best_model:
        best, tested = model.trial, model.accuracy()
        tags |= {"best.trial": str(best.number), "best.name": best.name}
        tags |= {f"best.{_metric_name(key)}": _text(value) for key, value in best.params.items()}
        latest = max(result.time for trial in record.trials for result in trial.results.values())
        scores = {"best_score": model.score, "best_test_score": tested.accuracy if tested else None}
        metrics = _scores(scores, max([latest, *(verdict.time for verdict in manifest.verdicts)]), len(record.trials))
        name += f": {tested.accuracy:.2f} on test" if tested else ""
    params = {f"evaluation.{key}": _text(value) for key, value in manifest.study.evaluation.dotted().items()}
    seconds = sum(trial.seconds for trial in record.trials)
    return RunContent(name, tags, params if record.trials else {}, metrics, manifest.launches[0].started, seconds)


def _scores(values: Mapping[str, float | None], time: float, step: int) -> list[Metric]:
    """Rounded, as MLflow shows every digit. A millisecond later, a point replaces format 1's unrounded one."""
    return [(key, round(value, 2), int(1000 * time) + 1, step) for key, value in values.items() if value is not None]


def _target_names(manifest: Manifest) -> dict[str, str]:
    """Each target's name as it can stand in a metric's, and still be its own."""
    names = {name: _metric_name(name).replace("/", "_").replace(".", "_")[:100] for name in sorted(manifest.targets)}
    safe = list(names.values())
    return {name: own if safe.count(own) == 1 else f"{own}-{i + 1}" for i, (name, own) in enumerate(names.items())}


def _metric_name(name: str) -> str:
    return re.sub(r"[^\w./ -]", "_", name)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
