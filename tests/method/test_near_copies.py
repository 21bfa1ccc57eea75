import shutil

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.neighbors import NearestNeighbors

from cdcls.data import DataSpec, open_dataset
from cdcls.data.copies import find_near_copies, nearest_neighbours, survey_near_copies
from cdcls.data.gate import is_met, marks_of
from tests.shots import casting, nut, objects_of, relit, shot, surface, write_shots
from tests.toys import cli, sample, write_backbone


def opened(folder, **spec):
    return open_dataset(DataSpec(path=str(folder), **spec))


def write_images(folder, images):
    for number, image in enumerate(images):
        (folder / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        image.save(folder / "ab"[number % 2] / f"{number:04}.png", compress_level=1)
    return folder


def write_parts(folder, count, shots, seed):
    """Parts whose class is a weak tint, far weaker than what tells one part from another."""
    rng, parts = np.random.default_rng(seed), []
    for number in range(count):
        tint = np.exp(rng.normal(0, 0.15, 3) + np.array([0.1 * (number % 2), 0, 0]))
        pixels = np.asarray(surface(rng, side=80)) * tint
        parts.append(("ab"[number % 2], Image.fromarray(pixels.clip(0, 255).astype(np.uint8))))
    return write_shots(folder, parts, shots, rng)


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    return write_parts(tmp_path_factory.mktemp("parts"), 40, 4, seed=0)


def test_the_shots_of_each_part_form_one_set(parts):
    found = sorted(objects_of(paths).tolist() for paths in survey_near_copies(opened(parts)).paths())
    assert found == [[number] * 4 for number in range(40)]


@pytest.mark.slow
def test_with_near_copies_the_estimate_covers_the_accuracy_on_new_objects(tmp_path):
    parts = write_parts(tmp_path / "parts", 30, 8, seed=0)
    backbone = write_backbone(tmp_path / "backbone", embed_dim=48)
    fit = ["fit", parts, "--model", backbone, "--out", tmp_path / "model", "--force", "--json"]
    blind, result = cli(*fit, "--ignore-near-copies").json(), cli(*fit).json()
    new = write_parts(tmp_path / "new", 300, 1, seed=1)
    true = cli("evaluate", tmp_path / "model", "--data", new, "--json").json()["balanced_accuracy"]
    assert result["low"] < true < result["high"] and true < blind["low"]
    assert result["near_copies"] == 240 and len(result["near_copy_sets"]) == 30
    assert result["cautions"] == [] and "flatter" in blind["cautions"][0]


@pytest.mark.parametrize("turn", [0, 60])
def test_parts_that_look_alike_stay_apart(turn, tmp_path):
    rng = np.random.default_rng(0)
    dataset = opened(write_images(tmp_path, [nut(rng, turn) for _ in range(100)]))
    assert survey_near_copies(dataset).sets() == []


def test_a_small_class_of_one_pattern_is_not_one_object(toys):
    assert survey_near_copies(opened(toys.near)).sets() == survey_near_copies(opened(toys.source)).sets() == []


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ChestX", "ISIC"])
def test_real_images_of_one_kind_stay_apart(name):
    assert survey_near_copies(opened(sample(name))).ungrouped() == []


def test_a_copy_is_found_whatever_its_file_size_or_label_but_an_identical_file_is_none(tmp_path):
    rng = np.random.default_rng(0)
    images = [surface(rng) for _ in range(16)]
    write_images(tmp_path, images)
    images[0].resize((1100, 900)).save(tmp_path / "a" / "0000_large.jpg", quality=40)
    images[2].resize((50, 50)).convert("L").save(tmp_path / "b" / "0002_mislabelled.webp")
    Image.fromarray(np.asarray(images[4].convert("L"), np.uint16) * 9).save(tmp_path / "a" / "0004_deep.png")
    shutil.copy(tmp_path / "a" / "0006.png", tmp_path / "a" / "0006_same.png")
    for name in ("0100.png", "0101.jpg"):
        Image.new("L", (40, 40), 200).save(tmp_path / "a" / name)
    found = sorted(objects_of(paths).tolist() for paths in survey_near_copies(opened(tmp_path)).paths())
    assert found == [[0, 0], [2, 2], [4, 4]]


def test_features_lead_to_mirrored_and_turned_copies_but_do_not_decide(tmp_path):
    rng = np.random.default_rng(0)
    images = [surface(rng) for _ in range(60)]
    images += [shot(image, rng).transpose(way) for image in images[:1] for way in Image.Transpose]
    dataset = opened(write_images(tmp_path, images))
    numbers = objects_of(dataset.paths)
    features = rng.normal(size=(30, 8))[np.where(numbers < 60, numbers // 2, 0)]  # equal also for different parts
    (paths,) = find_near_copies(dataset, np.arange(len(dataset)), features).paths()
    assert set(objects_of(paths)) - {0} == set(range(60, 67))


def test_data_check_counts_the_copies_that_no_group_covers(parts):
    checked = cli("data", "check", parts, "--json").json()
    assert checked["near_copies"] == 160 and "near copy" in str(checked["notes"])
    assert "near copy" not in cli("data", "check", parts, "--group-pattern", r"^(\d+)").out


def write_relit(folder, images, rng):
    """Each image with two more shots, in two classes that mean nothing."""
    for number, image in enumerate(images):
        (folder / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        for index, each in enumerate([image, relit(image, rng), relit(image, rng)]):
            each.save(folder / "ab"[number % 2] / f"{number:04}_{index}.png", compress_level=1)
    return folder


@pytest.mark.parametrize("most_compared", [5000, 10])
def test_shots_of_parts_that_look_alike_are_found_also_among_many_images(tmp_path, monkeypatch, most_compared):
    monkeypatch.setattr("cdcls.data.copies.MOST_COMPARED", most_compared)
    rng = np.random.default_rng(0)
    copies = survey_near_copies(opened(write_relit(tmp_path, [casting(rng) for _ in range(40)], rng)))
    assert sorted(objects_of(paths).tolist() for paths in copies.paths()) == [[number] * 3 for number in range(40)]


def test_by_its_sketch_a_met_image_is_known_in_a_copy_but_not_in_a_part_that_looks_alike(tmp_path):
    rng = np.random.default_rng(0)
    surfaces, nuts = [surface(rng) for _ in range(12)], [nut(rng, 0) for _ in range(60)]
    met = opened(write_images(tmp_path / "met", surfaces[:6] + nuts[:30]))
    new = opened(write_images(tmp_path / "new", [relit(image, rng) for image in surfaces + nuts[30:]]))
    assert sorted(objects_of(new.paths)[is_met(new, marks_of(met, range(len(met))))]) == list(range(6))


def test_where_tiny_copies_cannot_be_told_from_neighbours_the_interval_reaches_down_to_chance(toys, tmp_path):
    rng = np.random.default_rng(0)
    digits = (15 * rng.permutation(load_digits().images)[:100]).astype(np.uint8)
    data = write_relit(tmp_path / "data", [Image.fromarray(each).convert("RGB") for each in digits], rng)
    result = cli("fit", data, "--model", toys.backbone, "--out", tmp_path / "model", "--json").json()
    assert result["near_copies"] < 250 and result["low"] < 50


def test_a_class_of_too_few_objects_gets_a_caution(toys, tmp_path):
    rng = np.random.default_rng(0)
    write_shots(tmp_path / "data", [(name, surface(rng)) for name in "aaaabb"], 3, rng)
    text = cli("fit", tmp_path / "data", "--model", toys.backbone, "--out", tmp_path / "model").out
    assert "recall says little: b (2)" in text


@pytest.mark.parametrize(("cell", "least_found"), [(512, 1), (32, 0.9)])
def test_neighbours_are_scikit_learns(cell, least_found, monkeypatch):
    monkeypatch.setattr("cdcls.data.copies._CELL", cell)
    x = np.random.default_rng(0).normal(3, 1, (1200, 8)).astype(np.float32)
    exact = NearestNeighbors(n_neighbors=5, metric="cosine").fit(x - x.mean(0)).kneighbors()[1]
    assert (exact[:, :, None] == nearest_neighbours(x, 5)[:, None]).any(2).mean() >= least_found
    assert sorted(nearest_neighbours(x[:3], 5)[0]) == [-1, -1, -1, 1, 2]
