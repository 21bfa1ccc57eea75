"""MLflow as a view of the record. It may lag or fail, and the study loses nothing."""

from search.tracking.mirror import Tracker
from search.tracking.store import check_tracking

__all__ = ["Tracker", "check_tracking"]
