import numpy as np
import pytest
import torch
from scipy.stats import beta, kstest
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.preprocessing import StandardScaler
from sklearn.utils.class_weight import compute_sample_weight

from cdcls.adapt import linear, make_head
from cdcls.data.episodes import sample_episodes, unbalanced
from cdcls.fewshot import evaluation
from cdcls.settings import HEADS, AdaptSettings
from tests.toys import cli


@pytest.mark.parametrize("shots", [(1, 1, 1), (5, 5, 5, 5), (2, 30, 7)], ids=str)
@pytest.mark.parametrize(("penalty", "standardize"), [(0.01, False), (1, False), (0.1, True)])
@pytest.mark.parametrize("method", ["ridge", "logistic"])
def test_linear_heads_are_scikit_learns(method, penalty, standardize, shots):
    rng, labels = np.random.default_rng(0), np.repeat(np.arange(len(shots)), shots)
    supports = 3 + rng.normal(size=(2, len(shots), 20))[:, labels] + rng.normal(size=(2, len(labels), 20))
    supports[1] *= 50
    queries = supports.mean(1, keepdims=True) + rng.normal(size=(2, 9, 20)) * [[[1]], [[50]]]
    head = make_head(AdaptSettings(method=method, penalty=penalty, standardize=standardize))
    head.fit(torch.tensor(supports).float(), torch.eye(len(shots))[labels])
    weights = compute_sample_weight("balanced", labels)
    for support, query, ours in zip(supports, queries, head.logits(torch.tensor(queries).float()), strict=True):
        if standardize:
            variance = StandardScaler().fit(support, sample_weight=weights).var_
            support, query = (each / np.sqrt(variance + variance.mean()) for each in (support, query))
        centre = np.average(support, 0, weights)
        alpha = penalty * np.average(((support - centre) ** 2).sum(1), weights=weights)
        if method == "ridge":
            signed = RidgeClassifier(alpha, class_weight="balanced").fit(support, labels).decision_function(query)
            np.testing.assert_allclose(ours, (signed + 1) / 2 - 1 / len(shots), atol=1e-4)
        else:
            theirs = LogisticRegression(C=1 / alpha, class_weight="balanced", fit_intercept=False, tol=1e-10)
            theirs.fit(support - centre, labels)
            np.testing.assert_allclose(ours.softmax(-1), theirs.predict_proba(query - centre), atol=1e-3)


@pytest.mark.parametrize(("penalty", "standardize"), [(0.1, True), (3, False)])
@pytest.mark.parametrize("method", ["ridge", "logistic"])
def test_a_large_support_gets_the_same_classifier_without_a_gram_matrix(method, penalty, standardize, monkeypatch):
    torch.manual_seed(0)
    labels = torch.repeat_interleave(torch.tensor([500, 150, 50]))
    x = 5 + (torch.randn(700, 900) + torch.randn(3, 900)[labels]) / torch.arange(1, 901)
    support, targets, query = x[None, ::2], torch.eye(3)[labels[::2]], x[None, 1::2]
    exact, large = (make_head(AdaptSettings(method=method, penalty=penalty, standardize=standardize)) for _ in range(2))
    exact.fit(support, targets)
    monkeypatch.setattr(linear, "MOST_FOR_GRAM", 100)
    monkeypatch.setattr(linear, "CentredSupport", None)
    large.fit(support, targets)
    assert (large.logits(query) - exact.logits(query)).std() < 0.01 * exact.logits(query).std()


@pytest.mark.parametrize("small_pool", [0, 4096])
@pytest.mark.parametrize("normalize", ["none", "center"])
@pytest.mark.parametrize("method", [name for name in HEADS if name != "transductive"])
def test_few_coordinates_give_a_geometric_head_the_logits_of_the_whole(monkeypatch, method, normalize, small_pool):
    monkeypatch.setattr(evaluation, "SMALL_POOL", small_pool)
    torch.manual_seed(0)
    pieces, labels = 1 + torch.randn(3, 30, 40), np.arange(30) // 10
    pieces[:, 1:5] = pieces[:, :1]  # copies of one image
    features, logits = evaluation.PoolFeatures(list(pieces)), []
    rows = [torch.from_numpy(each.reshape(50, -1)) for each in sample_episodes(labels, 3, 4, 5, 50, 0)]
    for support, query in (features.coordinates(*rows), map(features.of, rows)):
        head = make_head(AdaptSettings(method=method, normalize=normalize, cls="fix"))
        head.fit(support, torch.eye(3).repeat_interleave(4, 0))
        logits.append(head.logits(query))
    assert head.geometric
    torch.testing.assert_close(*logits, atol=1e-3, rtol=0)


def test_uneven_queries_have_a_dirichlets_shares_and_the_same_supports():
    labels = np.arange(1200) // 200
    balanced = sample_episodes(labels, 5, 1, 30, 600, 0)
    uneven = unbalanced(balanced, labels, 0)
    assert np.array_equal(uneven.support, balanced.support) and uneven.query.shape == balanced.query.shape
    assert np.array_equal(unbalanced(balanced.first(9), labels, 0).query, uneven.query[:9])
    assert kstest((uneven.answers(labels) == 2).mean((1, 2)), beta(2, 8).cdf).pvalue > 0.01


def test_uneven_queries_respect_small_classes_and_groups():
    labels, groups = np.arange(48) // 12, np.arange(48) // 2
    uneven = unbalanced(sample_episodes(labels, 3, 2, 7, 200, 0, groups), labels, 0, groups)
    for support, query, answers in zip(*uneven, uneven.answers(labels), strict=True):
        assert len(np.unique(query)) == 21 and not np.isin(groups[query], groups[support]).any()
        assert np.array_equal(labels[query], labels[support[:, 0]][answers])


def test_a_transductive_result_comes_with_its_uneven_twin(toys):
    evaluate = ["evaluate", toys.backbone, "--data", toys.near, "--queries", 5, "--episodes", 50, "--cls", "fix"]
    transductive = [*evaluate, "--method", "transductive"]
    both, uneven = cli(*transductive, "--json").json(), cli(*transductive, "--balance", "dirichlet", "--json").json()
    assert both["uneven"]["accuracy"] == uneven["accuracy"] != both["accuracy"]
    assert f"dirichlet), its accuracy is {uneven['accuracy']:.2f}%" in cli(*transductive).out
    assert "uneven" not in uneven and "uneven" not in cli(*evaluate, "--json").json()
