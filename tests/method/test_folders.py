"""Which images of a folder are read, and as which classes and groups."""

import shutil

import numpy as np
import pytest
from PIL import Image

from cdcls import InputError
from cdcls.data import DataSpec, open_dataset
from cdcls.data.gate import halve
from tests.toys import cli, write_dataset

RNG = np.random.default_rng(0)


def write(root, *patterns, flat=False, classes=("cat", "dog")):
    """Four images for each class `{c}`, numbered `{n}`."""
    for name in {pattern.format(c=c, n=n) for pattern in patterns for c in classes for n in range(4)}:
        pixels = RNG.integers(0, 256, (8, 8), np.uint8)
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels // 128 * 255 if flat else pixels).save(root / name)
    return root


def opened(root, **options):
    return open_dataset(DataSpec(path=str(root), **options))


@pytest.mark.parametrize(
    ("photo", "mask", "flat"),
    [
        ("{c}/{c} ({n}).png", "{c}/{c} ({n})_mask.png", False),
        ("{c}/a{n}.jpg", "{c}/a{n}_mask_1.png", False),
        ("{c}/img_{n}.jpg", "{c}/masks/mask_{n}.png", False),
        ("{c}/images/{n}.png", "{c}/masks/{n}.png", False),
        ("{c}/{n}.jpg", "{c}/{n}_anno.bmp", True),
        ("{c}/{n}.jpg", "{c}/{n}.png", True),
        ("{c}/images/{n}.jpg", "{c}/masks/other{n}.png", True),
        ("{c}/{c}{n}.jpg", "ground_truth/{c}{n}.png", True),
        ("{c}/{c}{n}.jpg", "ground_truth/{c}/{c}{n}.png", True),
        ("{c}/{n}.jpg", "{c}_segmentation/{n}.png", True),
    ],
)
def test_masks_are_left_out_and_named(tmp_path, photo, mask, flat):
    photos = opened(write(tmp_path, photo)).paths
    dataset = opened(write(tmp_path, mask, flat=flat))
    assert dataset.paths == photos and dataset.classes == ["cat", "dog"]
    assert any("Left out 8 masks" in note for note in dataset.notes)
    assert len(opened(tmp_path, keep_masks=True)) == 16


def test_a_tree_of_masks_beside_the_images_is_no_class(tmp_path):
    assert opened(write(tmp_path, "images/{c}/{n}.png", "masks/{c}/{n}.png")).class_counts() == {"cat": 4, "dog": 4}


def test_photos_of_masks_and_drawings_are_no_masks(tmp_path):
    assert len(opened(write(tmp_path / "gear", "{c}/{n}.png", "{c}/{c}_{n}.png", classes=["masks", "gloves"]))) == 16
    assert len(opened(write(tmp_path / "drawings", "{c}/{n}.png", "{c}/{n}_b.png", flat=True))) == 16


@pytest.mark.parametrize(
    "names",
    [
        ["p{n}_jpg.rf.0a1b.jpg", "p{n}_jpg.rf.77ff.jpg"],
        ["p{n}.jpg", "p{n}_aug_0.jpg", "aug_1_p{n}.jpg"],
        ["p{n}.jpg", "augmented/p{n}.jpg"],
        ["p{n}_rot90.jpg", "p{n}-flipLR.jpg", "p{n} - Copy (2).jpg"],
    ],
)
def test_augmented_copies_stay_on_one_side(tmp_path, names):
    dataset = opened(write(tmp_path, *("{c}/" + name for name in names)))
    assert dataset.group_count == 8 and set(np.bincount(dataset.units)) == {len(names)}
    selects = halve(dataset.labels, dataset.units, 0)
    assert not set(dataset.units[selects]) & set(dataset.units[~selects])
    assert opened(tmp_path, group_column="none").group_count is None


