"""Small studies on the sample datasets.

python -m benchmarks.samples SAMPLES FOLDER   copies as much of the samples as a slow machine can search
"""

import shutil
import sys
from pathlib import Path

import yaml


def thinned(dataset, per_class, folder, prefix=""):
    """A copy of a dataset of class folders, with the first images of each class."""
    for images in sorted(dataset.iterdir()):
        (folder / images.name).mkdir(parents=True, exist_ok=True)
        for image in sorted(images.iterdir())[:per_class]:
            shutil.copy(image, folder / images.name / f"{prefix}{image.name}")
    return folder


def write_study(samples, folder, per_class, model="facebook/dinov2-small", image_size=42, **keys):
    """The `paper` study on parts of two samples, for nine epochs.

    As in the paper, there are about 2.7 images to evaluate for each one to train on.
    """
    study = {
        "extends": "paper",
        "source": str(thinned(samples / "caltech/train", per_class, folder / "source")),
        "targets": {"EuroSAT": str(thinned(samples / "EuroSAT/2750", 35 * per_class, folder / "target"))},
        "trial": {"backbone": {"name": str(model), "image_size": image_size}, "train": {"epochs": 9}},
        "confirm": {"finalists": 0},
    }
    (path := folder / "study.yaml").write_text(yaml.safe_dump(study | keys, sort_keys=False))
    return path


if __name__ == "__main__":
    samples, folder = map(Path, sys.argv[1:])
    for name, per_class in {
        "caltech/train": 10,
        "EuroSAT/2750": 40,
        "CropDiseases/dataset/train": 40,
        "skin28": 40,
    }.items():
        thinned(samples / name, per_class, folder / name)
