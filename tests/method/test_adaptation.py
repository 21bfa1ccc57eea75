import copy

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.neighbors import NearestCentroid
from sklearn.preprocessing import normalize
from torch.nn import functional as F

import cdcls
from cdcls.adapt import make_head
from cdcls.data import evaluation_pixels
from cdcls.data.episodes import sample_episodes
from cdcls.fewshot import Evaluator, Pool
from cdcls.fewshot.evaluation import PoolFeatures, predictions
from cdcls.model import random_tokens
from cdcls.settings import AdaptSettings, EvaluationSettings
from tests.toys import timm_vit

LABELS = torch.tensor([0, 0, 1, 1, 2, 2])
TARGETS = F.one_hot(LABELS).float()


@pytest.mark.parametrize("normalization", ["none", "center"])
def test_prototypes_predict_as_nearest_centroid(normalization):
    rng, labels = np.random.default_rng(0), np.arange(120) // 20
    features = 30 + rng.normal(size=(6, 8))[labels] + 1.5 * rng.normal(size=(120, 8))
    episodes = sample_episodes(labels, 4, 3, 5, 40, 0)
    given = predictions(
        PoolFeatures([torch.tensor(features).float()]), episodes, AdaptSettings(normalize=normalization)
    )
    ours = given == episodes.answers(labels)
    assert 0.3 < ours.mean() < 0.95
    for outcomes, support, query in zip(ours, *(rows.reshape(40, -1) for rows in episodes), strict=True):
        x = (
            features
            if normalization == "none"
            else normalize(normalize(features) - normalize(features[support]).mean(0))
        )
        predicted = NearestCentroid().fit(x[support], labels[support]).predict(x[query])
        np.testing.assert_array_equal(outcomes.ravel(), predicted == labels[query])


def plain_finetune(vit, support, query, adapt):
    """One episode, on stock timm, with nothing but PyTorch's own optimisers."""
    vit = copy.deepcopy(vit).requires_grad_(False)
    start = vit.cls_token.data.clone()
    tokens = random_tokens(3, 16, 0.009, 0, "decouple") if adapt.cls == "decouple" else start.clone()
    tokens.requires_grad_()

    def embed(images, token):
        return torch.func.functional_call(vit, {"cls_token": token}, images)

    def support_features():
        if adapt.cls == "decouple":
            return torch.cat([embed(support[c == LABELS], start + tokens[c]) for c in range(3)])
        return embed(support, tokens if adapt.cls == "train" else start)

    def prepared(features, reference):
        centre = F.normalize(reference).mean(0) if adapt.normalize == "center" else 0
        return F.normalize(F.normalize(features) - centre)

    head = torch.nn.Linear(16, 3, bias=False)
    head.weight.data = F.normalize(prepared(support_features(), support_features()).view(3, 2, -1).mean(1)).detach()
    optimizers = [torch.optim.SGD(head.parameters(), adapt.lr, momentum=0.9), torch.optim.Adam([tokens], adapt.cls_lr)]
    for _ in range(adapt.steps):
        features = support_features()
        loss = F.cross_entropy(10 * head(prepared(features, features)), LABELS)
        if adapt.cls == "decouple":
            loss = loss + adapt.orth_weight * F.cosine_similarity(start[0], tokens).abs().mean()
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    token = tokens if adapt.cls == "train" else start
    reference = embed(support, token)
    return 10 * head(prepared(embed(query, token), reference)), token.flatten()


