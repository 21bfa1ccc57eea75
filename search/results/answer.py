"""The result of a study in a few sentences."""

import math
from statistics import fmean
from typing import Any

from cdcls.errors import counted, some
from cdcls.settings import AFTER_TRAINING, Part
from search.record import Comparison, Record, Trial, Verdict
from search.record.entries import STOCK_CONTROLS
from search.results.credit import credit_sentences
from search.results.labels import params_text
from search.results.outlook import outlook
from search.schedule import ranking


def current_comparisons(record: Record) -> list[Comparison]:
    verdict = ranking.current_verdict(record)
    return (verdict.comparisons if verdict else None) or []


def distinct_comparisons(record: Record) -> list[Comparison]:
    """With one target, its comparisons only repeat the overall ones."""
    found = current_comparisons(record)
    several = len({each.target for each in found if each.target}) > 1
    return [each for each in found if several or each.target is None]


def coverage_text(record: Record) -> str:
    """What the intervals account for."""
    verdict = ranking.current_verdict(record)
    seeded = verdict and any(len(seeds) > 1 for seeds in verdict.groups.values())
    return f"{'training seeds and ' * bool(seeded)}the finite pool of images"


def test_score(record: Record, numbers: list[int]) -> float | None:
    tested = ranking.tested_trials(record, numbers)
    return fmean(trial.results["test"].score for trial in tested) if tested else None


def answer(record: Record) -> list[str]:
    head, best, verdict = record.head, ranking.best_trial(record), ranking.current_verdict(record)
    if head.kind == "ablation":
        return _ablation_answer(record)
    if best is None:
        return ["No trial has completed."]
    if head.kind == "train":
        tested = f" and {best.results['test'].score:.2f} on the test images" if "test" in best.results else ""
        tuned = f", with {params_text(chosen)}" if (chosen := _chosen(best)) else ""
        return [
            f"The trial scores {best.score:.2f} on the selection images{tested}{tuned}.",
            *_uneven_sentences([best]),
        ]

    found = ranking.original(record, best)
    chosen = _chosen(found)
    who = (
        f"the {found.name} control{f' ({params_text(chosen)})' if chosen else ''}"
        if found.kind == "control"
        else f"trial {found.number} ({params_text(found.params) or 'the fixed settings'})"
    )
    if not verdict or verdict.comparisons is None or not verdict.winner:
        sentences = [
            f"Best so far: {who}, with {best.score:.2f} on the selection images. It is not yet confirmed or tested."
        ]
    else:
        sentences = [f"The winner is {who}.", _scores_sentence(record, verdict, found.score)]
    if found.kind == "control":
        sentences[1:1] = _why_a_control(record, found)
    overall = [each for each in current_comparisons(record) if each.target is None]
    sentences += _comparison_sentences(record, found, overall, is_winner=True)
    sentences += _gain_sentences(record, overall)
    if verdict and found.kind == "control":
        sentences += _best_searched_sentences(record, verdict, overall)
    return sentences + _uneven_sentences([best])


def _comparison_sentences(record: Record, trial: Trial, overall: list[Comparison], *, is_winner: bool) -> list[str]:
    own = [each for each in overall if each.name == trial.name]
    sentences = [f"Against {each.against}: {_verdict_text(record, each)}" for each in own]
    for control in ranking.of_kind(record, "control"):
        if control.name == "baseline" and any(each.against == "baseline" for each in own):
            sentences += credit_sentences(record, trial, control, is_winner=is_winner)
    return sentences


def _best_searched_sentences(record: Record, verdict: Verdict, overall: list[Comparison]) -> list[str]:
    for trial in ranking.of_kind(record, "search"):
        if (score := test_score(record, verdict.groups.get(trial.name, []))) is not None:
            settings = params_text(trial.params) or "the fixed settings"
            scored = (
                f"The best searched finalist, trial {trial.number} ({settings}), has {score:.2f} on the test images."
            )
            return [scored, *_comparison_sentences(record, trial, overall, is_winner=False)]
    return []


def _chosen(trial: Trial) -> dict[str, Any]:
    """By tuning, less what has no effect."""
    return {name: value for name, value in trial.params.items() if name in trial.tune}


def _why_a_control(record: Record, control: Trial) -> list[str]:
    searched = ranking.ranked(ranking.of_kind(record, "search"))
    if not searched:
        return []
    confirmations = [ranking.seeds_of(record, trial) for trial in searched]
    if ranking.current_verdict(record) and any(confirmations) and not any(map(ranking.ranked, confirmations)):
        return ["It won only because no searched finalist completed a confirmation."]
    ahead = sum(trial.results["select"].score > control.results["select"].score for trial in searched)
    if ahead:
        return [f"{counted(ahead, 'searched trial')} scored higher in the search, but no finalist did when confirmed."]
    return ["No searched trial beat that control."]


