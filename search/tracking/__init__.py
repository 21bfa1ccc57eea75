"""MLflow as a view of the record. It may lag or fail, and the study loses nothing."""

from search.tracking.experiment import check_tracking
from search.tracking.mirror import Tracker
from search.tracking.models import check_model_name

__all__ = ["Tracker", "check_model_name", "check_tracking"]
