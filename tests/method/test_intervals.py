import numpy as np
import pytest
from scipy import stats

from benchmarks.statistics.coverage import ADVANTAGE, best_of_many, simulate
from cdcls.data.episodes import sample_episodes
from cdcls.fewshot import PairedOutcomes, paired_interval
from cdcls.fewshot.intervals import Outcomes, accuracy_interval, wants_seeds


def random_cell(seed=0, seeds=3):
    rng, labels = np.random.default_rng(seed), np.arange(72) // 12
    groups, episodes = rng.integers(0, 30, 72), sample_episodes(labels, 3, 2, 4, 80, seed)
    reference, arm = (rng.random((seeds, 80, 3, 4)) < rng.random(72)[episodes.query] for _ in range(2))
    return PairedOutcomes(episodes, labels, groups, reference, arm)


@pytest.mark.parametrize("shared_luck", [False, True])
def test_the_interval_equals_its_formulas_written_as_loops(shared_luck):
    cell = random_cell()
    if shared_luck:
        cell.reference[0, :, :2] = cell.arm[0, :, :2] = True
    (support, query), labels, groups = (cell.episodes, cell.labels, np.unique(cell.groups, return_inverse=True)[1])
    x = cell.arm.mean(0) - cell.reference.mean(0)
    d = x.mean((1, 2))
    present = np.array([[c in labels[episode] for c in range(6)] for episode in support], float)
    r = d - present @ np.linalg.pinv(present) @ d
    p = np.array([np.bincount(groups[labels == c], minlength=groups.max() + 1) / 12 for c in range(6)])
    h = (p**2).sum(1)
    f = (12 - 1) / ((12 - 2) * np.sqrt(1 - h))
    a = np.zeros((80, groups.max() + 1))
    for e, w in np.ndindex(80, 3):
        c = labels[support[e, w, 0]]
        for image in support[e, w]:
            a[e, groups[image]] += f[c] * r[e]
        for image, outcome in zip(query[e, w], x[e, w], strict=True):
            a[e, groups[image]] += f[c] * (outcome - x[e, w].mean()) / (3 * (4 - 1))
        a[e] -= f[c] * 2 * r[e] * p[c]
    raw = (a.sum(0) ** 2).sum() / 80**2
    v0 = max(0, raw - (a**2).sum() / 80**2) + d.var(ddof=1) / 80
    nu0 = max(4, min(a.shape[1] - 1, (1 / h - 1).sum()) * (v0 / raw) ** 2)
    accuracies = np.array([side.mean((1, 2, 3)) for side in (cell.reference, cell.arm)])
    apart, paired = (
        np.sqrt(
            stats.t.ppf(quantile, nu0) ** 2 * v0 + stats.t.ppf(quantile, v.sum() ** 2 / (v**2 / 2).sum()) ** 2 * v.sum()
        )
        for quantile, v in [(0.9775, accuracies.var(1, ddof=1) / 3), (0.9975, np.diff(accuracies.T).var(ddof=1) / 3)]
    )
    assert (paired < apart) == shared_luck
    half = min(apart, paired)
    assert paired_interval([[cell]])[:3] == pytest.approx(100 * (d.mean() + np.array([0, -half, half])))


def test_identical_arms_differ_by_exactly_nothing():
    cell = random_cell(seeds=1)
    cell.arm = cell.reference
    interval = paired_interval([[cell]])
    assert interval[:3] == (0, 0, 0) and interval.verdict == "no detectable difference"


def test_a_class_that_is_one_group_gives_a_finite_interval():
    cell = random_cell()
    cell.groups = cell.labels
    assert np.isfinite(paired_interval([[cell]])).all()


@pytest.mark.slow
def test_added_seeds_keep_the_coverage_and_find_a_difference():
    """benchmarks/statistics/coverage.py at a size where only a gross fault shows."""
    figures = simulate({"per_class": 60, "luck": ADVANTAGE / 2}, runs=15)
    assert figures.covered > 0.8 and figures.alarms < 0.2 and figures.found > 0.75 and figures.seeds.min() > 6


