"""The t interval of a sum of estimated variances. It imports no PyTorch, so the report can use it too."""

import math

from scipy import stats

Term = tuple[float, float]  # a variance, and its degrees of freedom


def satterthwaite_half_width(terms: list[Term], error_rate: float) -> float:
    """Half of the interval's width, with Satterthwaite's degrees of freedom."""
    variance, spread = sum(part for part, _ in terms), sum(part**2 / freedom for part, freedom in terms)
    return stats.t.ppf(1 - error_rate / 2, variance**2 / spread) * math.sqrt(variance) if spread else 0.0