def _verdict_text(record: Record, comparison: Comparison) -> str:
    text, verdict = f"{comparison.verdict}, {interval_text(comparison)}.", ranking.current_verdict(record)
    return f"{text} {outlook(comparison, verdict)}" if verdict and comparison.is_open else text


def _gain_sentences(record: Record, overall: list[Comparison]) -> list[str]:
    """How the winner's lead over the stock model divides into what tuning gave, and the rest."""
    tuning = next((each for each in overall if each.name == "tuned" and each.against in STOCK_CONTROLS), None)
    rest = next((each for each in overall if each.against == "tuned"), None)
    if tuning is None:
        return []
    sentences = [f"Features and head alone give {interval_text(tuning)}: {tuning.verdict}."]
    if record.head.study.model:
        added = "The searched settings add"
    elif any(name.startswith(AFTER_TRAINING) for name in record.head.study.space):
        added = "Training, with the searched features and head, adds"
    else:
        added = "Training adds"
    if rest:
        sentences.append(f"{added} {interval_text(rest)}: {rest.verdict}.")
    if record.head.source:
        sentences.append("Tuning is no evidence for CD-CLS.")
    return sentences


def _uneven_sentences(trials: list[Trial]) -> list[str]:
    """For those of the trials that are transductive, by name."""
    sentences = []
    for name in dict.fromkeys(trial.name for trial in trials):
        own = [trial for trial in trials if trial.name == name]
        part: Part = "test" if all("test" in trial.results for trial in own) else "select"
        results = [trial.results[part] for trial in own if part in trial.results]
        if uneven := [result.uneven_score for result in results if result.uneven_score is not None]:
            balanced = fmean(result.score for result in results if result.uneven)
            sentences.append(
                f"{name} learns from its queries: on the {'test' if part == 'test' else 'selection'} images it scores "
                f"{balanced:.2f} when they are balanced, and {fmean(uneven):.2f} when they are uneven."
            )
    return sentences


def interval_text(comparison: Comparison) -> str:
    interval = f"{level_text(comparison)} interval {comparison.low:+.2f} to {comparison.high:+.2f}"
    return f"{comparison.difference:+.2f} points ({interval})"


def level_text(comparison: Comparison) -> str:
    """95%, or more where the interval is corrected for the number of comparisons."""
    return f"{math.floor(round(1e4 * comparison.level, 6)) / 100:g}%"


def _scores_sentence(record: Record, verdict: Verdict, searched: float | None) -> str:
    assert verdict.winner
    numbers = verdict.groups[verdict.winner]
    trials = [record.trials[number] for number in numbers]
    text = f"It scored {searched:.2f} in the search"
    if trials[0].kind == "confirm" and len(trials) > 1:
        text += f", {ranking.mean_score(trials):.2f} over {len(trials)} fresh seeds"
    elif trials[0].kind == "confirm":
        text += f", {trials[0].score:.2f} when confirmed"
    tested = test_score(record, numbers)
    text += "." if tested is None else f", and {tested:.2f} on the test images."
    if all(len(seeds) < 2 for seeds in verdict.groups.values()) and record.head.source:
        text += " Seeds were not varied, so the intervals leave out the luck of training."
    return text


def _ablation_answer(record: Record) -> list[str]:
    study, overall = record.head.study, [each for each in current_comparisons(record) if each.target is None]
    if not overall:
        ended = sum(not trial.unfinished for trial in record.trials)
        return [f"{ended} of {counted(len(record.trials), 'trial')} have ended, and no arms have been compared."]
    corrected = ", corrected for their number" if len(overall) > 1 else ""
    most = max(len(trials) for trials in ranking.arms(record).values())
    seeds = f"{study.seeds} to {most} seeds" if most > study.seeds else counted(study.seeds, "seed")
    sentences = [f"{counted(len(overall), 'comparison')} on test images, {seeds} an arm{corrected}."]
    for verdict in ("better", "worse"):
        if found := [
            f"{each.name} against {each.against} ({each.difference:+.2f})"
            for each in overall
            if each.verdict == verdict
        ]:
            sentences.append(f"{verdict.capitalize()}: {some(found, 8, '; ')}.")
    sentences += [
        f"{each.name} against {each.against}: {_verdict_text(record, each)}" for each in overall if each.is_open
    ]
    if study.seeds == 1 and record.head.source:
        sentences.append("Seeds were not varied, so the intervals leave out the luck of training.")
    return sentences + _uneven_sentences(ranking.of_kind(record, "arm"))
