import csv
import gzip
import json
import os
import pickle
import shutil
from collections import Counter

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from cdcls import InputError
from cdcls.data import DataSpec, evaluation_pixels, open_dataset
from cdcls.data.layouts import list_images
from cdcls.data.public_sets import CHEST_FINDINGS, compare_with_published
from cdcls.fewshot import split_target
from cdcls.settings import EvaluationSettings
from tests.toys import cli, sample, write_dataset


def opened(path, **options):
    return open_dataset(DataSpec(path=str(path), **options))


def write_csv(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def save_as(form, source, root):
    files = sorted(source.glob("*/*.png"))
    names = sorted({file.parent.name for file in files})
    labels = [names.index(file.parent.name) for file in files]
    rows = list(zip(files, labels, strict=True))[::-1]  # the order of rows must not matter
    arrays = np.stack([np.array(Image.open(file)) for file in files])

    def flat(*folders):
        for index, file in enumerate(files):
            (folder := root / folders[index % len(folders)]).mkdir(parents=True, exist_ok=True)
            shutil.copy(file, folder)

    root.mkdir()
    if form == "wrapped":
        shutil.copytree(source, root / "EuroSAT" / "2750")
    elif form == "splits":
        shutil.copytree(source, root / "dataset" / "train")
        write_dataset(root / "dataset" / "test", classes=2)
    elif form == "littered":
        shutil.copytree(source, root, dirs_exist_ok=True)
        for litter in (
            ".DS_Store",
            "class0/._c0_000.png",
            "class0/Thumbs.db",
            "__MACOSX/class0/a.png",
            ".ipynb_checkpoints/a.png",
            "class1/.ipynb_checkpoints/a.png",
            "README.txt",
            "features.pkl",
        ):
            (root / litter).parent.mkdir(parents=True, exist_ok=True)
            (root / litter).write_text("litter")
        (root / "class2" / "loop").symlink_to(root / "class2")
    elif form == "file list":
        shutil.copytree(source, root / "images")
        paths = [f"D:\\elsewhere\\{file.parent.name}\\{file.name}" for file, _ in rows]
        (root / "novel.json").write_text(
            json.dumps(
                {"label_names": names, "image_names": paths, "image_labels": [80 + 2 * label for _, label in rows]}
            )
        )
    elif form == "miniImageNet":
        flat("images")
        write_csv(root / "train.csv", [("filename", "label"), *((file.name, names[label]) for file, label in rows)])
        write_csv(root / "val.csv", [("filename", "label"), ("absent.jpg", "other")])
    elif form == "class_dict pickle":
        classes = {name: [row for row, label in enumerate(labels) if names[label] == name] for name in names}
        (root / "mini-imagenet-cache-train.pkl").write_bytes(
            pickle.dumps({"image_data": arrays, "class_dict": classes}, 2)
        )
    elif form == "labels pickle":
        (root / "train.pickle").write_bytes(pickle.dumps({b"data": arrays, b"labels": list(np.array(labels))}, 5))
    elif form == "parquet":
        (root / "data").mkdir()
        described = {"huggingface": json.dumps({"info": {"features": {"label": {"names": names}}}})}
        for shard in range(2):
            table = pa.Table.from_pylist(
                [
                    {"image": {"bytes": file.read_bytes(), "path": file.name}, "label": label}
                    for file, label in rows[shard::2]
                ]
            )
            pq.write_table(
                table.replace_schema_metadata(described), root / "data" / f"train-0000{shard}-of-00002.parquet"
            )
    elif form == "ISIC":
        flat("Input")
        write_csv(
            root / "GroundTruth" / "truth.csv",
            [("image", *names), *((file.stem, *np.eye(5)[label]) for file, label in rows)],
        )
    elif form == "HAM10000":
        flat("part_1", "part_2")
        write_csv(
            root / "HAM10000_metadata.csv",
            [("lesion_id", "image_id", "dx"), *((f"L{file.stem}", file.stem, names[label]) for file, label in rows)],
        )
    elif form == "ChestX":
        flat("images_001/images", "images_002/images")
        findings = [(file.name, CHEST_FINDINGS[label], file.stem) for file, label in rows]
        write_csv(
            root / "Data_Entry_2017.csv",
            [
                ("Image Index", "Finding Labels", "Patient ID"),
                *findings,
                ("x.png", "Mass|Nodule", 1),
                ("y.png", "No Finding", 2),
            ],
        )
        write_csv(root / "BBox_List_2017.csv", [("Image Index", "Finding Label"), (files[0].name, "Mass")])
    elif form == "Kaggle":
        flat("train_images")
        shutil.copytree(root / "train_images", root / "test_images")
        write_csv(root / "train.csv", [("id_code", "grade"), *((file.stem, label) for file, label in rows)])
        write_csv(root / "sample_submission.csv", [("id", "label"), *((file.stem, 0) for file in files)])
    elif form == "a table in each split":
        flat("train")
        shutil.copytree(root / "train", root / "valid")
        for split, listed in (("train", rows), ("valid", rows[:20])):
            one_hot = ((file.name, *np.eye(5, dtype=int)[label]) for file, label in listed)
            write_csv(root / split / "_classes.csv", [("filename", *names), *one_hot])
    elif form == "JSON Lines":
        flat("batch1", "batch2")
        records = ({"file_name": file.name, "label": label} for file, label in rows)
        (root / "metadata.jsonl").write_text("\n".join(map(json.dumps, records)))
    elif form == "list":
        flat("my images")
        (root / "train.txt").write_text("".join(f"my images/{file.name} {label}\n" for file, label in rows))
    elif form == "Label Studio":
        flat("photos")
        tasks = [
            {
                "id": number,
                "data": {"image": f"/data/upload/3/{number:08x}-{file.name}"},
                "annotations": [{"id": 1, "result": [{"type": "choices", "value": {"choices": [names[label]]}}]}],
            }
            for number, (file, label) in enumerate(rows)
        ]
        (root / "export.json").write_text(json.dumps(tasks))
    elif form == "npz":
        column = np.array(labels)[:, None]
        np.savez(
            root / "a.npz", test_images=arrays[:9], test_labels=column[:9], train_images=arrays, train_labels=column
        )
    elif form == "npz of floats":
        np.savez(root / "a.npz", arrays.transpose(0, 3, 1, 2) / 255, np.eye(5)[labels])
    elif form == "xlsx":
        flat("photos")
        book = openpyxl.Workbook()
        for row in [("Inspection",), (), ("File name", "Class"), *((file.stem, label) for file, label in rows)]:
            book.active.append(row)
        book.save(root / "labels.xlsx")
    return root


@pytest.mark.parametrize(
    "form",
    [
        "wrapped",
        "splits",
        "littered",
        "file list",
        "miniImageNet",
        "class_dict pickle",
        "labels pickle",
        "parquet",
        "ISIC",
        "HAM10000",
        "ChestX",
        "xlsx",
        "Kaggle",
        "a table in each split",
        "JSON Lines",
        "list",
        "Label Studio",
        "npz",
        "npz of floats",
    ],
)
def test_every_form_gives_the_same_pixels_and_labels(toys, near, tmp_path, form):
    dataset = opened(save_as(form, toys.near, tmp_path / "data"))
    np.testing.assert_array_equal(dataset.labels, near.labels)
    np.testing.assert_array_equal(evaluation_pixels(dataset, 16), evaluation_pixels(near, 16))


def test_a_split_can_be_named(toys, tmp_path):
    root = save_as("splits", toys.near, tmp_path / "data")
    assert len(opened(root, split="test").classes) == 2
    with pytest.raises(InputError, match=r"no 'val' split\. It has test, train"):
        opened(root, split="val")


@pytest.mark.parametrize(("form", "split", "images"), [("a table in each split", "val", 20), ("npz", "test", 9)])
def test_a_split_of_an_export_can_be_named(toys, tmp_path, form, split, images):
    spec = DataSpec(path=str(save_as(form, toys.near, tmp_path / "data")), split=split)
    assert len(list_images(spec, as_source=False).entries) == images


def test_a_parquet_file_is_split_by_its_column(toys, tmp_path):
    files = sorted(toys.near.glob("*/*.png"))
    rows = [{"image": file.read_bytes(), "label": file.parent.name, "split": "train"} for file in files]
    for row in rows[::7]:
        row["split"] = "test"
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "data.parquet")
    assert [len(opened(tmp_path, split=split)) for split in (None, "test")] == [60, 10]


