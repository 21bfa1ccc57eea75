"""Pixels of more than eight bits."""

import re

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

import cdcls
import search
from cdcls.data import DataSpec, evaluation_pixels, open_dataset, read_image
from tests.toys import cli, run_here, write_study


def write_levels(root, dim, bright, dtype=np.uint16, suffix="png"):
    """Two classes that differ in brightness alone."""
    rng = np.random.default_rng(0)
    for name, level in (("dim", dim), ("bright", bright)):
        (root / name).mkdir(parents=True)
        for number in range(10):
            pixels = level + rng.uniform(-0.01, 0.01, (20, 20)) * (bright - dim)
            Image.fromarray(pixels.astype(dtype)).save(root / name / f"{number}.{suffix}")
    return root


def means(root, **options):
    dataset = open_dataset(DataSpec(path=str(root), **options))
    pixels = evaluation_pixels(dataset, 16)
    return [pixels[dataset.labels == dataset.classes.index(name)].mean() for name in ("dim", "bright")]


@pytest.mark.parametrize(
    ("dim", "bright", "dtype", "expected"),
    [
        (770, 3080, np.uint16, [48, 192]),
        (3000, 12000, np.uint16, [47, 187]),  # 14 bits
        (29000, 30000, np.uint16, [2, 253]),  # a thermal camera's narrow band
        (-1000, 1000, np.int32, [2, 253]),
        (0.2, 0.8, np.float32, [51, 204]),
        (50, 200, np.float32, [50, 200]),
    ],
)
def test_a_dataset_has_one_scale(tmp_path, dim, bright, dtype, expected):
    assert means(write_levels(tmp_path, dim, bright, dtype, "tif")) == pytest.approx(expected, abs=1)


@pytest.mark.parametrize(("dtype", "odd"), [(np.uint16, 65535), (np.float32, np.nan)])
def test_one_odd_pixel_does_not_move_the_scale(tmp_path, dtype, odd):
    path = write_levels(tmp_path, 770, 3080, dtype, "tif") / "dim" / "0.tif"
    pixels = np.array(Image.open(path))
    pixels[0, 0] = odd
    Image.fromarray(pixels).save(path)
    assert means(tmp_path) == pytest.approx([48, 192], abs=1)


def test_the_scale_can_be_given(tmp_path):
    root = write_levels(tmp_path, 770, 3080)
    assert means(root, grey_range=(770, 5390)) == pytest.approx([0, 127], abs=1)
    specs = [DataSpec(path=str(root), **options) for options in ({}, {"grey_range": (0, 9000)})]
    assert len({open_dataset(spec).fingerprint for spec in specs}) == 2


def test_images_that_the_scale_leaves_black_are_named(tmp_path):
    root = write_levels(tmp_path, 770, 3080)
    assert "nearly black" not in str(open_dataset(DataSpec(path=str(root))).notes)
    Image.fromarray(np.full((20, 20), 60000, np.uint16)).save(root / "dim" / "deeper.png")
    note = open_dataset(DataSpec(path=str(root))).notes[0]
    assert "20 images nearly black" in note and re.search(r"60000 in \S*deeper.png", note)


@pytest.mark.parametrize(("suffix", "write"), [("png", imagecodecs.imwrite), ("tif", tifffile.imwrite)])
def test_twelve_bit_colour_keeps_its_contrast(tmp_path, suffix, write):
    pixels = np.random.default_rng(0).integers(0, 4096, (4, 4, 3), np.uint16)
    for name in "ab":
        (tmp_path / name).mkdir()
        path = tmp_path / name / f"0.{suffix}"
        write(path, pixels)
    scale = open_dataset(DataSpec(path=str(tmp_path))).scale
    np.testing.assert_allclose(read_image(path, scale), pixels / 4095 * 255, atol=0.51)
    np.testing.assert_array_equal(read_image(path), pixels >> 8)


def test_queries_get_the_scale_of_the_support(tmp_path, toys):
    root = write_levels(tmp_path, 770, 3080)
    assert ",dim," in cli("predict", toys.backbone, "--support", root, root / "dim" / "0.png").out
    classifier = cdcls.FewShotClassifier(toys.backbone).fit(
        root.glob("*/0.png"), [path.name for path in root.glob("*")]
    )
    assert classifier.encoder_.scale.spans == {"integer": (0, 4095)}


def test_an_export_keeps_the_scale(tmp_path, toys):
    root, out = write_levels(tmp_path / "data", 770, 3080), tmp_path / "out"
    changes = {"evaluation.way": 2, "trial.train.epochs": 1}
    study = write_study(tmp_path / "study.yaml", toys, changes, targets={"deep": str(root)}, space=None)
    run_here(study, out, kind="train")
    encoder, path = cdcls.load(search.export(out, tmp_path / "model")), root / "dim" / "0.png"
    scaled = np.rint(np.array(Image.open(path)) / 4095 * 255).astype(np.uint8)
    np.testing.assert_array_equal(encoder.embed([path]), encoder.embed([scaled]))
    result = cli("evaluate", tmp_path / "model", "--data", root, "--json").json()
    assert (result["part"], result["accuracy"]) == ("test", 100)
