"""The study file: reading it, merging its layers, and checking what can be checked without data."""

from search.study.layers import load_study, override, shipped_studies
from search.study.schema import Arm, Resources, Study, TargetSpec
from search.study.space import Axis, Range

__all__ = ["Arm", "Axis", "Range", "Resources", "Study", "TargetSpec", "load_study", "override", "shipped_studies"]
