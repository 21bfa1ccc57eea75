"""What the page says of a trial that is pointed at or chosen."""

import json
from typing import Any

from cdcls.data.episodes import accuracy_text
from cdcls.errors import counted, first_few
from search.kinds import kind_of
from search.labels import CONTROLS, params_text, score_text
from search.record import Record, Trial, Verdict, ranking
from search.report.figures import CURVES, rounded_values
from search.results.steps import export_step


def trial_cards(record: Record) -> dict[str, Any]:
    """The study's fixed settings, and a card for each trial with the settings in which it differs."""
    study, told = record.manifest.study, histories(record, kind_of(record).current_verdict())
    varied = {*study.space, *study.tune, *study.set_by_arms()}
    fixed = {name: value for name, value in study.trial.dotted().items() if name not in varied}
    cards = []
    for trial in record.trials:
        without_effect = study.space.keys() - trial.params.keys()
        differing = {
            name: value
            for name, value in trial.settings.dotted().items()
            if name not in without_effect and (name not in fixed or value != fixed[name])
        }
        differing |= dict.fromkeys(trial.untuned, "tuned, and chosen only after the last epoch")
        curves = {label: curve_of(trial) for label, curve_of in CURVES.items()}
        cards.append(
            {
                "title": _title(trial),
                "hint": [_standing(trial), params_text(trial.params)],
                "fate": told[trial.number],
                "settings": _pairs(differing),
                "curves": [[label, list(curve), rounded_values(curve)] for label, curve in curves.items()],
                "step": export_step(record, trial) if trial.kind != "lost" else None,
            }
        )
    return {"fixed": _pairs(fixed), "cards": cards}


def _title(trial: Trial) -> str:
    if trial.kind == "search":
        return f"Trial {trial.number}"
    seed = "" if trial.kind == "control" else f", seed {trial.settings.train.seed}"
    return f"Trial {trial.number}: {trial.name}{seed}"


def _standing(trial: Trial) -> str:
    state = "unfinished" if trial.unfinished else trial.state
    if trial.score is None:
        return state
    return f"{state}, {score_text(trial.score)} at epoch {max(trial.scores)}"


def _pairs(settings: dict[str, Any]) -> list[list[str]]:
    """Each setting's name and value. Unlike in the tables, numbers keep all their digits."""
    return [[name, value if isinstance(value, str) else json.dumps(value)] for name, value in settings.items()]


# What each trial is, and what became of it, in sentences.


def histories(record: Record, verdict: Verdict | None) -> dict[int, list[str]]:
    """Each trial's sentences, by its number."""
    ranked = ranking.ranked(ranking.trials_of_kind(record, "search"))
    places = {trial.number: place for place, trial in enumerate(ranked, start=1)}
    confirmed = {trial.of for trial in record.trials}
    told = {}
    for trial in record.trials:
        sentences = [_role(trial), _ending(record, trial)]
        if trial.number in places:
            sentences.append(
                f"That is place {places[trial.number]} of the {len(ranked)} searched trials that finished."
            )
        if trial.number in confirmed:
            sentences.append(_confirmation(ranking.seeds_of(record, trial)))
        if tested := verdict and verdict.measurements and verdict.measurements.trials.get(trial.number):
            sentences.append(f"It has {accuracy_text(tested.accuracy, tested.low, tested.high)} on the test images.")
        if verdict and verdict.models and trial.number == verdict.models.best:
            sentences.append("It is the best model.")
        if verdict and verdict.pairs and trial.name == verdict.winner:
            sentences.append("Its settings won.")
        if trial.proxy:
            sentences.append("It ran under the proxy, so its own score compares only with others that did.")
        told[trial.number] = [text for text in sentences if text]
    return told


def _role(trial: Trial) -> str:
    seed = trial.settings.train.seed
    if trial.kind == "control":
        return f"A control: {CONTROLS.get(trial.name, 'its classifier groups the source classes into domains')}."
    if trial.kind == "confirm":
        return f"It repeats the settings of trial {trial.of} with the fresh seed {seed}."
    return f"It has the seed {seed}." if trial.kind == "arm" else ""


def _ending(record: Record, trial: Trial) -> str:
    progress = f"{len(trial.curve)} of {counted(trial.settings.train.epochs, 'epoch')}"
    if trial.state == "pruned":
        return (
            f"It was pruned (stopped early) after {progress}. Its score then, {trial.score:.2f}, was not in the best "
            f"{1 / record.manifest.study.search.reduction:.0%} of the trials that had got as far."
        )
    if trial.state == "failed":
        return f"It failed after {progress}: {trial.error}"
    if trial.state == "dropped":
        return f"It was dropped {trial.error}."
    if trial.unfinished:
        return f"It has not finished, and has trained for {progress}."
    later_failure = f" Its test failed: {trial.error}" if trial.error else ""
    scored = "" if trial.score is None else f" with {trial.score:.2f} on the selection images"
    return f"It finished{scored}.{later_failure}"


def _confirmation(seeds: list[Trial]) -> str:
    trials = f"{'trials' if len(seeds) > 1 else 'trial'} {first_few(seed.number for seed in seeds)}"
    mean = ranking.mean_score(seeds)
    if mean is None:
        return f"It was chosen to be repeated with fresh seeds, as {trials}."
    return f"Repeated with fresh seeds, as {trials}, it scored {mean:.2f}."
