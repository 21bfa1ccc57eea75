"""A paired interval that covers training seeds and the finite pool of images, not just the episode sampler.

It is an infinitesimal jackknife over images (over groups, where there are groups) plus terms for
seeds. An image's influence is what the episodes that hold it gain over the others. The shots of one target share its
images, so their influences are added before they are squared. Targets are independent.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse, special, stats

from cdcls.data.episodes import Episodes

Term = tuple[float, float]  # a variance, and its degrees of freedom
SeedModel = tuple[list[Term], float]  # one way to account for seeds: its terms, and its share of the error rate

_FEWEST_FREE_GROUPS = 2  # of a class, beside those in a support. With fewer, their spread cannot be measured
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


@dataclass(eq=False)
class Outcomes:
    """One model, or the seeds of one arm, on the episodes of one target and shot."""

    episodes: Episodes
    labels: np.ndarray  # (N,) of the pool
    groups: np.ndarray  # (N,)
    right: np.ndarray  # (seeds, E, way, queries)

    def against(self, reference: np.ndarray) -> PairedOutcomes:
        return PairedOutcomes(self.episodes, self.labels, self.groups, reference, self.right)


class AccuracyInterval(NamedTuple):
    accuracy: float  # percent
    low: float | None  # None where the images are of too few groups
    high: float | None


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
    of_images = [_image_term(target, 1 / len(cells)) for target in targets]
    half, of_seeds = _narrowest(of_images, _seed_terms(cells, max_seeds), 1 - level)
    return Interval(
        difference=100 * difference,
        low=100 * (difference - half),
        high=100 * (difference + half),
        episode_ci95=episode_interval(*(cell.arm.mean(0) - cell.reference.mean(0) for cell in cells)),
        images_error=100 * math.sqrt(sum(variance for variance, _ in of_images)),
        seeds_error=100 * math.sqrt(sum(variance for variance, _ in of_seeds)),
    )


def episode_interval(*outcomes: np.ndarray) -> float:
    """Half-width of the customary 95% interval of the mean accuracy. It covers the sampler, not the images."""
    return 100 * 1.96 * math.sqrt(sum(map(_episode_variance, outcomes))) / len(outcomes)


def accuracy_interval(targets: Sequence[Sequence[Outcomes]], max_seeds: int = 0) -> AccuracyInterval:
    """The mean accuracy over `targets`, each of which has a cell per shot, with its 95% interval.

    The interval is symmetric in the log-odds, so it stays between 0 and 100. It also allows for a kind of image that
    is too rare to be in the sample, which no spread within the sample can show.
    """
    # An accuracy is the difference from a model that is always wrong.
    paired = [[cell.against(np.zeros_like(cell.right[:1])) for cell in target] for target in targets]
    interval = paired_interval(paired, max_seeds=max_seeds)
    if has_too_few_groups(paired):
        return AccuracyInterval(interval.difference, None, None)
    mean, half = interval.difference / 100, (interval.high - interval.difference) / 100
    seen_share = 0.025 ** (1 / sum(len(np.unique(target[0].groups)) for target in targets))
    low, high = mean * seen_share, 1 - (1 - mean) * seen_share
    if 0 < mean < 1:
        odds, reach = special.logit(mean), half / (mean * (1 - mean))
        low, high = min(low, special.expit(odds - reach)), max(high, special.expit(odds + reach))
    return AccuracyInterval(interval.difference, 100 * float(low), 100 * float(high))


def has_too_few_groups(targets: Sequence[Sequence[PairedOutcomes]]) -> bool:
    """Whether a typical class of some target has too few independent images for an interval to be true."""
    counts = [_group_counts(cell) for target in targets for cell in target]
    return any(np.median(groups - in_support) < _FEWEST_FREE_GROUPS - 1e-9 for groups, in_support in counts)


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
    if settled or half < max(_WORTH_NARROWING * _half_width(of_images, 1 - level), _NEGLIGIBLE):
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
    """The half-width, and the seeds' terms that gave it.

    Images and seeds each get their own t quantile (Banerjee's rule). Under a common one, a few seeds that happen to
    agree would borrow the images' many degrees of freedom, and the interval would be too narrow.
    """
    return min(
        (math.hypot(_half_width(of_images, share * error_rate), _half_width(of_seeds, share * error_rate)), of_seeds)
        for of_seeds, share in seed_models
    )


def _half_width(terms: list[Term], error_rate: float) -> float:
    """Half of the t interval of a sum of estimated variances, with Satterthwaite's degrees of freedom."""
    variance, spread = sum(part for part, _ in terms), sum(part**2 / freedom for part, freedom in terms)
    return stats.t.ppf(1 - error_rate / 2, variance**2 / spread) * math.sqrt(variance) if spread else 0.0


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
    correction = 1 / np.sqrt(np.where(concentration < 1 - 1e-9, 1 - concentration, 1))

    influence, noise, of_episodes = np.zeros(shares.shape[1]), 0.0, 0.0
    for cell in cells:
        x = cell.arm.mean(0) - cell.reference.mean(0)
        factors = correction * _finite_pool_factors(cell)
        total, squares = _influence(x, cell.episodes, labels, groups, shares, factors)
        influence += weight * total / len(x)
        noise += weight**2 * squares / len(x) ** 2
        of_episodes += weight**2 * _episode_variance(x)

    raw = float(influence @ influence)
    variance = max(0.0, raw - noise) + of_episodes
    freedom = min(shares.shape[1] - 1, (1 / concentration - 1).sum())
    return variance, max(4.0, freedom * (variance / raw) ** 2 if raw else freedom)


def _group_counts(cell: PairedOutcomes) -> tuple[np.ndarray, np.ndarray]:
    """For each class, the number of equal groups that its images are worth, and how many of them a support holds."""
    labels, support = np.unique(cell.labels, return_inverse=True)[1], cell.episodes.support
    (owners, _), group_sizes = np.unique([labels, cell.groups], axis=1, return_counts=True)
    groups = np.bincount(labels) ** 2 / np.bincount(owners, group_sizes**2)
    repeats = (np.diff(np.sort(cell.groups[support]), axis=2) == 0).sum(2).ravel()
    drawn = labels[support[:, :, 0]].ravel()
    times_drawn = np.bincount(drawn, minlength=len(groups)).clip(1)
    return groups, support.shape[2] - np.bincount(drawn, repeats, len(groups)) / times_drawn


def _finite_pool_factors(cell: PairedOutcomes) -> np.ndarray:
    """(2, classes) what turns an image's measured influence, as support and as a query, into its true one.

    What is in the support cannot be a query, which hides a part of its influence. That holds for single images, or
    for whole groups where the episodes keep those apart.
    """
    sizes, shot = np.unique(cell.labels, return_counts=True)[1], cell.episodes.support.shape[2]
    of_support = (sizes - 1) / (sizes - shot)
    support, query = (cell.groups[rows] for rows in cell.episodes)
    apart = (cell.groups.max() + 1) * np.arange(len(support))[:, None, None]  # from the groups of other episodes
    if np.isin(query + apart, support + apart).any():
        return np.stack([of_support, of_support])

    groups, in_support = _group_counts(cell)
    others, free = np.maximum(groups - 1, 1), np.maximum(groups - in_support, 1)
    free_images = np.maximum(free * sizes / groups, 2)
    measured = (1 - in_support / (free * others)) * free_images / (free_images - 1)
    return np.stack([of_support, (1 + of_support * shot / others) / np.maximum(measured, 0.3)])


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
    present = np.zeros((count, factors.shape[1]))
    np.put_along_axis(present, classes, 1, axis=1)
    means = x.mean((1, 2))
    residuals = means - present @ np.linalg.lstsq(present, means)[0]

    of_support = np.broadcast_to(residuals[:, None, None], episodes.support.shape)
    # A query is set against the others of its class in the episode, or against all if it is the only one.
    slots = episodes.answers(labels) + way * np.arange(count)[:, None, None]
    alike = np.bincount(slots.ravel())[slots]
    within = (alike * x - np.bincount(slots.ravel(), x.ravel())[slots]) / np.maximum(alike - 1, 1)
    of_queries = np.where(alike > 1, within / (way * queries), (x - means[:, None, None]) / (way * queries - 1))
    scaled = of_support * factors[0, labels[episodes.support]], of_queries * factors[1, labels[episodes.query]]
    values = np.concatenate(scaled, axis=2)
    columns = groups[np.concatenate(episodes, axis=2)].ravel()
    rows = np.repeat(np.arange(count), way * (shot + queries))
    drawn = sparse.csr_array((values.ravel(), (rows, columns)), shape=(count, shares.shape[1]))
    expected = present * factors[0] * shot * residuals[:, None]  # a = drawn − expected @ shares

    crossed = ((drawn @ shares.T).toarray() * expected).sum()
    squares = drawn.power(2).sum() - 2 * crossed + (expected @ (shares @ shares.T).toarray() * expected).sum()
    return drawn.sum(0) - expected.sum(0) @ shares, float(squares)


# Scoring one label per image: accuracy, recall, and an interval for their mean.


def class_balance(labels: np.ndarray) -> np.ndarray:
    """(N,) weights that sum to 1, and to the same in each class."""
    counts = np.bincount(labels)
    return 1 / (np.count_nonzero(counts) * counts[labels])


def scored(truth: np.ndarray, predicted: np.ndarray, units: np.ndarray, classes: Sequence[str]) -> dict[str, Any]:
    """Accuracy, recall and confusion, in percent. A class without images has no part in the balanced accuracy."""
    confusion = np.zeros((len(classes), len(classes)), int)
    np.add.at(confusion, (truth, predicted), 1)
    recall = {classes[label]: 100 * confusion[label, label] / confusion[label].sum() for label in np.unique(truth)}
    low, high = balanced_interval(predicted == truth, truth, units)
    return {
        "balanced_accuracy": float(np.mean(list(recall.values()))),
        "low": 100 * low,
        "high": 100 * high,
        "accuracy": 100 * float(np.mean(predicted == truth)),
        "images": len(truth),
        "classes": len(classes),
        "labels": list(classes),
        "recall": recall,
        "confusion": confusion.tolist(),
    }


def balanced_interval(right: np.ndarray, labels: np.ndarray, units: np.ndarray) -> tuple[float, float]:
    """Clopper and Pearson's 95% interval, for the number of independent images that these are worth.

    That is at most what the class weights leave of the images, and at least what they leave of the units. In between
    it follows from how much the units differ, after Korn and Graubard.
    """
    weights, units = class_balance(labels), np.unique(units, return_inverse=True)[1]
    mean, count = float(np.average(right, weights=weights)), units.max() + 1
    size, most = 1 / np.square(np.bincount(units, weights)).sum(), 1 / np.square(weights).sum()
    variance = np.square(np.bincount(units, weights * (right - mean))).sum()
    if count > 1 and variance > 0:
        few_units = (count - 1) / count * (stats.norm.ppf(0.975) / stats.t.ppf(0.975, count - 1)) ** 2
        size = np.clip(few_units * mean * (1 - mean) / variance, size, most)
    hits, misses = size * mean, size * (1 - mean)
    low = stats.beta.ppf(0.025, hits, misses + 1) if right.any() else 0
    high = stats.beta.ppf(0.975, hits + 1, misses) if not right.all() else 1
    return float(low), float(high)
