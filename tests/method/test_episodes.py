import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from cdcls import InputError
from cdcls.data.episodes import sample_episodes, sample_format3_episodes
from cdcls.data.gate import halve


@given(st.lists(st.integers(5, 12), min_size=3, max_size=7), st.integers(2, 3), st.integers(1, 2), st.integers(0, 99))
def test_an_episode_has_distinct_classes_and_images(sizes, way, shot, seed):
    labels = np.random.default_rng(seed).permutation(np.repeat(np.arange(len(sizes)) * 2, sizes))
    images = np.concatenate(sample_episodes(labels, way, shot, 3, 20, seed), axis=2)
    assert images.shape == (20, way, shot + 3)
    assert (labels[images] == labels[images[:, :, :1]]).all()
    assert all(len(np.unique(episode)) == episode.size and len(np.unique(labels[episode])) == way for episode in images)


def test_classes_and_images_are_drawn_uniformly_in_every_position():
    labels = np.repeat(np.arange(4), [6, 9, 6, 30])
    support, query = sample_episodes(labels, 2, 1, 4, 30_000, 0)
    expected = 30_000 / 4 / np.bincount(labels)[labels]
    for position in (support[:, 0, 0], support[:, 1, 0], query[:, 1, -1]):
        assert chisquare(np.bincount(position), expected).pvalue > 0.01


@pytest.mark.parametrize("groups", [None, np.arange(60) // 2])
def test_fewer_episodes_are_a_prefix_of_more(groups):
    few, many = (sample_episodes(np.arange(60) // 12, 3, 2, 3, count, 7, groups) for count in (5, 50))
    np.testing.assert_array_equal(few.query, many.query[:5])


def test_episodes_are_stable():
    """A study folder stores outcomes, and draws their episodes again from the seed."""
    assert sample_episodes(np.arange(40) // 10, 2, 1, 2, 1, 0).query.tolist() == [[[1, 7], [39, 30]]]


def test_disjoint_groups_change_only_the_episodes_that_leak():
    labels, groups = np.arange(60) // 12, np.minimum(np.arange(60), 58)
    plain, apart = (sample_episodes(labels, 3, 2, 3, 200, 7, each) for each in (None, groups))
    leaks = (groups[plain.support] == 58).any((1, 2)) & (groups[plain.query] == 58).any((1, 2))
    np.testing.assert_array_equal(plain.support, apart.support)
    np.testing.assert_array_equal((plain.query != apart.query).any((1, 2)), leaks)
    assert leaks.any()


def test_disjoint_episodes_of_format_3_are_stable():
    episodes = sample_format3_episodes(np.arange(40) // 10, 2, 1, 2, 1, 0, np.arange(40) // 2)
    assert episodes.query.tolist() == [[[28, 29], [1, 0]]]


def test_disjoint_groups_also_hold_across_classes():
    labels, groups = np.arange(90) // 30, np.arange(90) % 15
    support, query = sample_episodes(labels, 3, 2, 5, 100, 0, groups)
    assert not any(set(groups[one].flat) & set(groups[other].flat) for one, other in zip(support, query, strict=True))
    with pytest.raises(InputError, match="disjoint_groups"):
        sample_episodes(labels, 3, 2, 5, 1, 0, labels)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 20)), min_size=1, max_size=80), st.integers(0, 9))
def test_halving_never_cuts_a_unit_and_is_even_without_groups(rows, seed):
    labels, units = np.transpose(rows)
    selects = halve(labels, units, seed)
    assert not set(units[selects]) & set(units[~selects])
    alone = halve(labels, np.arange(len(labels)), seed)
    assert all(abs(2 * alone[labels == label].sum() - (labels == label).sum()) <= 1 for label in labels)
