"""The two methods that use unlabelled images, each against a plain implementation of its description."""

import math

import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

import cdcls
from cdcls.data import gate
from cdcls.methods.contrastive import contrastive_loss
from cdcls.model.neighbours import Neighbours
from tests.toys import cli, write_dataset

CONTRASTIVE = {"unlabelled.weight": 1, "unlabelled.batch_size": 8, "unlabelled.blocks": 2, "unlabelled.steps": 3}
ALONE = CONTRASTIVE | {"cls.init": "pretrained", "domains.count": 0}


def test_the_contrastive_loss_is_simclr_s_first_equation():
    views = np.random.default_rng(0).normal(size=(10, 7))

    def term(i, j):
        def similarity(k):
            return math.exp(views[i] @ views[k] / np.linalg.norm(views[i]) / np.linalg.norm(views[k]) / 0.3)

        return -math.log(similarity(j) / sum(similarity(k) for k in range(10) if k != i))

    expected = sum(term(i, i + 5) + term(i + 5, i) for i in range(5)) / 10
    assert contrastive_loss(torch.tensor(views), 0.3).item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("changes", "labelled", "learning"),
    [
        (ALONE, False, "mlp.fc1.weight"),
        (CONTRASTIVE, True, "mlp.fc1.weight"),
        (CONTRASTIVE | {"train.parameters": "lora"}, True, "attn.qkv.weight"),
        (ALONE | {"train.parameters": "norms", "train.backbone_lr_scale": 0}, False, "norm1.weight"),
    ],
    ids=["alone", "CD-CLS", "lora", "norms"],
)
def test_it_trains_the_last_blocks_and_resumes_exactly(trainer, tmp_path, changes, labelled, learning):
    whole, resumed = (trainer(changes, labelled=labelled) for _ in range(2))
    before = {name: tensor.clone() for name, tensor in whole.plain_model().vit.state_dict().items()}
    losses = whole.run_epoch()
    assert losses.keys() == {"contrastive", "total", *(["cross_entropy", "orthogonality"] if labelled else [])}
    whole.save_weights(tmp_path / "weights")
    whole.save_optimizer(tmp_path / "optimizer")
    resumed.resume(1, tmp_path / "weights", tmp_path / "optimizer")
    assert resumed.run_epoch() == whole.run_epoch()
    torch.testing.assert_close(resumed.state(), whole.state(), rtol=0, atol=0)
    after = whole.plain_model().vit.state_dict()
    changed = [
        block
        for block in range(3)
        if not torch.equal(*(each[f"blocks.{block}.{learning}"] for each in (before, after)))
    ]
    assert changed == [1, 2]


def test_the_loss_falls_and_is_the_same_in_chunks(trainer):
    settings = ALONE | {"unlabelled.lr": 1e-3, "unlabelled.steps": 15}
    ours, chunked = (trainer(settings, labelled=False) for _ in range(2))
    chunked.chunk_size = 5
    first = ours.run_epoch()["contrastive"]
    assert chunked.run_epoch()["contrastive"] == pytest.approx(first, rel=1e-3)
    assert ours.run_epoch()["contrastive"] < first < math.log(15)


def test_smaller_views_meet_the_model_as_it_would_be_built_for_their_size(trainer):
    small, large = (
        trainer(ALONE | {key: 8}, labelled=False) for key in ("backbone.image_size", "unlabelled.image_size")
    )
    assert large.run_epoch() == pytest.approx(small.run_epoch(), rel=1e-4)
    with pytest.raises(AssertionError, match="doesn't match"):
        large.model.eval()(torch.zeros(1, 3, 8, 8))


def test_a_method_of_one_s_own_reaches_the_unlabelled_images(trainer):
    own = {"methods.same.class": "tests.terms:Consistency", "methods.same.unlabelled": True}
    ours = trainer(own | {"cls.init": "pretrained", "domains.count": 0, "train.backbone_lr_scale": 2}, labelled=False)
    first, second = (ours.run_epoch()["methods/same"] for _ in range(2))
    assert second < first


