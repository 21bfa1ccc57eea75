"""What the runs in MLflow say."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from cdcls.digests import digest
from cdcls.errors import counted
from cdcls.markup import markdown_table, markdown_text
from search.kinds import kind_of
from search.record import Manifest, Record, Trial, ranking
from search.results import tables
from search.results.cautions import cautions
from search.wording.labels import params_text

STUDY_TAG, TRIAL_TAG, ORDER_TAG, PARENT_TAG = "cdcls.study", "trial", "standing", "mlflow.parentRunId"
NOTE_TAG = "mlflow.note.content"
STAR_TAGS = ("best", "result", "cautions")

# Characters that every database behind MLflow holds. SQLite takes more, but PostgreSQL refuses the whole request.
_NAME_LENGTH, _VALUE_LENGTH = 250, 5000

# MLflow has no word for pruned, dropped or interrupted; the `state` tag tells them apart.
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
    seconds: float  # in workers

    def within_limits(self) -> "RunContent":
        """The same, with every text cut to what MLflow's databases hold."""
        tags, params = (
            {shortened(key): shortened(value, _VALUE_LENGTH) for key, value in texts.items()}
            for texts in (self.tags, self.params)
        )
        metrics = [(shortened(key), value, time, step) for key, value, time, step in self.metrics]
        return self._replace(name=shortened(self.name), tags=tags, params=params, metrics=metrics)


class Star(NamedTuple):
    """The best trial's number, and the tags that give its run the study's result."""

    trial: int
    tags: dict[str, str]


def shortened(text: str, length: int = _NAME_LENGTH) -> str:
    """Text that a database can store. One that is cut ends in a digest, so that two names stay different."""
    text = text.replace("\0", " ").encode(errors="backslashreplace").decode()
    return text if len(text) <= length else f"{text[: length - 10]}... {digest(text)[:6]}"


def star_of(record: Record) -> Star | None:
    """The star. Its run's metrics are one seed's, so its tags have the mean over all seeds, and the cautions."""
    kind = kind_of(record)
    seeds = kind.best_seeds()
    if not seeds:
        return None
    best, tested = seeds[0], ranking.test_score(record, [seed.number for seed in seeds])
    title, meaning = _meaning_of_star(record, best)
    selected = ranking.mean_score(seeds)
    result = f"{title}: {selected or 0:.2f} on selection" if tested is None else f"{title}: {tested:.2f} on test"
    if len(seeds) > 1:
        result += f", mean of {len(seeds)} seeds"
        meaning += f" This run is the first of its {len(seeds)} seeds, and the run's metrics are that seed's alone."
    note = f"{markdown_text(meaning)}\n\n{_description(record)}"
    tags = {"best": "true", "result": result, NOTE_TAG: note}
    if limits := cautions(record):
        tags["cautions"] = f"{counted(len(limits), 'caution')}: {' '.join(limits)}"
    return Star(best.number, tags)


def _meaning_of_star(record: Record, best: Trial) -> tuple[str, str]:
    """What the best trial is, in a few words and in a sentence."""
    kind = kind_of(record)
    if best.proxy:
        return "best proxy trial", "★ marks the best trial so far. It ran under the proxy, so it has no model here."
    if kind.current_verdict() is None and record.manifest.state != "finished":
        return "best so far", "★ marks the best trial so far, by its score on the selection images."
    if best.kind == "arm" and len(kind.candidates()) > 1:
        return "top arm", (
            f"★ marks {best.name}, the arm with the highest mean score on the selection images. "
            "Only the comparisons can show that it is better than another arm."
        )
    if best.kind == "arm":
        return "trained", "★ marks the trial whose model the study gives."
    return "winner", "★ marks the winner, which was chosen on the selection images."


def _description(record: Record) -> str:
    """The study's answer, cautions and comparisons, in Markdown."""
    parts = [markdown_text(sentence) for sentence in kind_of(record).answer()]
    parts += [f"**Caution:** {markdown_text(caution)}" for caution in cautions(record)]
    parts.append(markdown_text(record.manifest.study.description or ""))
    if (comparisons := tables.comparisons(record)).rows:
        parts.append(markdown_table(comparisons.header, comparisons.rows))
    return "\n\n".join(part for part in parts if part)


