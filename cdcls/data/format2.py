"""Scaling deep pixels as studies of format 2 did, so that their datasets keep their fingerprints.

That release also kept apart labels that differ in spacing, and found fewer files (`DataSpec.rules`).
"""

from cdcls.data.derived import ScannedImage
from cdcls.data.scale import Levels, plain_kind


def measured_levels(rows: list[ScannedImage]) -> list[Levels]:
    """The ranges that made up the scale: DICOM files of every depth were floats, and RGBA had eight bits."""
    levels = [Levels(*scan.levels) for _, scan in rows if scan.levels and not scan.deep_alpha]
    return [each._replace(kind=plain_kind(each.kind)) for each in levels]
