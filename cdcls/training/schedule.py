"""The factor on every learning rate. It depends on the step's number alone, so a resumed run meets the same."""

import math

from cdcls.settings import TrainSettings


def rate_factor(train: TrainSettings, step: int, steps_per_epoch: int) -> float:
    """The factor on every learning rate. `step` is counted from 0, over the whole training."""
    warmup, total = train.warmup_epochs * steps_per_epoch, train.epochs * steps_per_epoch
    if step < warmup:
        return (step + 1) / warmup
    if train.schedule == "cosine":
        return (1 + math.cos(math.pi * (step - warmup) / (total - warmup))) / 2
    return 1.0
