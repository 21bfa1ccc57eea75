"""What each axis does to the score: a sum of one curve per axis, fitted to final scores.

Each curve has its own prior scale (a grouped horseshoe), so that an axis without effect flattens out. The noise is
Student's t, so that one diverged trial bends nothing. Gibbs sampling gives the posterior; docs/statistics.md has more.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from search.record import Record, Trial, ranking
from search.study import Axis, Range

FEWEST_TO_FIT, FEWEST_TO_RANK = 6, 12
_FOLDS, _DRAWS, _BURN_IN = 5, 600, 100
_KNOTS, _MOST_CHOICES, _NOISE_FREEDOM = 7, 12, 4


class Scores(NamedTuple):
    scores: np.ndarray  # (trials,)
    values: dict[str, list[Any]]  # axis → each trial's value, or None where it had no effect


class Effect(NamedTuple):
    """The score along one axis, with the others as they were on average."""

    values: list[Any]
    draws: np.ndarray  # (draws, values)

    def size(self) -> tuple[float, float, float]:
        """From its worst value to its best, in points, with a 99% interval: the two are picked among many."""
        mean = self.draws.mean(0)
        gains = self.draws[:, mean.argmax()] - self.draws[:, mean.argmin()]
        low, high = np.percentile(gains, [0.5, 99.5])
        return gains.mean(), low, high


class Effects(NamedTuple):
    of_axes: dict[str, Effect]
    explained: float  # the share of the variance of held-out trials
    ranked: list[str]  # the largest effect first; empty unless the model predicts held-out trials


def final_scores(record: Record) -> Scores:
    """The searched trials that finished, best first. Scores at rungs are left out: a late winner is behind there."""
    trials = ranking.ranked(ranking.trials_of_kind(record, "search"))
    values = {name: axis_values(record, name, trials) for name in record.manifest.study.space}
    return Scores(np.array([trial.score for trial in trials]), values)


def axis_values(record: Record, name: str, trials: list[Trial]) -> list[Any]:
    """Each trial's value on an axis, or None where it had no effect."""
    since = _searched_since(record, name)
    return [(trial.params if trial.created >= since else trial.settings.dotted()).get(name) for trial in trials]


def _searched_since(record: Record, name: str) -> float:
    """The start of the first launch with this axis. Before, the setting was fixed, and is not among the `params`."""
    first = next((trial.created for trial in record.trials if name in trial.params), 0)
    return max((launch.started for launch in record.manifest.launches if launch.started <= first), default=0)


def tried_values(axis: Axis, values: list[Any]) -> list[Any]:
    """In the axis's order, and then any that it no longer has."""
    tried = list({repr(value): value for value in values if value is not None}.values())
    if isinstance(axis, Range):
        return sorted(value for value in tried if isinstance(value, int | float))
    return sorted(tried, key=lambda value: axis.index(value) if value in axis else len(axis))


def fit_effects(space: dict[str, Axis], data: Scores) -> Effects:
    scores = data.scores
    tried = {name: tried_values(axis, data.values[name]) for name, axis in space.items()}
    tried = {name: values for name, values in tried.items() if len(values) > 1}
    if len(scores) < FEWEST_TO_FIT or not np.ptp(scores) or not tried:
        return Effects({}, 0.0, [])
    bases, columns = {}, [np.ones((len(scores), 1))]
    for name, values in tried.items():
        bases[name], of_trials = _centred(_basis(space[name], values), values, data.values[name])
        columns.append(of_trials)
    design, groups = np.hstack(columns), np.repeat(np.arange(len(columns)), [each.shape[1] for each in columns])

    rng = np.random.default_rng(0)
    folds = rng.permutation(len(scores)) % _FOLDS
    seen = folds != np.arange(_FOLDS + 1)[:, None]  # a fit without each fold, and one on all trials
    weights = _posterior(design, groups, scores, seen, rng)
    curves = {
        name: Effect(tried[name], weights[:, -1, :1] + weights[:, -1, groups == group] @ basis.T)
        for group, (name, basis) in enumerate(bases.items(), start=1)
    }

    errors = (scores - np.einsum("np,np->n", design, weights.mean(0)[folds])) ** 2
    errors_of_mean = (scores - (seen @ scores / seen.sum(1))[folds]) ** 2
    gains = errors_of_mean - errors
    predicts = len(scores) >= FEWEST_TO_RANK and gains.mean() > stats.t.ppf(0.95, len(scores) - 1) * stats.sem(gains)
    ranked = sorted(curves, key=lambda name: -curves[name].size()[0])
    clear = predicts and curves[ranked[0]].size()[1] > 0
    return Effects(curves, 1 - errors.sum() / errors_of_mean.sum(), ranked if clear else [])


