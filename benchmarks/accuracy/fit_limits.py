"""Whether `cdcls fit` knows its limits: its estimate on images with near copies, and its flag for unfamiliar images.

python -m benchmarks.accuracy.fit_limits SAMPLES FOLDER   FOLDER keeps the simulated shots, and all features

Each set is embedded once. From there on, every draw runs the code that the command runs.
"""

import argparse
from pathlib import Path

import numpy as np
import torch

import cdcls
from cdcls import hardware
from cdcls.data import DataSpec, open_dataset, read_image
from cdcls.data.copies import find_near_copies
from cdcls.data.gate import halve
from cdcls.fewshot.intervals import class_balance, scored
from cdcls.fitting.candidates import Embedded, embed, features_for
from cdcls.fitting.fit import with_doubtful_copies
from cdcls.fitting.validation import cross_validate, fit_familiarity
from cdcls.model.features import Piece
from tests.shots import DEFECTS, objects_of, surface, write_shots

SAMPLES = ("EuroSAT", "CropDiseases", "skin28")
OBJECTS, SHOTS = 240, 4

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("samples", type=Path)
parser.add_argument("folder", type=Path)
parser.add_argument("--model", default="vit_small_patch16_224.dino")
parser.add_argument("--draws", type=int, default=5)
arguments = parser.parse_args()

hardware.keep_freed_memory()
encoder = cdcls.load(arguments.model, image_size=112, device="cpu")
features = list(features_for(encoder.module, {}))


def embedded(folder):
    dataset = open_dataset(DataSpec(path=str(folder)))
    path = arguments.folder / f"{folder.name}-{Path(arguments.model).name}.pt"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save({tuple(piece): x for piece, x in embed(encoder, dataset.paths, features).items()}, path)
    pieces = {Piece(*key): values for key, values in torch.load(path, weights_only=True).items()}
    return dataset, Embedded(pieces, dataset.labels, dataset.units)


def with_shots(name):
    """A folder with several shots of each of some objects: simulated parts, or a sample's images."""
    folder, rng = arguments.folder / f"{name}-shots", np.random.default_rng(0)
    if folder.exists():
        return folder
    if name == "parts":
        objects = [(defect, surface(rng, defect)) for defect in DEFECTS * (OBJECTS // len(DEFECTS))]
    else:
        sample = open_dataset(DataSpec(path=str(arguments.samples / name)))
        rows = np.linspace(0, len(sample), OBJECTS, endpoint=False).astype(int)
        objects = [(sample.classes[sample.labels[row]], read_image(sample.paths[row])) for row in rows]
    return write_shots(folder, objects, SHOTS, rng)


def subset(images, rows, units):
    return Embedded({piece: x[rows] for piece, x in images.pieces.items()}, images.labels[rows], units)


def fit(images):
    fitted = cross_validate(images, features)
    return fitted, scored(images.labels, fitted.predicted, images.units, range(images.labels.max() + 1))


def copies_among(dataset, images, rows):
    return find_near_copies(dataset, rows, images.pieces[Piece(encoder.module.architecture.depth, "raw")][rows].numpy())


def row_with_copies(name):
    """Half of the objects are fitted on, and the other half are the new ones."""
    dataset, images = embedded(with_shots(name))
    objects, results = objects_of(dataset.paths), []
    for seed in range(arguments.draws):
        half = halve(images.labels, objects, seed)
        rows = np.flatnonzero(half)
        copies = copies_among(dataset, images, rows)
        own = subset(images, rows, units := copies.units())
        fitted, estimate = fit(own)
        estimate = with_doubtful_copies(estimate, own, fitted, copies.doubtful, np.ones(len(rows), bool), seed)
        blind = fit(subset(images, rows, images.units[rows]))[1]
        given = (images.features(fitted.candidate.pieces, ~half)[0] @ fitted.weight.T + fitted.bias).argmax(1).numpy()
        true = 100 * class_balance(images.labels[~half]) @ (given == images.labels[~half])
        same, joined = (np.triu(each[:, None] == each, 1) for each in (objects[rows], units))
        figures = [true]
        for each in (blind, estimate):
            figures += [each["balanced_accuracy"], each["low"] <= true <= each["high"]]
        results.append([*figures, joined[same].mean(), np.sum(joined & ~same)])
    true, blind, blind_covers, estimate, covered, found, wrong = np.mean(results, 0)
    return (
        f"| {name} | {true:.1f} | {blind:.1f} | {blind_covers:.0%} | {estimate:.1f} | {covered:.0%} "
        f"| {found:.0%} | {wrong:.1f} |"
    )


def row_of_sample(name, photographs):
    """The estimate on a whole sample. Then a fit on half of it, and what it finds unfamiliar."""
    dataset, images = embedded(arguments.samples / name)
    everything = np.arange(len(dataset))
    copies = copies_among(dataset, images, everything)
    units = copies.units()
    before, after = (fit(subset(images, everything, each))[1]["balanced_accuracy"] for each in (images.units, units))

    half = halve(images.labels, units, 0)
    pieces = fit(subset(images, half, units[half]))[0].candidate.pieces

    def unfamiliar(known, asked, rows):
        familiarity = fit_familiarity(subset(images, known, units[known]), pieces, 0)
        return 1 - familiarity(asked.features(pieces, rows)[0]).float().mean().item()

    classes = [images.labels == label for label in np.unique(images.labels)]
    unseen = np.mean([unfamiliar(half & ~own, images, own) for own in classes])
    strangers = unfamiliar(half, photographs, np.arange(len(photographs.labels)))
    return (
        f"| {name} | {sum(map(len, copies.sets()))} of {len(dataset):,} | {before:.1f} | {after:.1f} "
        f"| {unfamiliar(half, images, ~half):.1%} | {strangers:.1%} | {unseen:.1%} |"
    )


print("| Shots of | New objects | Estimate, copies ignored | Covers | Estimate | Covers | Pairs found | Wrong pairs |")
for name in ("parts", "CropDiseases", "skin28") * bool(arguments.draws):
    print(row_with_copies(name), flush=True)

print("| Sample | Near copies | Estimate, copies ignored | Estimate | False alarms | Photographs | Unseen class |")
photographs = embedded(arguments.samples / "caltech/val")[1]
for name in SAMPLES:
    print(row_of_sample(name, photographs), flush=True)
