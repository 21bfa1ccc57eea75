"""Finding the distance to the nearest training image beyond which an image is unfamiliar."""

import math

import numpy as np
import torch

from cdcls.fitting.candidates import Pieces
from cdcls.fitting.embedded import Embedded
from cdcls.fitting.folds import thinned
from cdcls.model.familiarity import Familiarity, sketch

FALSE_ALARMS = 0.05
MOST_REFERENCES = 10_000  # training images to compare with: this bounds the classifier's size and time
_BATCH = 500


def fit_familiarity(images: Embedded, pieces: Pieces, seed: int) -> Familiarity:
    """Each image is held out with its unit, and measured against the rest. 5% of them lie beyond the threshold."""
    rng, count = np.random.default_rng(seed), len(images.labels)
    signs = torch.tensor(rng.choice([-1, 1], images.width(pieces)), dtype=torch.float32)
    kept = np.flatnonzero(thinned(images.labels, np.zeros(count, int), MOST_REFERENCES, rng))
    references = torch.cat([sketch(images.features(pieces, rows)[0], signs) for rows in _batches(kept)])
    familiarity = Familiarity(signs, references, torch.zeros(1))

    nearest = []
    for rows in _batches(rng.permutation(count)[:MOST_REFERENCES]):
        same_unit = torch.from_numpy(images.units[rows, None] == images.units[kept])
        distances = familiarity.distances(images.features(pieces, rows)[0])
        nearest.append(distances.masked_fill(same_unit, math.inf).amin(1))
    ordered = torch.cat(nearest).sort().values
    # A new image is one more draw, which is why the rank counts one more image.
    rank = min(math.ceil((1 - FALSE_ALARMS) * (len(ordered) + 1)), len(ordered))
    familiarity.threshold[0] = ordered[rank - 1]
    return familiarity


def _batches(rows: np.ndarray) -> list[np.ndarray]:
    return np.split(rows, range(_BATCH, len(rows), _BATCH))