@pytest.mark.parametrize(("name", "images"), [("letters", 260), ("digits", 500)])
def test_the_built_in_drawings_have_no_masks_or_copies(name, images):
    dataset = opened(f"builtin:{name}")
    assert (len(dataset), dataset.group_count) == (images, None)


def test_a_way_of_naming_is_no_augmentation(tmp_path):
    dataset = opened(write(tmp_path, "{c}/apple_rot_{n}.png", "{c}/pear_rot_{n}.png", "{c}/aug_0_{n}.png"))
    assert dataset.group_count is None and "but not of which photo" in dataset.notes[0]


@pytest.mark.parametrize("splits", [("train", "test1"), ("train_images", "test_images"), ("Training Set", "unlabeled")])
def test_splits_are_never_the_classes(tmp_path, splits):
    write(tmp_path, splits[0] + "/{c}.{n}.jpg", splits[1] + "/{n}.jpg")
    with pytest.raises(InputError, match=r"hold unlabelled images.*--label-pattern"):
        opened(tmp_path)
    summary = cli("data", "check", tmp_path, "--label-pattern", "^([a-z]+)", "--json").json()
    assert summary["classes"] == {"cat": 4, "dog": 4}


@pytest.mark.parametrize("other", ["test", "more"])
def test_a_table_that_is_not_understood_is_named(tmp_path, other):
    write(tmp_path, "train/{c}{n}.jpg", other + "/{n}.jpg")
    (tmp_path / "train.csv").write_text("code,a,b\ncat0,p,q\ncat1,p,r\ndog0,s,q\ndog1,s,r\n")
    with pytest.raises(InputError, match=r"train\.csv: the columns 'a', 'b' could each hold the label"):
        opened(tmp_path)


@pytest.mark.parametrize(("table", "header"), [("list.txt", ""), ("cat/labels.csv", "file,label\n")])
def test_a_table_may_not_contradict_the_folders(tmp_path, table, header):
    write(tmp_path, "{c}/{n}.png")
    (tmp_path / table).write_text(header + "".join(f"cat/{n}.png,{n // 2}\n" for n in range(4)))
    with pytest.raises(InputError, match="divides the images of cat into '0', '1'"):
        opened(tmp_path)
    assert opened(tmp_path, class_depth=1).classes == ["cat", "dog"]
    (tmp_path / table).write_text(header + "cat/0.png,0\ncat/1.png,0\ndog/0.png,1\ndog/1.png,1\n")
    assert opened(tmp_path).class_counts() == {"cat": 4, "dog": 4}


def test_classes_may_lie_deeper(tmp_path):
    write(tmp_path, "tame/{c}/{n}.png", "wild/{c}/{n}.png")
    with pytest.raises(InputError, match="--class-depth 2"):
        opened(tmp_path)
    assert opened(tmp_path, class_depth=2).classes == ["tame/cat", "tame/dog", "wild/cat", "wild/dog"]
    dataset = opened(tmp_path, label_pattern="/(.*)/", group_pattern=r"(\d)")
    assert (dataset.class_counts(), dataset.group_count) == ({"cat": 8, "dog": 8}, 4)


@pytest.mark.parametrize(
    "options",
    [
        ["--include", "*.JPG", "--exclude", "rejects/"],
        ["--exclude", "*/small/*", "--exclude", "rejects"],
        ["--include", "cat/*.jpg", "--include", "**/dog/*.jpg"],
    ],
)
def test_patterns_choose_the_images(tmp_path, options):
    write(tmp_path, "{c}/{n}.jpg", "{c}/small/s{n}.png", "rejects/{n}.jpg")
    summary = cli("data", "check", tmp_path, *options, "--exclude", "typo", "--json").json()
    assert summary["classes"] == {"cat": 4, "dog": 4} and "These patterns match no file: typo." in str(summary["notes"])


