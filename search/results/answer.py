"""A study's outcome in words: a few lines that answer it, and the details behind them."""

from statistics import fmean
from typing import NamedTuple

from cdcls.data.episodes import accuracy_text
from cdcls.errors import counted
from cdcls.settings import Part
from search.labels import CONTROLS, difference_text, duration_text, params_text, value_text
from search.record import Comparison, Trial, ranking
from search.record.entries import UNTUNED_CONTROLS
from search.results.explanations import credit_sentence, outlook, proxy_sentence
from search.results.outcome import AxisEffect, Group, Model, Outcome

_MOST_LINES = 8  # of targets, comparisons or axes
_RIVALS = {"baseline": "the best baseline checkpoint", "tuned": "tuning without unlabelled images"}


class Section(NamedTuple):
    title: str
    lines: list[str]


def answer(outcome: Outcome) -> list[Section]:
    """Which weights to take, which settings to train with, and what limits that."""
    sections = [
        Section(model_title(outcome), _model_lines(outcome)),
        Section("By target", _target_lines(outcome) if len(outcome.by_target) > 1 else []),
    ]
    if outcome.axes:
        sections.insert(0, Section("Axes", _few([_axis_line(axis) for axis in outcome.axes])))
    elif outcome.kind.trial_kind == "search":
        sections.append(Section("Best settings", _settings_lines(outcome)))
    elif outcome.record.manifest.kind != "train":
        sections.append(Section("Best settings" if outcome.best_settings else "Arms", _arm_lines(outcome)))
    sections.append(Section("Note", _notes(outcome)))
    return [section for section in sections if section.lines] or [Section("Best model", ["No trial has completed."])]


def answer_text(outcome: Outcome) -> str:
    """The answer as one paragraph."""
    return " ".join(
        f"{title}: {' '.join(line.rstrip('.') + '.' for line in lines)}" for title, lines in answer(outcome)
    )


def model_title(outcome: Outcome) -> str:
    if outcome.better_study:
        return "Best arm's model"
    return "Best model" if outcome.verdict or outcome.record.manifest.state == "finished" else "Best so far"


def model_accuracy_text(model: Model) -> str:
    if tested := model.accuracy():
        return f"{accuracy_text(tested.accuracy, tested.low, tested.high)} on the test images"
    images = "under the proxy" if model.trial.proxy else "on the selection images"
    return f"{model.score:.2f}% {images}, which chose it; not tested"


def group_accuracy_text(group: Group) -> str:
    seeds = f", mean of {len(group.seeds)} seeds" if len(group.seeds) > 1 else ""
    if tested := group.accuracy():
        return f"{accuracy_text(tested.accuracy, tested.low, tested.high)} on the test images{seeds}"
    return f"{group.score:.2f}% on the selection images{seeds}"


def _model_lines(outcome: Outcome) -> list[str]:
    if (model := outcome.best_model) is None:
        return []
    lines = [_trial_text(outcome, model.trial), model_accuracy_text(model)]
    for each in (each for each in outcome.against_rivals if each.target is None):
        lines.append(_comparison_text(each, (CONTROLS | _RIVALS)[each.against]))
    if outcome.better_study:
        lines.append(
            f"The best model of the study {outcome.better_study.resolve().name} scores higher on the selection images."
        )
    return lines


def _trial_text(outcome: Outcome, trial: Trial) -> str:
    original, parts = ranking.original(outcome.record, trial), []
    if original.kind == "control":
        parts.append(CONTROLS[trial.name])
    elif trial.of is not None:
        parts.append(f"the settings of trial {trial.of}")
    elif trial.kind == "arm" and outcome.record.manifest.kind != "train":
        parts.append(f"the arm {trial.name}")
    shown = trial.params if original.kind == "search" else {name: trial.params.get(name) for name in original.tune}
    parts.append(params_text({name: value for name, value in shown.items() if value is not None}))
    if trial.kind != "search" and trial.settings.train.epochs:
        parts.append(f"seed {trial.settings.train.seed}")
    return f"trial {trial.number}: {', '.join(filter(None, parts)) or 'the fixed settings'}"


def _target_lines(outcome: Outcome) -> list[str]:
    lines = []
    for target, model in outcome.by_target.items():
        own = f" with {params_text(model.chosen)}" if model.chosen else ""
        lines.append(f"{target}: trial {model.trial.number}{own}, {model_accuracy_text(model)}")
    return _few(lines)


def _settings_lines(outcome: Outcome) -> list[str]:
    """A search's winner against the controls and, if the winner is one of them, the best searched finalist too."""
    if (winner := outcome.best_settings) is None:
        return []
    lines = [_group_text(outcome, winner), group_accuracy_text(winner), *_against_lines(outcome, winner)]
    searched = next((group for group in outcome.groups.values() if group.name not in CONTROLS), None)
    had_finalists = any(trial.kind == "confirm" and trial.name not in CONTROLS for trial in outcome.record.trials)
    if searched and searched is not winner:
        lines.append(f"The best searched settings are those of {_group_text(outcome, searched)}")
        lines += [group_accuracy_text(searched), *_against_lines(outcome, searched)]
    elif had_finalists and not searched:
        lines.append("It won only because no searched finalist completed a confirmation.")
    if winner.name != "tuned":  # the share of the gain that needs no training
        tuning = [each for each in outcome.overall if each.name == "tuned" and each.against in UNTUNED_CONTROLS]
        lines += [f"Features and head alone give {difference_text(each)}: {_verdict_text(each)}" for each in tuning]
    if winner.name != "neighbours":
        mixing = [each for each in outcome.overall if each.name == "neighbours"]
        lines += [f"Unlabelled neighbours add {difference_text(each)}: {_verdict_text(each)}" for each in mixing]
    return lines + _credit_lines(outcome, searched)


