"""`cdcls fit` on the samples: its accuracy against logistic regression, its interval, and its probabilities.

python -m benchmarks.accuracy.fit SAMPLES FOLDER   FOLDER keeps the samples' features for the next run

Each sample is embedded once. From there on, every draw runs the code that the command runs.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression

import cdcls
from cdcls import hardware
from cdcls.data import DataSpec, open_dataset
from cdcls.data.gate import halve
from cdcls.fewshot import Evaluator, Pool
from cdcls.fewshot.intervals import class_balance, scored
from cdcls.fitting.candidates import Embedded, features_for
from cdcls.fitting.validation import cross_validate
from cdcls.model.features import Piece

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("samples", type=Path)
parser.add_argument("folder", type=Path)
parser.add_argument("--crop", default="whole")
parser.add_argument("--halvings", type=int, default=2)
parser.add_argument("--draws", type=int, default=30)
arguments = parser.parse_args()

hardware.keep_freed_memory()
encoder = cdcls.load("facebook/dinov2-small", image_size=112, device="cpu", features={"crop": arguments.crop})
features = features_for(encoder.module, {})


def embedded(name):
    dataset = open_dataset(DataSpec(path=str(arguments.samples / name)))
    path = arguments.folder / f"{name}-{arguments.crop}.pt"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        pieces = Evaluator(encoder).embed(Pool(dataset, np.arange(len(dataset))), list(features.values()))
        torch.save({tuple(piece): values for piece, values in pieces.items()}, path)
    pieces = {Piece(*key): values for key, values in torch.load(path, weights_only=True).items()}
    return Embedded(pieces, dataset.labels, dataset.units)


def fit_and_test(images, train, test):
    """The estimate, and of the test images: whether each is labelled rightly, and its score."""
    labels, units = images.labels[train], images.units[train]
    pieces = {key: x[train] for key, x in images.pieces.items()}
    fitted = cross_validate(Embedded(pieces, labels, units), list(features))
    logits = images.features(fitted.candidate.pieces, test)[0] @ fitted.weight.T + fitted.bias
    scores, predicted = logits.softmax(1).max(1)
    estimate = scored(labels, fitted.predicted, units, range(labels.max() + 1))
    return estimate, predicted.numpy() == images.labels[test], scores.numpy()


def baseline(images, train, test):
    cls = images.pieces[Piece(12, "raw")].numpy()
    model = LogisticRegression(class_weight="balanced", max_iter=2000).fit(cls[train], images.labels[train])
    return model.predict(cls[test]) == images.labels[test]


def drawn(images, among, counts, rng):
    mask = np.zeros(len(among), bool)
    for label, count in enumerate(counts):
        mask[rng.permutation(np.flatnonzero(among & (images.labels == label)))[:count]] = True
    return mask


def calibration_error(right, scores, weights):
    """Expected, over ten bins of the score."""
    return np.abs(np.bincount(np.minimum(10 * scores, 9).astype(int), weights * (right - scores))).sum()


print("| Sample | Classes | Logistic regression | `fit` | Gain | Its estimate | Mean score | Calibration error |")
for name in ("EuroSAT", "CropDiseases", "skin28") * bool(arguments.halvings):
    images, results = embedded(name), {"even": [], "uneven": []}
    for seed in range(arguments.halvings):
        half, rng = halve(images.labels, images.units, seed), np.random.default_rng(seed)
        sizes, weights = np.bincount(images.labels[half]), class_balance(images.labels[~half])
        uneven = rng.permutation(np.geomspace(max(3, sizes.min() / 10), sizes.min(), len(sizes))).round().astype(int)
        for kind, train in {"even": half, "uneven": drawn(images, half, uneven, rng)}.items():
            estimate, right, scores = fit_and_test(images, train, ~half)
            plain, ours = weights @ baseline(images, train, ~half), weights @ right
            figures = [plain, ours, ours - plain, estimate["balanced_accuracy"] / 100, weights @ scores]
            results[kind].append([*figures, calibration_error(right, scores, weights)])
    for kind, rows in results.items():
        print(f"| {name} | {kind} |", *(f"{100 * figure:.1f} |" for figure in np.mean(rows, 0)), flush=True)

images, rows = embedded("EuroSAT"), []
for seed in range(arguments.draws):
    train = drawn(images, np.ones(len(images.labels), bool), [15] * 10, np.random.default_rng(seed))
    estimate, right, _ = fit_and_test(images, train, ~train)
    rows.append([estimate["low"], estimate["balanced_accuracy"], estimate["high"], 100 * right.mean()])
if rows:
    low, middle, high, true = np.transpose(rows)
    print(
        f"Covered {np.sum((low <= true) & (true <= high))} of {len(rows)}. On average the estimate is "
        f"{middle.mean():.1f} ({low.mean():.1f} to {high.mean():.1f}), and the rest score {true.mean():.1f}."
    )
