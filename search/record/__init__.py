"""A study's folder. It is the truth: the sampler, the rungs, MLflow and the report are rebuilt from it."""

from search.record.entries import Comparison, EpochResult, EvalResult, Training, Trial, Verdict
from search.record.folder import Record, is_study, is_writable, read_manifest
from search.record.lock import driver_lock, has_driver
from search.record.manifest import DatasetInfo, Launch, Manifest

__all__ = [
    "Comparison",
    "DatasetInfo",
    "EpochResult",
    "EvalResult",
    "Launch",
    "Manifest",
    "Record",
    "Training",
    "Trial",
    "Verdict",
    "driver_lock",
    "has_driver",
    "is_study",
    "is_writable",
    "read_manifest",
]