def _group_text(outcome: Outcome, group: Group) -> str:
    if group.name in CONTROLS:
        return CONTROLS[group.name]
    trial = ranking.original(outcome.record, group.seeds[0])
    searched = {name: value for name, value in trial.params.items() if name not in trial.tune}
    return f"trial {trial.number} ({params_text(searched) or 'the fixed settings'})"


def _against_lines(outcome: Outcome, group: Group) -> list[str]:
    comparisons = [each for each in outcome.overall if each.name == group.name]
    reasons = {each.reason for each in comparisons}
    if len(comparisons) > 1 and len(reasons) == 1 and None not in reasons:
        return [f"Against the controls there is {_verdict_text(comparisons[0])}"]
    return [_comparison_text(each, CONTROLS[each.against]) for each in comparisons]


def _comparison_text(comparison: Comparison, rival: str) -> str:
    return f"{difference_text(comparison)} against {rival}: {_verdict_text(comparison)}"


def _verdict_text(comparison: Comparison) -> str:
    return f"{comparison.verdict}, because {comparison.reason}" if comparison.reason else comparison.verdict


def _credit_lines(outcome: Outcome, searched: Group | None) -> list[str]:
    """What the comparisons with the baseline are evidence for."""
    record, baseline = outcome.record, outcome.groups.get("baseline")
    if baseline is None or not outcome.overall:
        return []
    leads = {each.name for each in outcome.overall if each.against == "baseline" and each.verdict == "better"}
    for group in (outcome.best_settings, searched):
        if group and group.name in leads:
            trials = [ranking.original(record, each.seeds[0]) for each in (group, baseline)]
            return [credit_sentence(record, *trials)]
    return ["This study does not show that any method beats ordinary finetuning."]


def _arm_lines(outcome: Outcome) -> list[str]:
    record, study = outcome.record, outcome.record.manifest.study
    if not outcome.verdict or outcome.verdict.comparisons is None:
        ended = sum(not trial.unfinished for trial in record.trials)
        return [f"{ended} of {counted(len(record.trials), 'trial')} have ended, and no arms have been compared yet."]
    lines = []
    if winner := outcome.best_settings:
        values = study.arm_values(winner.name) if winner.name in study.arms else {}
        text = ", ".join(f"{name}={value_text(value)}" for name, value in values.items())
        lines.append(f"{winner.name}{f' ({text})' if text else ''}: {group_accuracy_text(winner)}")
    elif not outcome.overall:
        lines += _few([f"{group.name}: {group_accuracy_text(group)}" for group in outcome.tested_groups])
    lines += _few([f"{each.name}: {_comparison_text(each, each.against)}" for each in outcome.overall])
    if not outcome.verdict.pairs:
        lines.append("It is the study's only arm. To compare it with another, add one to `arms`.")
    elif not outcome.overall:
        lines.append("No arms were compared, because in each pair an arm has no score on the test images.")
    return lines


def _axis_line(axis: AxisEffect) -> str:
    return f"{axis.name}: {value_text(axis.best)} is {_comparison_text(axis.comparison, value_text(axis.worst))}"


def _few(lines: list[str]) -> list[str]:
    if len(lines) <= _MOST_LINES:
        return lines
    return [*lines[: _MOST_LINES - 1], f"… and {len(lines) - _MOST_LINES + 1} more, in `cdcls status --all`."]


def _notes(outcome: Outcome) -> list[str]:
    record, notes = outcome.record, []
    if outcome.is_earlier:
        notes.append("The study is being extended. This is its last result, which stands until the next one.")
    if record.manifest.study.uses_unlabelled:
        notes.append("This study uses unlabelled target images, which the paper's protocol does not.")
    if record.manifest.cuts.search_ended:
        search, tried = record.manifest.study.search, len(ranking.trials_of_kind(record, "search"))
        planned = counted(search.planned_trials, "trial")
        notes.append(f"The budget of {duration_text(search.budget or 0)} ended the search after {tried} of {planned}.")
    groups = [group.seeds for group in outcome.groups.values()]
    if outcome.best_model and outcome.best_model.trial.name not in outcome.groups:
        groups.append([outcome.best_model.trial])
    return notes + _few([text for seeds in groups if (text := _uneven_sentence(seeds))])


def _uneven_sentence(seeds: list[Trial]) -> str | None:
    part: Part = "test" if all("test" in trial.results for trial in seeds) else "select"
    results = [trial.results[part] for trial in seeds if part in trial.results]
    if not (uneven := [result.uneven_score for result in results if result.uneven_score is not None]):
        return None
    balanced = fmean(result.score for result in results)
    return (
        f"{seeds[0].name} learns from its queries: on the {'test' if part == 'test' else 'selection'} images it scores "
        f"{balanced:.2f} when they are balanced, and {fmean(uneven):.2f} when they are uneven."
    )


def details(outcome: Outcome) -> list[str]:
    """What the intervals cover, what would settle each open comparison, and how well a proxy ranked."""
    sentences = []
    if outcome.best_model and outcome.best_model.accuracies:
        sentences.append(
            "The best model is the checkpoint with the highest score on the selection images. Its seed is part of it, "
            "so its 95% intervals cover the sample of images alone, and its lead credits no method."
        )
    if outcome.overall:
        sentences.append("Settings are judged by the mean of their seeds, and their intervals cover the seeds too.")
    for each in (each for each in outcome.overall if each.is_open):
        seeds = max(len(outcome.groups[side].seeds) for side in (each.name, each.against))
        sentences.append(f"{each.name} against {each.against}: {outlook(each, seeds)}")
    if outcome.overall and outcome.record.manifest.study.search.proxy:
        sentences.append(proxy_sentence(outcome.record))
    return sentences
