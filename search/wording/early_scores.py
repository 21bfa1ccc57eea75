"""How well a search's cheap scores, at a rung or under the proxy, ranked the trials that also have a final one."""

from itertools import combinations
from typing import NamedTuple

from cdcls.errors import counted
from search.record import Record, Trial, ranking
from search.wording.labels import params_text

_LEAST_DIFFERENCE = 0.3  # points. The order of two trials that end closer than this does not matter


class ScorePair(NamedTuple):
    trial: Trial
    early: float
    final: float


class Agreement(NamedTuple):
    """Of all pairs of trials that end apart, how many the early scores put in the right and in the wrong order."""

    right: int
    wrong: int

    @property
    def misleads(self) -> bool:
        return self.wrong >= 3 and self.wrong > self.right


def agreement(pairs: list[ScorePair]) -> Agreement:
    apart = [(a, b) for a, b in combinations(pairs[:200], 2) if abs(a.final - b.final) >= _LEAST_DIFFERENCE]
    products = [(a.early - b.early) * (a.final - b.final) for a, b in apart]
    return Agreement(sum(each > 0 for each in products), sum(each < 0 for each in products))


def rung_pairs(record: Record, rung: int) -> list[ScorePair]:
    """The controls, and the searched trials that were not pruned."""
    trials = ranking.ranked_with_controls(record)
    scored = [trial for trial in trials if rung in trial.scores and rung < len(trial.curve)]
    return [ScorePair(trial, trial.scores[rung], trial.results["select"].score) for trial in scored]


def proxy_pairs(record: Record) -> list[ScorePair]:
    """The controls and the finalists, with their mean score at full size."""
    confirmed = {trial.of for trial in record.trials}
    trials = ranking.ranked([trial for trial in record.trials if trial.proxy and trial.number in confirmed])
    means = [(trial, ranking.mean_score(ranking.seeds_of(record, trial))) for trial in trials]
    return [ScorePair(trial, trial.results["select"].score, mean) for trial, mean in means if mean is not None]


def proxy_sentence(record: Record) -> str:
    right, wrong = agreement(proxy_pairs(record))
    text = f"The search ran under a proxy ({params_text(record.manifest.study.search.proxy)})"
    if not right + wrong:
        return f"{text}. No two confirmed trials are far enough apart to tell how well it ranks."
    return f"{text}, which put {right} of {counted(right + wrong, 'pair')} of confirmed trials in their final order."


def early_score_cautions(record: Record) -> list[str]:
    cautions, rungs = [], record.manifest.study.rungs()
    misleading = [rung for rung in rungs if agreement(rung_pairs(record, rung)).misleads]
    if misleading and any(trial.state == "pruned" for trial in record.trials):
        right, wrong = agreement(rung_pairs(record, misleading[-1]))
        later = [rung for rung in rungs if rung > misleading[-1]]
        remedy = f"search.first_rung: {later[0]}" if later else "search.early_stopping: none"
        cautions.append(
            f"Scores at epoch {misleading[-1]} put {wrong} of {right + wrong} pairs of complete trials in the wrong "
            f"order, so early stopping may have pruned the best trials. Search again with `{remedy}`."
        )
    if agreement(proxy_pairs(record)).misleads:
        cautions.append(
            "The proxy ranked most pairs of confirmed trials the wrong way round, so the search may have missed the "
            "best settings. The verdict itself holds. Search again with a `search.proxy` closer to the full training."
        )
    return cautions
