"""Small studies on the sample datasets."""

import shutil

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
