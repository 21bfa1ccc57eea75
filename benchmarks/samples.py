"""Small studies on the sample datasets."""

import shutil

import yaml


def thinned(dataset, per_class, folder):
    """A copy of a dataset of class folders, with the first images of each class."""
    for images in sorted(dataset.iterdir()):
        (folder / images.name).mkdir(parents=True)
        for image in sorted(images.iterdir())[:per_class]:
            shutil.copy(image, folder / images.name)
    return folder


def write_study(samples, folder, per_class, **keys):
    """The `paper` study from a part of the Caltech sample to the EuroSAT sample, for nine epochs at 42 px."""
    source = folder / "source"
    study = {
        "extends": "paper",
        "source": str(source if source.exists() else thinned(samples / "caltech/train", per_class, source)),
        "targets": {"EuroSAT": str(samples.absolute() / "EuroSAT")},
        "trial": {"backbone": {"name": "facebook/dinov2-small", "image_size": 42}, "train": {"epochs": 9}},
        "confirm": {"finalists": 0},
    }
    (path := folder / "study.yaml").write_text(yaml.safe_dump(study | keys, sort_keys=False))
    return path
