"""The benchmark's five datasets: their published sizes, where their makers publish them, and the form that is read."""

from pathlib import Path
from typing import NamedTuple


class BenchmarkSet(NamedTuple):
    classes: int
    images: int
    origin: str
    form: str


BENCHMARK_SETS = {
    "miniImagenet": BenchmarkSet(
        64,
        38_400,
        "ImageNet (image-net.org), with Ravi and Larochelle's split (github.com/twitter-research/meta-learning-lstm)",
        "a folder for each training class, or images/ beside train.csv",
    ),
    "CropDiseases": BenchmarkSet(
        38,
        43_456,
        "PlantVillage (github.com/spMohanty/PlantVillage-Dataset); the benchmark uses a training split of it",
        "a folder for each class",
    ),
    "EuroSAT": BenchmarkSet(
        10, 27_000, "github.com/phelber/EuroSAT, or `cdcls data fetch eurosat`", "the RGB version's class folders"
    ),
    "ISIC": BenchmarkSet(
        7,
        10_015,
        "challenge.isic-archive.com/data, 2018, task 3",
        "the training images beside ISIC2018_Task3_Training_GroundTruth.csv",
    ),
    "ChestX": BenchmarkSet(
        7, 25_848, "NIH's ChestX-ray14 (nihcc.app.box.com/v/ChestXray-NIHCC)", "images/ beside Data_Entry_2017.csv"
    ),
}


def benchmark_set(path: str) -> BenchmarkSet | None:
    """The dataset that a folder is named after."""
    by_name = {name.lower(): each for name, each in BENCHMARK_SETS.items()}
    return by_name.get(Path(path).name.lower())
