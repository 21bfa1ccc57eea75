"""Running many CD-CLS trials. The names in `__all__` are the public interface."""

from search.api import export, optuna_study, run, status, trials
from search.errors import StudyFailed

__all__ = ["StudyFailed", "export", "optuna_study", "run", "status", "trials"]
