"""A paired interval that covers training seeds and the finite pool of images, not just the episode sampler.

It is an infinitesimal jackknife over images (over groups, where there are groups) plus terms for
seeds; docs/statistics.md has the formulas. The shots of one target share its images, so their influences are
added before they are squared. Targets are independent.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse, stats

from cdcls.data.episodes import Episodes
from cdcls.satterthwaite import Term, satterthwaite_half_width

SeedModel = tuple[list[Term], float]  # one way to account for seeds: its terms, and its share of the error rate

_PAIRED_SHARE = 0.1  # of the error rate
_SETTLED_SHARE = 0.02  # of the error rate
_UNDERESTIMATED = 0.1  # the chance that seeds vary more than is assumed in deciding on further seeds
_WORTH_NARROWING = 1.2  # times the width that the images alone leave
_NEGLIGIBLE = 0.001  # a half-width of 0.1 points
_LUCKY_SHARE = 0.1  # of the luckier side's variance


@dataclass(eq=False)
class PairedOutcomes:
    """Two arms on the same episodes of one target and shot."""

    episodes: Episodes
    labels: np.ndarray  # (N,) of the pool
    groups: np.ndarray  # (N,) an ungrouped image is its own group
    reference: np.ndarray  # (seeds, E, way, queries) outcomes
    arm: np.ndarray  # the same; the number of seeds may differ

    def __post_init__(self) -> None:
        shared = min(self.reference.shape[1], self.arm.shape[1])  # finetuning runs fewer episodes
        self.episodes = self.episodes.first(shared)
        self.reference, self.arm = self.reference[:, :shared], self.arm[:, :shared]


class Interval(NamedTuple):
    difference: float  # arm minus reference, in points
    low: float
    high: float
    episode_ci95: float  # the customary half-width, over episodes alone
    images_error: float  # standard errors, to tell which of the two to get more of
    seeds_error: float

    @property
    def verdict(self) -> str:
        return "better" if self.low > 0 else "worse" if self.high < 0 else "no detectable difference"


def paired_interval(targets: Sequence[Sequence[PairedOutcomes]], level: float = 0.95, max_seeds: int = 0) -> Interval:
    """The mean difference over `targets`, each of which has a cell per shot.

    Where `wants_seeds` could have gone on to `max_seeds`, fewer seeds may have been stopped because they happened to
    agree. Their variance is then taken at its upper confidence bound, as it was in stopping.
    """
    cells = [cell for target in targets for cell in target]
    difference = _difference(cells)
    of_episodes = sum(_episode_variance(cell.arm.mean(0) - cell.reference.mean(0)) for cell in cells) / len(cells) ** 2
    of_images = [_image_term(target, 1 / len(cells)) for target in targets]
    half, of_seeds = _narrowest(of_images, _seed_terms(cells, max_seeds), 1 - level)
    errors = (math.sqrt(sum(part for part, _ in terms)) for terms in (of_images, of_seeds))
    values = (difference, difference - half, difference + half, 1.96 * math.sqrt(of_episodes), *errors)
    return Interval(*(100 * float(value) for value in values))


def wants_seeds(targets: Sequence[Sequence[PairedOutcomes]], level: float = 0.95) -> tuple[bool, bool]:
    """Whether the reference, and whether the arm, should get another seed. Ask it of selection images only.

    A seed has the same luck on the test images. Stopping where the interval first excludes zero, or where a few seeds
    happen to agree, would therefore leave it too narrow. So a comparison is settled only at a much smaller error rate,
    and the seeds' variances are taken at their upper confidence bounds.
    """
    cells = [cell for target in targets for cell in target]
    of_images = [_image_term(target, 1 / len(cells)) for target in targets]
    seed_models = _seed_terms(cells, trusted=math.inf)
    half, _ = _narrowest(of_images, seed_models, 1 - level)
    settled = abs(_difference(cells)) > _narrowest(of_images, seed_models, (1 - level) * _SETTLED_SHARE)[0]
    if settled or half < max(_WORTH_NARROWING * satterthwaite_half_width(of_images, 1 - level), _NEGLIGIBLE):
        return False, False

    sides = _accuracies(cells)
    luck = [_seed_term(side) if len(side) > 1 else (0, 1) for side in sides]
    notable = _LUCKY_SHARE * max(variance for variance, _ in luck)
    lucky = [bool(_at_most(term)[0] > notable) for term in luck]
    if all(lucky):  # with equally many seeds, the luck that they share cancels
        return len(sides[0]) <= len(sides[1]), len(sides[1]) <= len(sides[0])
    return lucky[0], lucky[1]


def _difference(cells: Sequence[PairedOutcomes]) -> float:
    reference, arm = _accuracies(cells)
    return float(arm.mean() - reference.mean())


def _accuracies(cells: Sequence[PairedOutcomes]) -> tuple[np.ndarray, np.ndarray]:
    """Of each seed of the reference, and of the arm."""
    reference = np.mean([cell.reference.mean((1, 2, 3)) for cell in cells], axis=0)
    return reference, np.mean([cell.arm.mean((1, 2, 3)) for cell in cells], axis=0)


def _narrowest(of_images: list[Term], seed_models: list[SeedModel], error_rate: float) -> tuple[float, list[Term]]:
    """The half-width, and the seeds' terms that gave it."""
    return min((satterthwaite_half_width(of_images + terms, share * error_rate), terms) for terms, share in seed_models)


