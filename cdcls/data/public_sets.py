"""The datasets that cdcls knows: the benchmark's five, those that it downloads, and those that it makes itself."""

import os
import re
import string
import sys
import tempfile
from collections.abc import Collection
from contextlib import redirect_stdout
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from cdcls.data.cache import cached
from cdcls.errors import InputError, suggest
from cdcls.storage import atomic_write, require_empty_folder

CHEST_FINDINGS = ("Atelectasis", "Cardiomegaly", "Effusion", "Infiltration", "Mass", "Nodule", "Pneumothorax")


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


_ISIC = {"mel": 1113, "nv": 6705, "bcc": 514, "akiec": 327, "bkl": 1099, "df": 115, "vasc": 142}
_CHEST = dict(zip(map(str.lower, CHEST_FINDINGS), (4215, 1093, 3955, 9547, 2139, 2705, 2194), strict=True))
_EUROSAT = {
    **dict.fromkeys(["annualcrop", "forest", "herbaceousvegetation", "residential", "sealake"], 3000),
    **dict.fromkeys(["highway", "industrial", "permanentcrop", "river"], 2500),
    "pasture": 2000,
}


def compare_with_published(class_counts: dict[str, int]) -> tuple[str | None, dict[str, int]]:
    """If the class names are a benchmark dataset's: a sentence on how the counts compare, and the published ones."""
    counts = {name.lower(): count for name, count in class_counts.items()}
    classes, images = len(counts), sum(counts.values())
    remark, per_class = "", {}
    if classes > 3 and counts.keys() <= _ISIC.keys():
        per_class = _ISIC
        name, published, equal = "ISIC2018", "10,015 images in 7 classes", counts == _ISIC
    elif classes > 2 and counts.keys() <= _CHEST.keys():
        per_class = _CHEST
        off_by = sum(abs(counts.get(finding, 0) - count) for finding, count in _CHEST.items())
        name, published = "ChestX", "25,848 images in 7 classes (25,847 in the paper)"
        equal = off_by <= 1 and images <= 25_848
    elif len(counts.keys() & _EUROSAT.keys() - {"forest", "industrial", "residential", "river"}) > 3:
        per_class = _EUROSAT
        name, published, equal = "EuroSAT", "27,000 images in 10 classes", counts == _EUROSAT
    elif sum("___" in name for name in counts) > 4:
        name, published, equal = "CropDiseases", "43,456 images in 38 classes", (classes, images) == (38, 43_456)
        remark = " This is all of PlantVillage; the benchmark uses its train split." if images == 54_305 else ""
    elif 2 < classes <= 100 and _are_imagenets(counts):
        per_class = dict.fromkeys(counts, 600)
        name, published = "miniImageNet", "64, 16 or 20 classes (train, val, test) of 600 images"
        equal = classes in (64, 16, 20) and set(counts.values()) == {600}
        remark = " A split with all 100 classes is not the benchmark's." if classes == 100 else ""
    else:
        return None, {}
    differs = (
        f"Differs from the benchmark's {name}, which has {published}. This dataset has {images:,} images in {classes} "
        f"classes, so do not compare its scores with published ones.{remark}"
    )
    spelled = {name.lower(): name for name in (*CHEST_FINDINGS, *class_counts)}
    sentence = f"Matches the benchmark's {name}: {published}." if equal else differs
    return sentence, {spelled.get(name, name): count for name, count in per_class.items()}


def seen_in_pretraining(classes: Collection[str]) -> list[str]:
    """A caution for a target such as miniImageNet's held-out classes."""
    caution = (
        "Its classes are ImageNet's, as miniImageNet's are. A backbone that was pretrained on ImageNet has seen "
        "them, so its score here is too high for new classes. Judge it by a target with other classes."
    )
    return [caution] if _are_imagenets(classes) else []


def _are_imagenets(classes: Collection[str]) -> bool:
    return all(re.match(r"n\d{8}(?!\d)", name) for name in classes)