@pytest.mark.parametrize("normalization", ["none", "center"])
@pytest.mark.parametrize("mode", ["fix", "train", "decouple"])
def test_batched_finetuning_matches_a_plain_loop_and_changes_no_weight(toys, near, mode, normalization):
    adapt = AdaptSettings(method="finetune", cls=mode, normalize=normalization, steps=6, lr=0.1, cls_lr=3e-3)
    encoder, pixels = cdcls.load(toys.backbone, device="cpu"), evaluation_pixels(near, 16)
    before = copy.deepcopy(encoder.module.state_dict())
    support, query = (rows.reshape(4, -1) for rows in sample_episodes(near.labels, 3, 2, 3, 4, 0))
    head, tokens = make_head(adapt), None
    if mode == "fix":
        head.fit(encoder.features(pixels)[support], TARGETS)
    elif (learned := head.fit_tokens(encoder, pixels[support.ravel()], TARGETS)) is not None:
        tokens = learned.repeat_interleave(9, dim=0)
    logits = head.logits(encoder.features(pixels, query.ravel(), tokens).view(4, 9, -1))

    images = encoder.module.prepare(pixels)
    pool, evaluation = Pool(near, np.arange(len(near))), EvaluationSettings(way=3, shots=2, queries=3, episodes=4)
    outcomes = Evaluator(encoder).outcomes(pool, evaluation, adapt)[2]
    for episode in range(4):
        expected, token = plain_finetune(timm_vit()[0], images[support[episode]], images[query[episode]], adapt)
        torch.testing.assert_close(logits[episode], expected, atol=1e-3, rtol=0)
        np.testing.assert_array_equal(outcomes[episode], expected.argmax(1).view(3, 3) == torch.arange(3)[:, None])
        if mode == "train":
            torch.testing.assert_close(learned[episode], token, atol=1e-5, rtol=0)
            assert not torch.equal(token, before["vit.cls_token"].flatten())
    assert all(torch.equal(value, before[key]) for key, value in encoder.module.state_dict().items())
    assert all(parameter.grad is None for parameter in encoder.module.parameters())


def test_transduction_equals_its_description():
    rng = np.random.default_rng(0)
    support, query = rng.normal(1, size=(6, 8)), rng.normal(1, size=(12, 8))
    ours = make_head(AdaptSettings(method="transductive", cls="fix"))
    ours.fit(torch.tensor(support)[None], TARGETS.double())
    s, q = (normalize(normalize(x) - normalize(query).mean(0)) for x in (support, query))
    soft = np.zeros((12, 3))
    for _ in range(11):
        prototypes = normalize([s[c == LABELS].sum(0) + soft[:, c] @ q for c in range(3)])
        soft = normalize(np.exp(10 * q @ prototypes.T), "l1")
    np.testing.assert_allclose(ours.logits(torch.tensor(query)[None])[0].softmax(-1), soft, atol=1e-9)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"method": "finetune", "steps": 3},
        {"method": "finetune", "cls": "fix"},
        {"method": "transductive", "steps": 0},
    ],
    ids=str,
)
def test_the_classifier_takes_uneven_shots_and_any_kind_of_image(toys, near, options):
    from PIL import Image

    encoder, rows = cdcls.load(toys.backbone), [*range(12), *range(14, 19), *range(28, 35)]
    names, before = np.array(near.classes)[near.labels], encoder.embed(near.paths[:2])
    classifier = clone(cdcls.FewShotClassifier(encoder, **options)).fit([near.paths[row] for row in rows], names[rows])
    paths = near.paths[:42]
    probabilities = classifier.predict_proba(paths)
    assert list(classifier.classes_) == near.classes[:3]
    np.testing.assert_allclose(probabilities.sum(1), 1, rtol=1e-5)
    np.testing.assert_allclose(classifier.predict_proba([np.array(Image.open(path)) for path in paths]), probabilities)
    assert classifier.score([Image.open(path) for path in paths], names[:42]) > 0.5
    np.testing.assert_array_equal(encoder.embed(near.paths[:2]), before)


def test_the_classifier_explains_misuse(toys, near):
    with pytest.raises(cdcls.InputError, match="3 images and 2 labels"):
        cdcls.FewShotClassifier(toys.backbone).fit(near.paths[:3], ["a", "b"])
    with pytest.raises(cdcls.InputError, match="Put a single image in a list"):
        cdcls.load(toys.backbone).embed(near.paths[0])
    with pytest.raises(cdcls.InputError, match="too few"):
        cdcls.FewShotClassifier(toys.backbone, method="transductive", steps=0).fit(near.paths[:2], "ab").predict(
            near.paths[:1]
        )
