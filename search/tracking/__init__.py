"""MLflow as a view of the record. It may lag or fail, and the study loses nothing."""

from search.tracking.experiment import check_tracking
from search.tracking.tracker import Tracker

__all__ = ["Tracker", "check_tracking"]