# Name → the class of torchvision that downloads it, where it leaves the class folders, and our folder's name
DATASETS = {
    "eurosat": ("EuroSAT", "eurosat/2750", "EuroSAT"),
    "caltech101": ("Caltech101", "caltech101/101_ObjectCategories", "Caltech101"),
}


def fetch(name: str, root: Path | None = None) -> Path:
    """Put a dataset's class folders under `root`, unless they are there already, and return their folder."""
    key = name.lower().replace("-", "")
    if key not in DATASETS:
        raise InputError(f"There is no downloader for {name!r}. {suggest(key, DATASETS)}")
    downloader, inner, folder_name = DATASETS[key]
    folder = (root or Path(os.environ.get("CDCLS_DATA") or "data")) / folder_name
    if folder.is_dir() and any(folder.iterdir()):
        return folder
    require_empty_folder(folder)

    import torchvision

    with atomic_write(folder) as draft, tempfile.TemporaryDirectory(dir=folder.parent, prefix=".fetch-") as scratch:
        try:
            with redirect_stdout(sys.stderr):
                getattr(torchvision.datasets, downloader)(scratch, download=True)
        except Exception as error:  # urllib, gdown and the archive readers have no common base
            raise OSError(
                f"{name} could not be downloaded ({error}). Try again, or put its class folders in {folder}."
            ) from None
        clutter = Path(scratch, inner, "BACKGROUND_Google")  # Caltech-101's negatives are not a class
        if clutter.exists():
            clutter.rename(Path(scratch, clutter.name))
        Path(scratch, inner).rename(draft)
    return folder


_FONTS = [
    *("DejaVuSans", "DejaVuSans-Bold", "DejaVuSans-Oblique", "DejaVuSansMono", "DejaVuSerif"),
    *("DejaVuSerif-Bold", "DejaVuSerif-Italic", "STIXGeneral", "STIXGeneralBol", "STIXGeneralItalic"),
]


def builtin_folder(name: str) -> Path:
    """A small dataset for the demo, made from installed packages."""
    writers = {"letters": _write_letters, "coarse-letters": _write_coarse_letters, "digits": _write_digits}
    if name not in writers:
        raise InputError(f"There is no built-in dataset {name!r}. {suggest(name, writers)}")
    return cached(f"builtin/{name}-1", writers[name])


def _write_letters(folder: Path) -> None:
    """The 26 capitals in ten of matplotlib's fonts."""
    import matplotlib

    fonts = Path(matplotlib.get_data_path()) / "fonts" / "ttf"
    for letter in string.ascii_uppercase:
        (folder / letter).mkdir(parents=True)
        for font in _FONTS:
            image = Image.new("L", (64, 64))
            face = ImageFont.truetype(fonts / f"{font}.ttf", 56)
            ImageDraw.Draw(image).text((32, 32), letter, fill=255, font=face, anchor="mm")
            image.save(folder / letter / f"{font}.png")


def _write_coarse_letters(folder: Path) -> None:
    """The same letters, each tilted a little and reduced to 8 × 8 pixels, as the digits are."""
    generator = np.random.default_rng(0)
    _write_letters(folder)
    for path in sorted(folder.glob("*/*.png")):
        with Image.open(path) as image:
            tilted = image.filter(ImageFilter.MaxFilter(3)).rotate(generator.uniform(-15, 15))
        coarse = Image.new("L", (8, 8))
        coarse.paste(tilted.crop(tilted.getbbox()).resize((6, 8), Image.Resampling.BOX), (1, 0))
        coarse.save(path)


def _write_digits(folder: Path) -> None:
    """Fifty of each of scikit-learn's 8 × 8 handwritten digits (Alpaydin and Kaynak, UCI)."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    for digit in range(10):
        (folder / str(digit)).mkdir(parents=True)
        for number, pixels in enumerate(digits.images[digits.target == digit][:50]):
            image = Image.fromarray(np.rint(pixels * 255 / 16).astype(np.uint8))
            image.save(folder / str(digit) / f"{number:02}.png")
