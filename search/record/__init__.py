"""A study's folder. It is the truth: the sampler, the rungs, MLflow and the report are rebuilt from it."""

from search.record.entries import (
    Comparison,
    DatasetInfo,
    EpochResult,
    EvalResult,
    Launch,
    Manifest,
    Training,
    Trial,
    Verdict,
)
from search.record.folder import Record, is_study, is_writable, read_manifest
from search.record.lock import driver_lock, has_driver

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
