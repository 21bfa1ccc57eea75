"""Each vector's nearest neighbours, in time that grows about linearly with their number."""

import numpy as np

_CELL = 512  # vectors, on average
_PROBES = 8  # cells that a vector looks into, so that up to 4,096 vectors the search is exhaustive
_BATCH = 512


def nearest_neighbours(vectors: np.ndarray, count: int) -> np.ndarray:
    """(N, count) the other rows of the greatest cosine about the mean, in no order, or -1 where too few were seen.

    Random rows serve as the centres of cells, and each row is compared with those of the cells nearest to it.
    """
    x = vectors - vectors.mean(0)
    x /= np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-12)
    centres = x[np.random.default_rng(0).choice(len(x), -(-len(x) // _CELL), replace=False)]
    probes = np.empty((len(x), min(_PROBES, len(centres))), int)
    for rows in _batches(np.arange(len(x))):
        probes[rows] = np.argsort(-x[rows] @ centres.T)[:, :_PROBES]

    found, cosines = np.full((len(x), count), -1), np.full((len(x), count), -2, np.float32)
    for cell in range(len(centres)):
        members = np.flatnonzero(probes[:, 0] == cell)
        inside = x[members]
        for rows in _batches(np.flatnonzero((probes == cell).any(1))):
            new = x[rows] @ inside.T
            new[rows[:, None] == members] = -3
            both = np.hstack([cosines[rows], new])
            best = np.argpartition(-both, count - 1)[:, :count]
            cosines[rows] = np.take_along_axis(both, best, 1)
            found[rows] = np.take_along_axis(np.hstack([found[rows], np.broadcast_to(members, new.shape)]), best, 1)
    return found


def _batches(rows: np.ndarray) -> list[np.ndarray]:
    return np.split(rows, range(_BATCH, len(rows), _BATCH))
