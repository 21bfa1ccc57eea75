"""The trials as a data frame."""

from typing import Any

import pandas as pd

from search.record import Record, Trial
from search.results.status import trial_status

_COLUMNS = ("number", "name", "kind", "state", "of", "seed", "epochs", "score", "test_score", "seconds", "error")


def trials_frame(record: Record) -> pd.DataFrame:
    return pd.DataFrame([_row(trial) for trial in record.trials])


def _row(trial: Trial) -> dict[str, Any]:
    status, scores = trial_status(trial), trial.scores
    curve = [{"epoch": epoch, "score": scores.get(epoch), **point.losses} for epoch, point in enumerate(trial.curve, 1)]
    accuracies = {
        f"{part}/{target}/{shot}-shot": accuracy
        for part, result in trial.results.items()
        for target, shots in result.accuracies.items()
        for shot, accuracy in shots.items()
    }
    return {name: status[name] for name in _COLUMNS} | trial.params | accuracies | {"curve": curve}