def _basis(axis: Axis, values: list[Any]) -> np.ndarray:
    """(values, features). Choices are unrelated. Along a range, the curve takes a random step between knots."""
    if isinstance(axis, Range):
        places = np.array([axis.position(value) for value in values])
    elif len(values) > _MOST_CHOICES and all(isinstance(value, int | float) for value in values):
        places = stats.rankdata(values)
    else:
        return np.eye(len(values))
    few = isinstance(values[0], int) and len(values) <= _MOST_CHOICES
    knots = places if few else np.linspace(places.min(), places.max(), _KNOTS)
    return np.column_stack([np.interp(places, knots[i : i + 2], [0, 1]) for i in range(len(knots) - 1)])


def _centred(basis: np.ndarray, values: list[Any], of_trials: list[Any]) -> tuple[np.ndarray, np.ndarray]:
    """The basis at unit size, and each trial's row of it. A trial without the axis gets zeros: the average effect."""
    places = {repr(value): place for place, value in enumerate(values)}
    rows = np.array([places.get(repr(value), -1) for value in of_trials])
    basis = (basis - basis[rows[rows >= 0]].mean(0)) / (np.sqrt(basis.var(0).sum()) or 1)
    return basis, basis[rows] * (rows >= 0)[:, None]


def _posterior(
    design: np.ndarray, groups: np.ndarray, scores: np.ndarray, seen: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """(draws, fits, features) weights, each fit from the trials that it has `seen`. Group 0 is the intercept."""

    def inverse_gamma(shape: Any, scale: np.ndarray) -> np.ndarray:
        return scale / rng.gamma(shape, size=scale.shape)

    y, members = (scores - scores.mean()) / scores.std(), np.eye(groups.max() + 1)[groups]
    noise, trust = np.ones((len(seen), 1)), seen.astype(float)  # each trial's precision is trust / noise
    variances, draws = np.full((len(seen), members.shape[1]), 0.25), []
    for _ in range(_BURN_IN + _DRAWS):
        variances[:, 0] = 1e4
        weighted = design.T * (trust / noise)[:, None]
        precision = weighted @ design + np.eye(len(groups)) / variances[:, None, groups]
        shake = np.linalg.cholesky(precision) @ rng.normal(size=(*precision.shape[:2], 1))
        weights = np.linalg.solve(precision, weighted @ y[:, None] + shake)[..., 0]
        draws.append(weights)

        # A half-Cauchy scale of 0.5 is an inverse gamma whose own scale is one too.
        mixing = inverse_gamma(1, 4 + 1 / variances)
        variances = inverse_gamma((members.sum(0) + 1) / 2, 1 / mixing + weights**2 @ members / 2).clip(1e-8)
        squares = (y - weights @ design.T) ** 2
        noise = inverse_gamma(seen.sum(1, keepdims=True) / 2 + 1, (trust * squares).sum(1, keepdims=True) / 2 + 0.01)
        trust = seen / inverse_gamma((_NOISE_FREEDOM + 1) / 2, (_NOISE_FREEDOM + squares / noise) / 2)
    return np.array(draws[_BURN_IN:]) * scores.std() + np.where(groups == 0, scores.mean(), 0)