@pytest.mark.parametrize("other", ["Hair crack", "hair_crack", "hair-crack", "haircrack"])
def test_labels_that_may_be_one_get_a_note(tmp_path, other):
    dataset = opened(write(tmp_path, "{c}/{n}.png", classes=["hair crack", other, "1", "-1", "a", "a-"]))
    (note,) = dataset.notes
    assert len(dataset.classes) == 6 and repr(other) in note and "'hair crack'" in note and ";" not in note


@pytest.mark.parametrize(
    "other", ["hair  crack", "hair\u00a0crack", "hair\tcrack", "hair crack ", "hair\x7f \u200bcrack"]
)
def test_labels_that_differ_in_spacing_are_one_class(tmp_path, other):
    dataset = opened(write(tmp_path, "{c}/{n}.png", classes=["hair crack", other, "deep  dent"]))
    assert dataset.class_counts() == {"deep  dent": 4, "hair crack": 8}
    assert f"'hair crack' and {other!r}" in dataset.notes[0]


@pytest.mark.parametrize("wrapper", ["Images", "dataset/v2"])
def test_a_folder_that_may_be_the_dataset_or_a_class_is_asked_about(tmp_path, wrapper):
    write(tmp_path, wrapper + "/{c}/{n}.png", "good/{n}.png")
    top = wrapper.partition("/")[0]
    with pytest.raises(InputError, match=f"{top}.*give its path.*--class-depth 1"):
        opened(tmp_path)
    assert opened(tmp_path, class_depth=1).class_counts() == {top: 8, "good": 4}
    assert opened(tmp_path / top).class_counts() == {"cat": 4, "dog": 4}


def test_datasets_with_labels_beside_their_images_are_not_classes(tmp_path):
    write(tmp_path, "{c}/images/{n}.png")
    for name in ("cat", "dog"):
        (tmp_path / name / "labels").mkdir()
    with pytest.raises(InputError, match="may be datasets or classes"):
        opened(tmp_path)


def test_examples_among_the_classes_get_a_note(tmp_path):
    assert "--exclude samples" in opened(write(tmp_path, "{c}/{n}.png", "samples/{n}.png")).notes[0]


def test_imagenets_classes_and_small_images_get_a_caution(tmp_path, toys):
    write(tmp_path, "{c}/{n}.png", classes=["n01532829", "n01558993"])
    said = cli("evaluate", toys.backbone, "--data", tmp_path, "--way", 2, "--shot", 1, "--queries", 1).err
    assert "pretrained on ImageNet has seen them" in said and "All 8 images are 8 × 8, and are enlarged" in said


def test_max_per_class_draws_the_same_images_anywhere_and_no_masks(tmp_path):
    root = write_dataset(tmp_path / "data", classes=2, per_class=30)
    small, large = (cli("data", "check", root, "--max-per-class", most, "--json").json() for most in (4, 40))
    assert (small["classes"], large["images"]) == ({"class0": 4, "class1": 4}, 60)
    moved = shutil.copytree(root, tmp_path / "moved")
    here, there = (open_dataset(DataSpec(path=str(path), max_per_class=4)) for path in (root, moved))
    assert here.digests == there.digests and here.paths[:4] != open_dataset(DataSpec(path=str(root))).paths[:4]
    for path in list(root.glob("*/*.png")):
        Image.new("L", (20, 20)).save(path.with_name(f"mask_{path.name}"))
    assert open_dataset(DataSpec(path=str(root), max_per_class=8)).paths == here.paths


def test_data_check_names_ten_missing_files_and_still_the_other_problems(tmp_path):
    root = write_dataset(tmp_path, classes=2, per_class=3)
    names = [f"{path.relative_to(root)},{path.parent.name}" for path in root.glob("*/*.png")]
    (root / "labels.csv").write_text("\n".join(["path,label", *names, *(f"gone{i}.png,class0" for i in range(500))]))
    text = cli("data", "check", root, status=2).out
    assert text.count("is missing") == 10 and "and 490 more images" in text and "Too small" in text
    assert len(cli("data", "check", root, "--json", status=2).json()["problems"]) == 501
