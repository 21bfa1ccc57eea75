"""The classifiers that are tried. They are few, because every further one is a chance to choose by luck."""

from collections.abc import Mapping
from typing import Any

from cdcls.fitting.validation import Candidate
from cdcls.model import ClsViT
from cdcls.settings import AdaptSettings, TrialSettings

_FEATURES = [
    *({"blocks": blocks, "parts": ["cls", "mean", "std"]} for blocks in ("all", "spread", "last4", "last")),
    {"blocks": "last", "parts": ["cls"]},
    {},  # the model's own
]
_HEADS = [("ridge", 1), ("ridge", 0.3), ("ridge", 3), ("ridge", 0.1), ("logistic", 0.3)]


def candidates_for(model: ClsViT, settings: TrialSettings, fixed: Mapping[str, Any]) -> list[Candidate]:
    """All have the model's crop and views, and the `fixed` blocks or parts. A tie goes to the earlier."""
    choices = [model.features.replace({**choice, **fixed}) for choice in _FEATURES]
    distinct = {tuple(model.pieces_of(features)): features for features in choices}
    heads = [AdaptSettings(method=method, penalty=penalty, standardize=True) for method, penalty in _HEADS]
    return [
        Candidate(settings.model_copy(update={"features": features, "adapt": adapt}), pieces)
        for pieces, features in distinct.items()
        for adapt in heads
    ]
