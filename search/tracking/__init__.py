"""MLflow as a view of the record. It may lag, fail or be deleted without any loss."""

from search.tracking.tracker import Tracker

__all__ = ["Tracker"]
