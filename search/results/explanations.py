"""What a result is evidence for, what would settle it, and how far its cheap scores can be trusted."""

import math
from itertools import combinations
from typing import NamedTuple

from cdcls.errors import counted, first_few
from cdcls.settings import TrialSettings
from search.labels import folder_text, params_text
from search.record import Comparison, Record, Trial, ranking

CD_CLS = "CD-CLS"
_RANDOM_TOKEN = "a random CLS token"
_METHOD_GROUPS = ("domains.", "attention.", "registers.", "unlabelled.", "methods.", "losses.")

_ERRORS_TO_DETECT = 2.8  # standard errors that a difference needs to be found four times in five
_OUT_OF_REACH = 100  # times the images, or seeds
_LEAST_DIFFERENCE = 0.3  # points. The order of two trials that end closer than this does not matter


def methods_in(settings: TrialSettings) -> list[str]:
    """The names of the methods that act in a training."""
    if not settings.train.epochs:
        return []
    acting = {
        CD_CLS: settings.domains.count,
        _RANDOM_TOKEN: settings.cls.init == "random" and not settings.domains.count,
        "attention temperature": settings.attention.drop,
        "random registers": settings.registers.count or settings.registers.replace_,
        "contrastive training": settings.unlabelled.weight,
    }
    acting |= {f"methods.{name}": method.enabled for name, method in settings.methods.items()}
    acting |= {f"losses.{name}": term.weight != 0 for name, term in settings.losses.items()}
    return [name for name, acts in acting.items() if acts]


def credit_sentence(record: Record, trial: Trial, baseline: Trial) -> str:
    """What a trial's lead over the baseline is evidence for. It credits a method only if nothing else differs."""
    who = f"Trial {trial.number}" if trial.kind == "search" else f"The control {trial.name}"
    if not trial.settings.train.epochs:
        return f"{who} was not trained, so its lead is no evidence for CD-CLS or any other training method."
    differences = _differences(record, trial, baseline)
    if len(differences) > 1:
        return (
            f"{who} differs from the baseline in several things ({first_few(differences)}), so its lead credits none "
            f"of them. To tell them apart, run `cdcls ablate --from {folder_text(record)} --trial {trial.number} --out "
            "NEW`."
        )
    if not differences:
        return f"{who} has the baseline's training, so its lead credits no method."
    limit = "" if differences == [CD_CLS] else " It is no evidence for CD-CLS."
    return f"{who} differs from the baseline in {differences[0]} alone, so its lead measures that.{limit}"


def _differences(record: Record, trial: Trial, baseline: Trial) -> list[str]:
    """The trial's methods, and its other settings that are not the baseline's. Both are tuned alike."""
    methods, theirs = methods_in(trial.settings), baseline.settings.dotted()
    covered = (*_METHOD_GROUPS, "cls.") if {CD_CLS, _RANDOM_TOKEN} & set(methods) else _METHOD_GROUPS
    without_effect = record.manifest.study.space.keys() - trial.params.keys()
    ignored = {"train.seed", *trial.tune, *without_effect}
    differing = [name for name, value in trial.settings.dotted().items() if value != theirs.get(name)]
    return methods + [name for name in differing if name not in ignored and not name.startswith(covered)]


def outlook(comparison: Comparison, seeds: int) -> str:
    """What an undecided comparison rules out, and how many seeds or images would settle it."""
    low, high = comparison.low, comparison.high
    assert low is not None and high is not None
    if low == high:
        return "Both give every query the same label."
    gain, loss = (math.ceil(100 * bound) / 100 for bound in (high, -low))
    return (
        f"The interval rules out a gain of more than {gain:.2f} points and a loss of more than {loss:.2f}. "
        f"{_what_settles(comparison, seeds)}"
    )


def seeds_to_settle(comparison: Comparison, seeds: int) -> int | None:
    """About how many seeds would settle a comparison that has `seeds` now. None if the images leave them no room."""
    allowed, of_images, of_seeds = _variances(comparison)
    if not of_seeds or of_images >= allowed / 2 or of_images + of_seeds >= _OUT_OF_REACH * allowed:
        return None
    return max(seeds + 2, math.ceil(seeds * of_seeds / (allowed - of_images)))  # few seeds also widen t


def _variances(comparison: Comparison) -> tuple[float, float, float]:
    """The variance at which the difference would be detected, and the present ones of images and of seeds."""
    return (comparison.difference / _ERRORS_TO_DETECT) ** 2, comparison.images_error**2, comparison.seeds_error**2


def _what_settles(comparison: Comparison, seeds: int) -> str:
    allowed, of_images, of_seeds = _variances(comparison)
    if of_images + of_seeds >= _OUT_OF_REACH * allowed:
        return f"A difference this small would take over {_OUT_OF_REACH} times the seeds and images to settle."
    if needed := seeds_to_settle(comparison, seeds):
        return f"If the difference is as measured, about {needed} seeds would settle it."
    times = max(2, math.ceil((of_images + of_seeds) / allowed))
    and_seeds = f", and {times * seeds} seeds," if of_seeds > allowed / 4 else ""
    return f"If the difference is as measured, about {times} times the test images{and_seeds} would settle it."


class Agreement(NamedTuple):
    """Of all pairs of trials that end apart, how many a cheaper score put in the right and in the wrong order."""

    right: int
    wrong: int

    @property
    def misleads(self) -> bool:
        return self.wrong >= 3 and self.wrong > self.right


def _agreement(scores: list[tuple[float, float]]) -> Agreement:
    """`scores` has each trial's cheap score and its final one."""
    gaps = [(one[0] - other[0], one[1] - other[1]) for one, other in combinations(scores[:200], 2)]
    products = [cheap * final for cheap, final in gaps if abs(final) >= _LEAST_DIFFERENCE]
    return Agreement(sum(each > 0 for each in products), sum(each < 0 for each in products))


def rung_agreement(record: Record, rung: int) -> Agreement:
    """Among the controls, and the searched trials that were not pruned."""
    trials = [trial for trial in ranking.ranked_with_controls(record) if rung in trial.scores]
    return _agreement([(each.scores[rung], each.results["select"].score) for each in trials if rung < len(each.curve)])


def proxy_agreement(record: Record) -> Agreement:
    """Among the controls and the finalists, with their mean score at full size."""
    confirmed = {trial.of for trial in record.trials}
    trials = ranking.ranked([trial for trial in record.trials if trial.proxy and trial.number in confirmed])
    means = [(trial, ranking.mean_score(ranking.seeds_of(record, trial))) for trial in trials]
    return _agreement([(trial.results["select"].score, mean) for trial, mean in means if mean is not None])


def proxy_sentence(record: Record) -> str:
    right, wrong = proxy_agreement(record)
    text = f"The search ran under a proxy ({params_text(record.manifest.study.search.proxy)})"
    if not right + wrong:
        return f"{text}. No two confirmed trials are far enough apart to tell how well it ranks."
    return f"{text}, which put {right} of {counted(right + wrong, 'pair')} of confirmed trials in their final order."
