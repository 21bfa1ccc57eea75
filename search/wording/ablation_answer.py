"""An ablation's result in a few sentences."""

from cdcls.errors import counted, first_few
from search.record import Comparison, Record, Verdict, ranking
from search.study import Study
from search.wording.labels import settings_text
from search.wording.names import Names
from search.wording.sentences import certainty_sentence, lead_text, verdict_text


def ablation_answer(record: Record, verdict: Verdict, seeds: str) -> list[str]:
    """The best arm, its lead, and then every comparison. `seeds` says how many an arm has."""
    study, overall = record.manifest.study, verdict.overall
    names = Names({arm: _arm_text(study, arm) for arm in study.arms})
    if not overall:
        return _uncompared_sentences(record, verdict, names)
    sentences = _best_arm_sentences(record, verdict, names)

    corrected = ", and widened the intervals to correct for multiple comparisons" if len(overall) > 1 else ""
    sentences.append(f"The study made {counted(len(overall), 'comparison')} with {seeds} an arm{corrected}.")
    for outcome in ("better", "worse"):
        decided = [each for each in overall if each.verdict == outcome]
        texts = [f"{_pair_text(each, names)} by {abs(each.difference):.2f} points" for each in decided]
        if texts:
            sentences.append(f"{outcome.capitalize()}: {first_few(texts, 8, '; ')}.")
    sentences += [f"{_pair_text(each, names)}: {verdict_text(each, verdict)}" for each in overall if each.is_open]
    return sentences


def _arm_text(study: Study, arm: str) -> str:
    return settings_text(study.arm_values(arm)) or "the study's fixed settings"


def _pair_text(comparison: Comparison, names: Names) -> str:
    return f"{names.introduce(comparison.name)} against {names.introduce(comparison.against)}"


def _uncompared_sentences(record: Record, verdict: Verdict, names: Names) -> list[str]:
    """Each tested arm's accuracy, and why there is no comparison."""
    scores = []
    for arm, numbers in verdict.groups.items():
        score = ranking.test_score(record, numbers)
        if score is not None:
            scores.append(f"The arm {names.introduce(arm)} has an accuracy of {score:.2f}% on the test images.")
    if not scores:
        return ["No arm has a score on the test images."]
    if verdict.pairs:
        return [" ".join(scores), "No arms were compared, because in each pair an arm has no score on the test images."]
    return [" ".join(scores), "It is the study's only arm. To compare it with another, add one to `arms`."]


def _best_arm_sentences(record: Record, verdict: Verdict, names: Names) -> list[str]:
    tested = {arm: ranking.test_score(record, numbers) for arm, numbers in verdict.groups.items()}
    if verdict.winner:
        best, images = verdict.winner, "selection"
    else:
        best, images = max(tested, key=lambda arm: tested[arm] or 0), "test"
    headline = f"The best arm on the {images} images is {names.introduce(best)}."

    own = [each for each in verdict.overall if each.name == best]
    own += [_reversed(each) for each in verdict.overall if each.against == best]
    if not own:
        return [headline, "It could not be compared with another arm, because a test failed."]
    closest = min(own, key=lambda each: each.difference)
    rival = names.introduce(closest.against)
    if len(own) > 1:
        rival += ", the best of the arms that it is compared with"
    lead = f"Its accuracy on the test images is {tested[best]:.2f}%, which is {lead_text(closest)} {rival}."
    return [headline, f"{lead} {certainty_sentence(closest)}"]


def _reversed(comparison: Comparison) -> Comparison:
    """The comparison as its other side sees it."""
    sides = {"name": comparison.against, "against": comparison.name}
    interval = {"difference": -comparison.difference, "low": -comparison.high, "high": -comparison.low}
    verdict = {"better": "worse", "worse": "better"}.get(comparison.verdict, comparison.verdict)
    return comparison.model_copy(update=sides | interval | {"verdict": verdict})
