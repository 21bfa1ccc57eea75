"""Source training: batches, the schedule, pseudo-domains and the loop."""

from cdcls.training.batches import Source
from cdcls.training.clusters import cluster_classes
from cdcls.training.loop import Trainer, restore_model

__all__ = ["Source", "Trainer", "cluster_classes", "restore_model"]
