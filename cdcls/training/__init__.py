"""Source training: batches, the schedule and the loop."""

from cdcls.training.batches import Source
from cdcls.training.loop import Trainer, restore_model

__all__ = ["Source", "Trainer", "restore_model"]