def _seed_terms(cells: Sequence[PairedOutcomes], trusted: float) -> list[SeedModel]:
    """The ways to account for seeds, each with a share of the error rate, so that the narrowest may be taken.

    Arm by arm (Welch) has more degrees of freedom. Seed by seed cancels luck that both arms have from one seed,
    such as its random CLS token. Fewer than `trusted` seeds get their variance's upper bound.
    """

    def term(values: np.ndarray) -> Term:
        return _at_most(_seed_term(values)) if len(values) < trusted else _seed_term(values)

    reference, arm = _accuracies(cells)
    apart = [term(side) for side in (reference, arm) if len(side) > 1]
    if len(arm) == len(reference) > 1:
        return [(apart, 1 - _PAIRED_SHARE), ([term(arm - reference)], _PAIRED_SHARE)]
    return [(apart, 1)]


def _seed_term(values: np.ndarray) -> Term:
    return values.var(ddof=1) / len(values), len(values) - 1


def _at_most(term: Term) -> Term:
    variance, freedom = term
    return variance * freedom / stats.chi2.ppf(_UNDERESTIMATED, freedom), freedom


def _episode_variance(x: np.ndarray) -> float:
    return x.mean((1, 2)).var(ddof=1) / len(x)


def _image_term(cells: Sequence[PairedOutcomes], weight: float) -> Term:
    """One target's variance from its images and its episodes, and the degrees of freedom of that."""
    labels, groups = (np.unique(ids, return_inverse=True)[1] for ids in (cells[0].labels, cells[0].groups))
    sizes = np.bincount(labels)
    shares = sparse.csr_array((1 / sizes[labels], (labels, groups)))  # (classes, groups)
    concentration = shares.power(2).sum(1)
    # A class that is a single group has no spread to measure: its influences sum to zero under any factor.
    correction = (sizes - 1) / np.sqrt(np.where(concentration < 1 - 1e-9, 1 - concentration, 1))

    influence, noise, of_episodes = np.zeros(shares.shape[1]), 0.0, 0.0
    for cell in cells:
        x = cell.arm.mean(0) - cell.reference.mean(0)
        factors = correction / (sizes - cell.episodes.support.shape[2])
        total, squares = _influence(x, cell.episodes, labels, groups, shares, factors)
        influence += weight * total / len(x)
        noise += weight**2 * squares / len(x) ** 2
        of_episodes += weight**2 * _episode_variance(x)

    raw = float(influence @ influence)
    variance = max(0.0, raw - noise) + of_episodes
    freedom = min(shares.shape[1] - 1, (1 / concentration - 1).sum())
    return variance, max(4.0, freedom * (variance / raw) ** 2 if raw else freedom)


def _influence(
    x: np.ndarray,
    episodes: Episodes,
    labels: np.ndarray,
    groups: np.ndarray,
    shares: sparse.csr_array,
    factors: np.ndarray,
) -> tuple[np.ndarray, float]:
    """Of the matrix a[episode, group]: its column sums, and its sum of squares. It is never formed."""
    count, way, queries = x.shape
    shot, classes = episodes.support.shape[2], labels[episodes.support[:, :, 0]]
    present = np.zeros((count, len(factors)))
    np.put_along_axis(present, classes, 1, axis=1)
    means = x.mean((1, 2))
    residuals = means - present @ np.linalg.lstsq(present, means)[0]

    of_support = np.broadcast_to(residuals[:, None, None], episodes.support.shape)
    # A query is set against the others of its class in the episode, or against all if it is the only one.
    slots = episodes.answers(labels) + way * np.arange(count)[:, None, None]
    alike = np.bincount(slots.ravel())[slots]
    within = (alike * x - np.bincount(slots.ravel(), x.ravel())[slots]) / np.maximum(alike - 1, 1)
    of_queries = np.where(alike > 1, within / (way * queries), (x - means[:, None, None]) / (way * queries - 1))
    values = np.concatenate([of_support, of_queries], axis=2) * factors[labels[np.concatenate(episodes, axis=2)]]
    columns = groups[np.concatenate(episodes, axis=2)].ravel()
    rows = np.repeat(np.arange(count), way * (shot + queries))
    drawn = sparse.csr_array((values.ravel(), (rows, columns)), shape=(count, shares.shape[1]))
    expected = present * factors * shot * residuals[:, None]  # a = drawn − expected @ shares

    crossed = ((drawn @ shares.T).toarray() * expected).sum()
    squares = drawn.power(2).sum() - 2 * crossed + (expected @ (shares @ shares.T).toarray() * expected).sum()
    return drawn.sum(0) - expected.sum(0) @ shares, float(squares)
