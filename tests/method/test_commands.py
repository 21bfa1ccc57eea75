import csv
import io
import os
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import balanced_accuracy_score, confusion_matrix
from sklearn.neighbors import NearestCentroid

import cdcls
from tests.toys import cli, python_without, sample


@pytest.fixture
def support(toys, tmp_path):
    """Uneven shots, and a label that a spreadsheet would run."""
    for label, (name, shots) in enumerate([("class0", 2), ("class1", 6), ("class2", 3), ("class3", 3), ("=1+1", 4)]):
        (tmp_path / "support" / name).mkdir(parents=True)
        for file in sorted((toys.near / f"class{label}").iterdir())[:shots]:
            shutil.copy(file, tmp_path / "support" / name)
    return tmp_path / "support"


def nearest_centroid(backbone, support, paths):
    encoder, examples = cdcls.load(backbone), sorted(support.glob("*/*"))
    return (
        NearestCentroid()
        .fit(encoder.embed(examples), [path.parent.name for path in examples])
        .predict(encoder.embed(paths))
    )


def test_predict_prints_a_row_per_image(toys, support):
    rows = list(
        csv.DictReader(
            cli("predict", toys.backbone, "--support", support, toys.near, "--precision", "fp32").out.splitlines()
        )
    )
    paths = sorted(toys.near.glob("*/*"))
    assert [row["path"] for row in rows] == list(map(str, paths))
    assert [row["label"] for row in rows] == [
        name.replace("=", "'=") for name in nearest_centroid(toys.backbone, support, paths)
    ]
    assert all(0.2 <= float(row["score"]) <= 1 for row in rows)
    assert (
        "nowhere.png: the file is missing"
        in cli("predict", toys.backbone, "--support", support, "nowhere.png", status=2).err
    )


def test_control_characters_in_names_split_no_row_and_reach_no_terminal(toys, support, tmp_path):
    image = min(toys.near.glob("*/*"))
    paths = [shutil.copy(image, tmp_path / name) for name in ("a\r=1+1.png", "b\x1b[2J.png", "c\nd.png")]
    ended = cli("predict", toys.backbone, "--support", support, *paths)
    _, *rows = csv.reader(io.StringIO(ended.out, newline=""))
    assert [os.path.basename(row[0]) for row in rows] == ["a\r=1+1.png", "b?[2J.png", "c\nd.png"]
    assert "With --json the names are exact" in ended.err


def test_a_fixed_support_set_is_scored_as_scikit_learn_would(toys, support):
    evaluate = ["evaluate", toys.backbone, "--support", support, "--data", toys.near, "--precision", "fp32"]
    assert "no example of: 'class4'" in cli(*evaluate, status=2).err
    (support / "=1+1").rename(support / "class4")
    ended, paths = cli(*evaluate, "--part", "all", "--json"), sorted(toys.near.glob("*/*"))
    truth, predicted = [path.parent.name for path in paths], nearest_centroid(toys.backbone, support, paths)
    assert ended.json()["confusion"] == confusion_matrix(truth, predicted).tolist()
    assert ended.json()["balanced_accuracy"] == pytest.approx(100 * balanced_accuracy_score(truth, predicted))
    fair = cli(*evaluate)
    assert "recall" in fair.out and "52 test images" in fair.out and "left out 18 images" in fair.err


def test_several_datasets_and_shots_make_one_table(toys):
    options = ["evaluate", toys.backbone, "--way", 3, "--queries", 3, "--episodes", 30]
    together = [*options, "--data", toys.near, "--data", toys.far, "--shot", 1, "--shot", 3]
    alone = [
        cli(*options, "--data", data, "--shot", shot, "--json").json()["accuracy"]
        for data in (toys.near, toys.far)
        for shot in (1, 3)
    ]
    assert [cell["accuracy"] for cell in cli(*together, "--json").json()["results"]] == alone
    header, first, *_ = cli(*together).out.splitlines()
    assert header.split() == ["3-way", "near", "far", "Average"] and f"{np.mean(alone[::2]):.2f}% (" in first


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--image-size", 18], "Use 16 or 20"),
        (["--way", 9], "Use --way 5"),
        (["--way", 1], "way is 1"),
        (["--shot", "many"], "'many'"),
        (["--part", "select"], "has met no image"),
        (["--device", "tpu"], "'tpu' is not available"),
    ],
)
def test_bad_options_are_named(toys, options, message):
    assert message in cli("evaluate", toys.backbone, "--data", toys.near, "--queries", 3, *options, status=2).err


@pytest.mark.slow
def test_help_and_status_load_neither_torch_nor_ray(searched):
    status = ["status", str(searched.folder)]
    for arguments, expected in ((["--help"], "evaluate"), (status, "Best model"), ([*status, "--all"], "Leaderboard")):
        code = f"sys.argv[1:] = {arguments}; from search.cli import main; main()"
        assert expected in python_without(["torch", "ray", "mlflow", "optuna"], code)


@pytest.mark.slow
def test_dinov2_gives_the_features_of_transformers_and_torchvision_on_real_images():
    from torchvision import transforms
    from transformers import Dinov2Model

    paths = sorted(sample("CropDiseases").glob("dataset/train/*/*"))[::125]
    try:
        encoder = cdcls.load("facebook/dinov2-small", image_size=112)
    except cdcls.InputError:
        pytest.skip("the model hub is out of reach")
    steps = [transforms.Resize((128, 128)), transforms.CenterCrop(112), transforms.ToTensor()]
    prepare = transforms.Compose([*steps, transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))])
    images = torch.stack([prepare(Image.open(path).convert("RGB")) for path in paths])
    with torch.no_grad():
        expected = Dinov2Model.from_pretrained("facebook/dinov2-small")(images).pooler_output
    np.testing.assert_allclose(encoder.embed(paths), expected, atol=2e-3)
