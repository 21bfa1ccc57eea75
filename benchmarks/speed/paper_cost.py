"""The work of the `paper` search as `--dry-run` counts it, against one plain run of the recipe.

The count depends on the datasets' sizes alone. With rates in images a second, it is also given in hours.

python -m benchmarks.speed.paper_cost [--ours TRAINED EMBEDDED --plain TRAINED EMBEDDED] [--checkpoint SECONDS]
"""

import argparse
from pathlib import Path

from search.design.work import Work
from search.kinds import kind_of
from search.record import DatasetInfo, Manifest, Record
from search.record.entries import backbone_key
from search.study import load_study

SIZES = {  # classes and images
    "miniImagenet": (64, 38_400),
    "CropDiseases": (38, 43_456),
    "EuroSAT": (10, 27_000),
    "ISIC": (7, 10_015),
    "ChestX": (7, 25_848),
}


def facts(name):
    classes, images = SIZES[name]
    parts = {"select": images // 2, "test": images - images // 2}
    unread = {"fingerprint": name, "layout": "", "groups": None, "skipped_images": 0, "notes": []}
    return DatasetInfo(images=images, classes=list(map(str, range(classes))), parts=parts, **unread)


def searches():
    """The search's work without confirmation and with its least number of seeds, and that of a plain run."""
    study = load_study("paper")
    data = {"source": facts("miniImagenet"), "targets": {name: facts(name) for name in study.targets}}
    manifest = Manifest(
        id="", name="", kind="search", study=study, backbones={backbone_key(study.trial.backbone): ""}, **data
    )
    stages = kind_of(Record(Path(), manifest)).forecast()
    confirmation = stages.pop("confirmation")
    unconfirmed = sum(stages.values(), Work())
    # Each plain epoch trains on the source and embeds every target.
    plain_epoch = Work(trained=manifest.source.images, embedded=sum(each.images for each in manifest.targets.values()))
    return unconfirmed, unconfirmed + confirmation, plain_epoch * study.trial.train.epochs


def hours(work, trained, embedded, checkpoint=0):
    return (work.trained / trained + work.embedded / embedded + work.epochs * checkpoint) / 3600


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ours", nargs=2, type=float)
    parser.add_argument("--plain", nargs=2, type=float)
    parser.add_argument("--checkpoint", type=float, default=0, help="our wait for one")
    arguments = parser.parse_args()
    *ours, plain = searches()
    for name, work in zip(["without confirmation", "with confirmation"], ours, strict=True):
        print(f"{name}: {work.trained:,.0f} trained and {work.embedded:,.0f} embedded images")
        print(f"  {work.images / plain.images:.1f} times the {plain.images:,.0f} of a plain run")
        if arguments.ours and arguments.plain:
            took, plain_took = hours(work, *arguments.ours, arguments.checkpoint), hours(plain, *arguments.plain)
            print(f"  {took:.1f} hours, {took / plain_took:.1f} times the {plain_took:.1f} of a plain run")
