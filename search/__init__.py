"""Running many CD-CLS trials. The names in `__all__` are the public interface."""

from search.api import export, run, status
from search.errors import StudyFailed

__all__ = ["StudyFailed", "export", "run", "status"]