def plain_neighbours(pool, images, count):
    pca = PCA(min(64, len(pool) // 3), svd_solver="full").fit(pool)
    pool, images = (normalize(pca.transform(each) / pca.explained_variance_**0.25) for each in (pool, images))
    search = NearestNeighbors(n_neighbors=count).fit(pool)
    smoothed = normalize(pool + pool[search.kneighbors(return_distance=False)].sum(1))
    return normalize(images + smoothed[search.kneighbors(images, return_distance=False)].mean(1))


@pytest.mark.parametrize(("images", "width"), [(60, 200), (400, 80)])
def test_neighbours_agree_with_scikit_learn(images, width, monkeypatch):
    monkeypatch.setattr("cdcls.model.neighbours._BATCH", 150)
    features = np.random.default_rng(0).normal(size=(images + 20, width)) * np.linspace(1, 3, width) + 5
    pool, new = torch.tensor(features, dtype=torch.float32).split([images, 20])
    ours, theirs = (
        Neighbours.fit(pool, torch.arange(images), 10)(new),
        plain_neighbours(features[:images], features[images:], 10),
    )
    np.testing.assert_allclose(ours @ ours.T, theirs @ theirs.T, atol=1e-3)  # a direction's sign is free


def test_images_that_vary_in_other_directions_are_unlike_the_pool():
    generator = torch.Generator().manual_seed(0)
    own, other = (
        torch.randn(220, 10, generator=generator) @ torch.randn(10, 300, generator=generator) for _ in range(2)
    )
    own += torch.randn(220, 300, generator=generator)
    ours = Neighbours.fit(own[:200], torch.arange(200), 10)
    assert ours.likeness(own[200:]) == pytest.approx(1, abs=0.05) and ours.likeness(other) < 0.4


def test_no_image_is_a_neighbour_of_its_own_group():
    features, groups = torch.randn(60, 30, generator=torch.Generator().manual_seed(0)), torch.arange(60) // 3
    features += 2 * features[3 * groups]
    ours = Neighbours.fit(features, groups, 5)
    without = Neighbours(
        {name: tensor[3:] if name in ("pool", "groups") else tensor for name, tensor in ours.tensors().items()}, 5
    )
    without.smoothed = ours.smoothed[3:]
    torch.testing.assert_close(ours(features[:3], groups[:3]), without(features[:3]))
    assert not torch.allclose(ours(features[:3]), without(features[:3]))


@pytest.fixture(scope="module")
def more(tmp_path_factory):
    """Other images of the classes of `toys.near`, in one flat folder, and those of `near` too."""
    root = tmp_path_factory.mktemp("more")
    labelled = write_dataset(root / "labelled", seed=2, per_class=30)
    (root / "flat").mkdir()
    for path in labelled.glob("*/*.png"):
        (root / "flat" / path.name).write_bytes(path.read_bytes())
    return root / "flat"


def test_evaluate_keeps_the_scored_images_out_of_a_pool_that_holds_them(toys, near, more):
    command = "evaluate", toys.backbone, "--data", toys.near, "--queries", 3, "--episodes", 20, "--json"
    result = cli(*command, "--unlabelled", more).json()
    held = {path.read_bytes() for path in toys.near.glob("*/*.png")}
    assert result["unlabelled"] == sum(path.read_bytes() not in held for path in more.iterdir()) < 150
    assert result["features"]["neighbours"] == 10
    assert cli(*command, "--unlabelled", more, "--neighbours", 0).json()["accuracy"] == cli(*command).json()["accuracy"]
    assert "70 are test images" in cli(*command, "--unlabelled", toys.near, status=2).err
    assert "--unlabelled FOLDER" in cli(*command, "--neighbours", 5, status=2).err
    assert "--cls fix" in cli(*command, "--unlabelled", more, "--method", "finetune", status=2).err


def test_a_pool_loses_other_images_of_the_scored_patients_and_a_large_one_is_sampled(toys, tmp_path, monkeypatch):
    for name, seed in [("scored", 11), ("pool", 12)]:
        images = sorted(write_dataset(tmp_path / name / "images", seed=seed).glob("*/*.png"))
        rows = [f"{path},{path.parent.name},P{number + 50 * (name == 'pool')}" for number, path in enumerate(images)]
        (tmp_path / name / "labels.csv").write_text("\n".join(["file,label,patient", *rows]))
    command = (
        "evaluate",
        toys.backbone,
        "--data",
        tmp_path / "scored",
        "--unlabelled",
        tmp_path / "pool",
        "--queries",
        3,
    )
    assert cli(*command, "--episodes", 2, "--json").json()["unlabelled"] == 50  # P50 to P59 are in both
    monkeypatch.setattr(gate, "MOST_UNLABELLED", 20)
    assert cli(*command, "--episodes", 2, "--json").json()["unlabelled"] == 20


def test_an_image_gets_the_same_label_alone_as_in_a_batch(toys, near, more):
    paths = sorted(map(str, more.iterdir()))
    ours = cdcls.FewShotClassifier(toys.backbone, neighbours=5).fit(near.paths, near.labels, unlabelled=paths)
    assert (ours.encoder_.neighbours.count, ours.encoder_.width) == (5, 16)
    together = ours.predict_proba(paths[::10])
    np.testing.assert_allclose(
        np.concatenate([ours.predict_proba([path]) for path in paths[::10]]), together, atol=1e-4
    )
    printed = cli(
        "predict",
        toys.backbone,
        *paths[::10],
        "--support",
        toys.near,
        "--unlabelled",
        more,
        "--neighbours",
        5,
        "--json",
    )
    assert [each["label"] for each in printed.json()["predictions"]] == [
        near.classes[row] for row in together.argmax(1)
    ]


def test_a_classifier_keeps_its_pool(toys, near, more, tmp_path):
    out = tmp_path / "classifier"
    result = cli(
        "fit", toys.near, "--model", toys.backbone, "--out", out, "--unlabelled", more, "--neighbours", 5, "--json"
    ).json()
    assert result["settings"]["features.neighbours"] == 5
    classifier = cdcls.load(out)
    assert classifier.unlabelled_images > 100
    assert (
        np.mean(classifier.predict(near.paths) == np.array(near.classes)[near.labels])
        >= result["accuracy"] / 100 - 0.05
    )
    assert classifier.is_familiar(near.paths).all()
    assert "fitted at" in cli("predict", out, near.paths[0], "--neighbours", 0, status=2).err