def test_seeds_that_stopped_short_of_the_cap_get_the_upper_bound_of_their_variance():
    cell = random_cell()
    cell.reference[:] = cell.reference[0]
    seeds = len(cell.arm)
    fixed, capped, stopped = (paired_interval([[cell]], max_seeds=most) for most in (0, seeds, seeds + 1))
    assert capped == fixed and stopped.low < fixed.low and stopped.high > fixed.high
    assert (stopped.seeds_error / fixed.seeds_error) ** 2 == pytest.approx((seeds - 1) / stats.chi2.ppf(0.1, seeds - 1))


def test_only_an_arm_whose_luck_keeps_the_comparison_open_wants_seeds():
    cell = random_cell()
    cell.reference[:] = cell.arm[:] = cell.reference[0]
    assert wants_seeds([[cell]]) == (False, False)
    cell.arm[0, :, 0], cell.arm[1, :, 0] = True, False
    assert wants_seeds([[cell]]) == (False, True)
    cell.reference[1, :, 1], cell.reference[2, :, 1] = True, False
    assert wants_seeds([[cell]]) == (True, True)
    cell.reference = np.concatenate([cell.reference, cell.reference[1:2]])
    assert wants_seeds([[cell]]) == (False, True)


def test_two_seeds_that_agree_by_chance_do_not_make_a_lead_certain():
    """With luck in one arm alone, the seeds' share of the half-width is that of a t test with one degree of freedom."""
    cell = random_cell(seeds=2)
    cell.reference = cell.reference[:1]
    interval, means = paired_interval([[cell]]), 100 * cell.arm.mean((1, 2, 3))
    of_seeds = stats.ttest_1samp(means, 0).confidence_interval().high - means.mean()
    cell.arm = cell.arm.mean(0, keepdims=True)
    of_images = paired_interval([[cell]]).high - interval.difference
    assert interval.high - interval.difference == pytest.approx(np.hypot(of_seeds, of_images))


def test_an_accuracy_has_the_interval_of_its_images_however_many_episodes_reuse_them():
    """Where an image is always right or always wrong, that is a binomial's interval."""
    labels, is_right = np.arange(400) // 80, np.arange(400) % 4 > 0
    episodes = sample_episodes(labels, 5, 1, 15, 2000, 0)

    def interval(right, groups):
        return accuracy_interval([[Outcomes(episodes, labels, groups, right[episodes.query][None])]])

    wilson = stats.binomtest(300, 400).proportion_ci(method="wilson")
    assert interval(is_right, np.arange(400)) == pytest.approx([75, 100 * wilson.low, 100 * wilson.high], abs=0.4)
    of_groups, grouped = stats.binomtest(75, 100).proportion_ci(method="wilson"), np.arange(400) // 4
    assert interval(grouped % 4 > 0, grouped) == pytest.approx([75, 100 * of_groups.low, 100 * of_groups.high], abs=0.8)
    exact = stats.binomtest(400, 400).proportion_ci()
    assert interval(np.ones(400, bool), np.arange(400)) == pytest.approx([100, 100 * exact.low, 100])
    assert interval(is_right, np.arange(400) // 40)[1:] == (None, None)


@pytest.mark.slow
def test_the_best_of_many_models_is_tested_fairly():
    """benchmarks/statistics/coverage.py at a size where only a gross fault shows."""
    assert min(best_of_many(runs=12, candidates=8, per_class=20, truth_pools=20)) > 0.8


def test_groups_that_episodes_keep_apart_have_their_whole_influence():
    """Where a group is always right or always wrong, the standard error is that of the groups' mean."""
    labels, groups = np.arange(200) // 40, np.arange(200) // 4
    episodes, is_right = sample_episodes(labels, 5, 5, 15, 2000, 0, groups), np.arange(50) % 2 == 0
    right = is_right[groups][episodes.query][None]
    interval = paired_interval([[PairedOutcomes(episodes, labels, groups, np.zeros_like(right), right)]])
    assert interval.images_error == pytest.approx(100 * stats.sem(is_right[:10]) / np.sqrt(5), rel=0.06)