def test_the_benchmarks_tables_are_accounted_for(toys, tmp_path):
    summary = cli("data", "check", save_as("ChestX", toys.near, tmp_path / "data"), "--json").json()
    assert "Kept 70 of 72 rows" in summary["notes"][0]
    assert "dropped 2: 1 with several findings, 1 No Finding." in summary["notes"][0]
    assert "All 70 images are 20 × 20, and are enlarged to an input of 224 px" in summary["notes"][1]
    lines = [line.split() for line in cli("data", "check", tmp_path / "data").out.splitlines()]
    assert ["Mass", "14", "2139", "14"] in lines and ["Nodule", "0", "2705", "0"] in lines


def test_a_class_may_be_called_train(tmp_path):
    root = write_dataset(tmp_path / "vehicles", classes=2)
    (root / "class0").rename(root / "train")
    assert opened(root).classes == ["class1", "train"]


def test_a_folder_of_datasets_is_not_taken_for_classes(toys):
    with pytest.raises(InputError, match="may be datasets or classes"):
        opened(toys.near.parent)


@pytest.mark.parametrize("kind", ["call", "objects"])
def test_a_pickle_can_hold_only_plain_data(tmp_path, kind):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    data = Payload() if kind == "call" else np.array([{}], dtype=object)
    (tmp_path / "data.pkl").write_bytes(pickle.dumps({"data": data, "labels": [0]}))
    with pytest.raises(InputError, match="only arrays and plain containers"):
        opened(tmp_path / "data.pkl")
    assert not (tmp_path / "ran").exists()


