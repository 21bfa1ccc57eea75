"""Running many CD-CLS trials. The names in `__all__` are the public interface."""

from cdcls.errors import StudyFailed
from search.api import export, optuna_study, run, status, trials

__all__ = ["StudyFailed", "export", "optuna_study", "run", "status", "trials"]
