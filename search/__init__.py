"""Running many CD-CLS trials. The names in `__all__` are the public interface."""

from search.api import StudyFailed, export, run, status

__all__ = ["StudyFailed", "export", "run", "status"]
