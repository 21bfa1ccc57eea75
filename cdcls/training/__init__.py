"""Source training: batches, objectives, pseudo-domains and the loop."""

from cdcls.training.batches import Source
from cdcls.training.clusters import cluster_classes
from cdcls.training.loop import Trainer, restore_model
from cdcls.training.objectives import Step, import_term

__all__ = ["Source", "Step", "Trainer", "cluster_classes", "import_term", "restore_model"]
