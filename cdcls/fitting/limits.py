"""How much `cdcls fit` takes on. Within these limits it needs less than 8 GB of memory."""

import logging
from collections.abc import Mapping

from cdcls.errors import InputError
from cdcls.fitting.candidates import Pieces
from cdcls.model.features import Piece
from cdcls.settings import FeatureSettings

log = logging.getLogger(__name__)

MOST_IMAGES = 200_000
MOST_CLASSES = 1000
MOST_FEATURE_BYTES = 3 * 10**9


def check_size(path: str, images: int, classes: int) -> None:
    if images > MOST_IMAGES:
        raise InputError(
            f"{path} has {images:,} images, and fit takes at most {MOST_IMAGES:,}. "
            "Give a table that lists fewer images of the largest classes, or choose files with --include."
        )
    if classes > MOST_CLASSES:
        raise InputError(
            f"{path} has {classes:,} classes, and fit takes at most {MOST_CLASSES:,}. "
            "See with `cdcls data check` that the labels are read as you mean them, or leave some out with --exclude."
        )


def affordable(features: Mapping[Pieces, FeatureSettings], images: int, width: int) -> dict[Pieces, FeatureSettings]:
    """Those of the features that fit in memory together, the narrowest first in line. `width` is a piece's."""
    piece_bytes = 4 * width * images
    held: set[Piece] = set()
    for pieces in sorted(features, key=len):
        if len(held.union(pieces)) * piece_bytes <= MOST_FEATURE_BYTES:
            held.update(pieces)
    kept = {pieces: settings for pieces, settings in features.items() if held.issuperset(pieces)}
    limit = f"{MOST_FEATURE_BYTES / 1e9:g} GB"
    if not kept:
        raise InputError(
            f"The features of {images:,} images would take {min(map(len, features)) * piece_bytes / 1e9:.1f} GB, and "
            f"`cdcls fit` holds at most {limit} in memory. Choose smaller features, as with --blocks last --parts "
            "cls, or give fewer images."
        )
    if left_out := [str(settings.blocks) for pieces, settings in features.items() if pieces not in kept]:
        log.info(
            "Not trying --blocks %s, because the features would take more than %s of memory. To try them, give fewer "
            "images.",
            " or ".join(left_out),
            limit,
        )
    return kept
