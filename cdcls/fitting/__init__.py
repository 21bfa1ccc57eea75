"""One classifier for all of a dataset's classes, from all its images: `cdcls fit`."""

from cdcls.fitting.fit import fit_classifier, named

__all__ = ["fit_classifier", "named"]
