"""A search's result in a few sentences."""

from cdcls.errors import counted
from cdcls.settings import AFTER_TRAINING
from search.record import Comparison, Record, Trial, Verdict, ranking
from search.record.entries import UNTUNED_CONTROLS
from search.wording.attribution import credit_sentences
from search.wording.early_scores import proxy_sentence
from search.wording.labels import duration_text, settings_text
from search.wording.names import CONTROLS, Names
from search.wording.sentences import (
    certainty_sentence,
    interval_text,
    lead_text,
    tuned_values,
    uneven_sentences,
    verdict_text,
)


def search_answer(record: Record, best: Trial, verdict: Verdict | None) -> list[str]:
    """Who won, by how much against each control, and what that is evidence for."""
    winner, names = ranking.original(record, best), Names(CONTROLS)
    is_control, is_tested = winner.kind == "control", verdict and verdict.winner and verdict.comparisons is not None
    if verdict and is_tested:
        who = f"{'not a searched trial, but ' if is_control else ''}{_described(winner, names)}"
        sentences = [f"The winner is {who}.", _lead_sentences(record, verdict, winner, names)]
    else:
        sentences = [f"Best so far: {_described(winner, names)}.", _so_far_sentences(best)]
    if record.manifest.cuts.search_ended:
        sentences.append(_budget_sentence(record))
    if is_control:
        if tuned := tuned_values(winner):
            sentences.append(f"Tuning chose that control's features and head: {settings_text(tuned)}.")
        sentences += _why_a_control(record, winner, verdict)
    if verdict and is_tested:
        sentences.append(_scores_sentence(record, verdict, winner))
        sentences += _comparison_sentences(record, winner, verdict, names)
        sentences += _gain_sentences(record, verdict.overall)
        if is_control:
            sentences += _best_searched_sentences(record, verdict, names)
        if winner.proxy:
            sentences.append(proxy_sentence(record))
    return sentences + uneven_sentences([best])


def _described(trial: Trial, names: Names) -> str:
    if trial.kind == "control":
        return f"the control {names.introduce(trial.name)}"
    return f"trial {trial.number} ({settings_text(trial.params) or 'the fixed settings'})"


def _lead_sentences(record: Record, verdict: Verdict, winner: Trial, names: Names) -> str:
    """The winner's lead over the control that comes closest to it, and how sure that is."""
    own = [each for each in verdict.overall if each.name == winner.name]
    if not own:
        return "It was not compared with a control on test images, so its lead may be luck."
    closest = min(own, key=lambda each: each.difference)
    accuracy = ranking.test_score(record, verdict.groups[winner.name])
    rival = "the best other control" if winner.kind == "control" else "the best control"
    return (
        f"Its accuracy on the test images is {accuracy:.2f}%, which is {lead_text(closest)} {rival}, "
        f"{names.introduce(closest.against)}. {certainty_sentence(closest)}"
    )


def _so_far_sentences(best: Trial) -> str:
    proxy = ", under the proxy" if best.proxy else ""
    return (
        f"Its accuracy on the selection images is {best.score:.2f}%{proxy}. "
        "It is not yet confirmed or tested, so its lead may be luck."
    )


def _budget_sentence(record: Record) -> str:
    search, tried = record.manifest.study.search, len(ranking.trials_of_kind(record, "search"))
    budget = duration_text(search.budget or 0)
    return f"The budget of {budget} ended the search after {tried} of {counted(search.planned_trials, 'trial')}."


def _comparison_sentences(record: Record, trial: Trial, verdict: Verdict, names: Names) -> list[str]:
    own = [each for each in verdict.overall if each.name == trial.name]
    against = "Against" if trial.name == verdict.winner else f"Trial {trial.number} against"
    sentences = [f"{against} {names.introduce(each.against)}: {verdict_text(each, verdict)}" for each in own]
    for control in ranking.trials_of_kind(record, "control"):
        if control.name == "baseline" and any(each.against == "baseline" for each in own):
            sentences += credit_sentences(record, trial, control, is_winner=trial.name == verdict.winner)
    return sentences


def _best_searched_sentences(record: Record, verdict: Verdict, names: Names) -> list[str]:
    for trial in ranking.trials_of_kind(record, "search"):
        score = ranking.test_score(record, verdict.groups.get(trial.name, []))
        if score is not None:
            scored = f"The best searched finalist, {_described(trial, names)}, has {score:.2f} on the test images."
            return [scored, *_comparison_sentences(record, trial, verdict, names)]
    return []


def _why_a_control(record: Record, control: Trial, verdict: Verdict | None) -> list[str]:
    searched = ranking.ranked(ranking.trials_of_kind(record, "search"))
    if not searched:
        return []
    confirmations = [ranking.seeds_of(record, trial) for trial in searched]
    if verdict and any(confirmations) and not any(map(ranking.ranked, confirmations)):
        return ["It won only because no searched finalist completed a confirmation."]
    ahead = sum(trial.results["select"].score > control.results["select"].score for trial in searched)
    if ahead:
        return [f"{counted(ahead, 'searched trial')} scored higher in the search, but no finalist did when confirmed."]
    return ["No searched trial beat that control."]


def _gain_sentences(record: Record, overall: list[Comparison]) -> list[str]:
    """How the winner's lead over the stock model divides into what tuning gave, and the rest."""
    tuning = next((each for each in overall if each.name == "tuned" and each.against in UNTUNED_CONTROLS), None)
    rest = next((each for each in overall if each.against == "tuned"), None)
    if tuning is None:
        return []
    sentences = [f"Features and head alone give {interval_text(tuning)}: {tuning.verdict}."]
    if record.manifest.study.model:
        added = "The searched settings add"
    elif any(name.startswith(AFTER_TRAINING) for name in record.manifest.study.space):
        added = "Training, with the searched features and head, adds"
    else:
        added = "Training adds"
    if rest:
        sentences.append(f"{added} {interval_text(rest)}: {rest.verdict}.")
    if record.manifest.source:
        sentences.append("A gain from the choice of features and head does not show that CD-CLS helps.")
    return sentences


def _scores_sentence(record: Record, verdict: Verdict, winner: Trial) -> str:
    assert verdict.winner
    numbers = verdict.groups[verdict.winner]
    trials = [record.trials[number] for number in numbers]
    text = f"The winner scored {winner.score:.2f} {'under the proxy' if winner.proxy else 'in the search'}"
    if trials[0].kind == "confirm" and len(trials) > 1:
        text += f", {ranking.mean_score(trials):.2f} over {len(trials)} fresh seeds"
    elif trials[0].kind == "confirm":
        text += f", {trials[0].score:.2f} when confirmed"
    tested = ranking.test_score(record, numbers)
    return text + ("." if tested is None else f", and {tested:.2f} on the test images.")
