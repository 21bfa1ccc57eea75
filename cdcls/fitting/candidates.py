"""The features and heads that `cdcls fit` tries. They are few, since each is one more chance to choose by luck."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from cdcls.adapt import make_head
from cdcls.adapt.large_support import LargeSupport
from cdcls.adapt.linear import CentredSupport, LinearHead
from cdcls.model import ClsViT
from cdcls.model.features import Piece
from cdcls.settings import AdaptSettings, FeatureSettings

Pieces: TypeAlias = tuple[Piece, ...]

HEADS_AND_PENALTIES = [("ridge", 0.3), ("ridge", 1), ("ridge", 3), ("ridge", 0.1), ("logistic", 0.3)]
_FEATURES: list[dict[str, Any]] = [
    *({"blocks": blocks, "parts": ["cls", "mean", "std"]} for blocks in ("all", "spread", "last4", "last")),
    {"blocks": "last", "parts": ["cls"]},
    {},  # the model's own
]


class Candidate(NamedTuple):
    pieces: Pieces
    method: str
    penalty: float

    @property
    def adapt(self) -> AdaptSettings:
        return AdaptSettings(method=self.method, penalty=self.penalty, standardize=True)

    def fit(self, support: CentredSupport | LargeSupport) -> LinearHead:
        head = make_head(self.adapt)
        assert isinstance(head, LinearHead)
        if isinstance(support, LargeSupport):
            head.fit_large(support)
        else:
            head.fit_centred(support)
        return head


def features_for(model: ClsViT, fixed: Mapping[str, Any]) -> dict[Pieces, FeatureSettings]:
    """The features to try. All have the model's crop and views, and the `fixed` blocks or parts."""
    choices = [model.features.replace({**choice, **fixed}) for choice in _FEATURES]
    return {tuple(model.pieces_of(features)): features for features in choices}
