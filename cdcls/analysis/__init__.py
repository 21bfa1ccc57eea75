"""The paper's analyses: domain similarity, similarity maps and the frequency sweep."""

from cdcls.analysis.measures import channel_cka, low_pass, similarity_maps
from cdcls.analysis.run import ANALYSES, Subject, run_analyses

__all__ = ["ANALYSES", "Subject", "channel_cka", "low_pass", "run_analyses", "similarity_maps"]