def trial_content(trial: Trial, manifest: Manifest, star: Star | None) -> RunContent:
    """What a trial's run shows. Only the best trial comes with a `star`."""
    # Every point has the time that the record gives it, so sending it again adds nothing.
    metrics = []
    for epoch, point in enumerate(trial.curve, start=1):
        at = _milliseconds(point.time)
        metrics += [(f"loss/{_metric_name(name)}", value, at, epoch) for name, value in point.losses.items()]
        metrics += _scores({"score": point.score}, point.time, epoch)
    names = target_names(manifest)
    for part, result in trial.results.items():
        values = {_SCORES[part]: result.score, f"{_SCORES[part]}_uneven": result.uneven_score}
        for target, shots in result.accuracies.items():
            values |= {f"{part}/{names[target]}/{shot}-shot": value for shot, value in shots.items()}
        metrics += _scores(values, result.time, len(trial.curve))

    rates = {f"lr.{group}": float(f"{rate:.6g}") for group, rate in trial.settings.learning_rates().items()}
    tags = {"kind": trial.kind, "state": trial.state, "epochs": str(len(trial.curve))}
    tags[ORDER_TAG] = _standing(trial, best=star is not None)
    tags |= {"proxy": "true"} if trial.proxy else {}
    tags |= {"error": trial.error} if trial.error else {}
    tags |= {} if trial.of is None else {"of": str(trial.of)}
    name = f"{trial.number} {params_text(trial.params) or trial.name if trial.kind == 'search' else trial.name}"
    name += f" seed {trial.settings.train.seed}" if trial.kind in ("confirm", "arm") else ""
    if star:
        name, tags = f"★ {name}", tags | star.tags
    # What varies is shown where it has an effect. A parameter cannot be changed, so a tuned one waits for its choice.
    hidden = (manifest.study.space | trial.tune).keys() - trial.params.keys()
    settled = {key: value for key, value in trial.settings.dotted().items() if key not in hidden}
    params = {_metric_name(key): _text(value) for key, value in (settled | rates).items() if trial.kind != "lost"}
    return RunContent(name, trial.state, tags, params, metrics, trial.created, trial.seconds)


def _standing(trial: Trial, *, best: bool) -> str:
    """A text by which MLflow sorts the runs: the best trial, the study, complete trials, then the rest by epoch."""
    if best or trial.state == "complete":
        tier = "4" if best else "1+" if trial.proxy else "2"  # scores at full size come before the proxy's
        return f"{tier} {trial.score or 0:06.2f}"
    return "0" if trial.score is None else f"1 {max(trial.scores):06} {trial.score:06.2f}"


def study_content(record: Record, name: str) -> RunContent:
    """What the study's parent run shows.

    What may change when a study is extended is in tags, because parameters cannot.
    """
    manifest, best = record.manifest, kind_of(record).best_trial()
    tags = {"kind": "study", "state": manifest.state, ORDER_TAG: "3", NOTE_TAG: _description(record)}
    metrics = []
    if best:
        tags |= {"best.trial": str(best.number), "best.name": best.name}
        tags |= {f"best.{_metric_name(key)}": _text(value) for key, value in best.params.items()}
        seeds = kind_of(record).best_seeds()
        tested = ranking.test_score(record, [trial.number for trial in seeds])
        latest = max(result.time for trial in record.trials for result in trial.results.values())
        scores = {"best_score": ranking.mean_score(seeds), "best_test_score": tested}
        metrics = _scores(scores, max([latest, *(verdict.time for verdict in manifest.verdicts)]), len(record.trials))
        if tested is not None:
            name += f": {tested:.2f} on test" + (f", {len(seeds)} seeds" if len(seeds) > 1 else "")
    params = {f"evaluation.{key}": _text(value) for key, value in manifest.study.evaluation.dotted().items()}
    seconds = sum(trial.seconds for trial in record.trials)
    return RunContent(
        name, manifest.state, tags, params if record.trials else {}, metrics, manifest.launches[0].started, seconds
    )


def _scores(values: Mapping[str, float | None], time: float, step: int) -> list[tuple[str, float, int, int]]:
    """The scores as metrics, rounded.

    MLflow's table shows every digit. A millisecond later, a point replaces the first release's unrounded one.
    """
    return [(key, round(value, 2), _milliseconds(time) + 1, step) for key, value in values.items() if value is not None]


def target_names(manifest: Manifest) -> dict[str, str]:
    """Each target's name as it can stand in a metric's, and still be its own."""
    names = {name: _metric_name(name).replace("/", "_").replace(".", "_")[:100] for name in sorted(manifest.targets)}
    safe = list(names.values())
    return {name: own if safe.count(own) == 1 else f"{own}-{i + 1}" for i, (name, own) in enumerate(names.items())}


def _metric_name(name: str) -> str:
    return re.sub(r"[^\w./ -]", "_", name)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _milliseconds(seconds: float) -> int:
    return int(1000 * seconds)