def test_groups_and_identical_files_stay_on_one_side(tmp_path):
    root = write_dataset(tmp_path / "data", classes=2, per_class=40)
    for index in range(8):
        shutil.copy(root / f"class0/c0_{index:03}.png", root / f"class0/c0_{39 - index:03}.png")
    files = sorted(root.glob("*/*.png"))
    write_csv(
        root / "labels.csv",
        [
            ("path", "label", "patient"),
            *((file.relative_to(root), file.parent.name, row % 50) for row, file in enumerate(files)),
        ],
    )
    dataset = opened(root)
    for seed in range(5):
        pools = split_target(dataset, "split", EvaluationSettings(way=2, shots=1, queries=2, seed=seed)).pools
        for keys in (dataset.groups, dataset.digests):
            assert not {keys[row] for row in pools["select"].rows} & {keys[row] for row in pools["test"].rows}


def test_small_classes_are_named_with_what_would_fit_and_can_be_skipped(toys, tmp_path):
    root = write_dataset(tmp_path / "data", classes=3, per_class=10)
    for file in sorted(root.glob("class1/*"))[4:]:
        file.unlink()
    evaluate = ["evaluate", toys.backbone, "--data", root, "--way", 2, "--shot", 2, "--queries", 5, "--episodes", 5]
    message = cli(*evaluate, status=2).err
    assert "class1 (4)" in message and "2-way, 2-shot episodes with 2 queries" in message
    assert cli(*evaluate, "--skip-small-classes", "--json").json()["classes"] == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "column", "suffix", "images", "groups"),
    [
        ("ISIC2018_Task3_Training_GroundTruth.csv", "image", ".jpg", 10_015, 0),
        ("HAM10000_metadata.csv", "image_id", ".jpg", 10_015, 7_470),
        ("Data_Entry_2017_v2020.csv", "Image Index", "", 25_848, 10_929),
        ("miniImageNet_train.csv", "filename", "", 38_400, 0),
        ("miniImageNet_novel.json", None, "", 12_000, 0),
    ],
)
def test_the_full_label_files_give_the_published_counts(tmp_path, name, column, suffix, images, groups):
    text = gzip.decompress(sample(f"labels/{name}.gz").read_bytes()).decode()
    (tmp_path / name).write_text(text)
    if column:  # the rows of ChestX that the benchmark drops need no file
        rows = [row for row in csv.DictReader(text.splitlines()) if row.get("Finding Labels", "Mass") in CHEST_FINDINGS]
        listed = [row[column] + suffix for row in rows]
    else:
        listed = json.loads(text)["image_names"]
    (tmp_path / "images").mkdir()
    for path in listed:  # links, which are quicker to make than files
        os.link(tmp_path / name, f"{tmp_path}/images/{os.path.basename(path)}")
    listing = list_images(DataSpec(path=str(tmp_path)), as_source=False)
    assert len(listing.entries) == images and not listing.problems
    assert len({entry.group for entry in listing.entries} - {None}) == groups
    assert compare_with_published(Counter(entry.label for entry in listing.entries))[0].startswith("Matches")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "images"), [("caltech", 2560), ("EuroSAT", 2000), ("CropDiseases", 1500), ("skin28", 700)]
)
def test_the_samples_are_read_whole(name, images):
    assert len(opened(sample(name))) == images


@pytest.mark.slow
@pytest.mark.parametrize(("name", "images", "problem"), [("ISIC", 143, "DF (5)"), ("ChestX", 163, "Effusion (12)")])
def test_the_small_samples_are_told_what_they_lack(tmp_path, name, images, problem):
    summary = cli("data", "check", sample(name), "--json", "--contact-sheet", tmp_path / "sheet.png").json()
    assert summary["images"] == images and problem in summary["problems"][0]
    assert summary["benchmark"].startswith("Differs")
    assert Image.open(tmp_path / "sheet.png").height > 96 * len(summary["classes"])
