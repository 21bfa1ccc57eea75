"""Reading a dataset as studies of format 1 did, so that they still find the images that they started with.

That release kept masks and augmented copies, scaled deep images one by one, knew fewer image formats, and used no
heuristics to find labels (`DataSpec.uses_heuristics`).
"""

from cdcls.data.format2 import measured_levels
from cdcls.data.layouts import list_images
from cdcls.data.scale import IMAGE_BY_IMAGE, Levels
from cdcls.data.scan import Scan
from cdcls.data.spec import DataSpec
from cdcls.data.usable_images import UsableImages, given_scale, readable_rows

_FORMATS = ("JPEG", "MPO", "PNG", "TIFF", "BMP", "WEBP", "GIF", "PPM")


def usable_images(spec: DataSpec, *, as_source: bool) -> UsableImages:
    listing, rows = list_images(spec, as_source=as_source, ignored=["*.dicom"]), []
    for entry, scan in readable_rows(listing, spec):
        if _was_read(scan):
            rows.append((entry, scan))
        else:
            listing.problems.append(f"{entry.path}: its format is not read under `rules: 1`; convert it to PNG")
    return UsableImages(listing, rows, given_scale(measured_levels(rows), spec) or IMAGE_BY_IMAGE)


def _was_read(scan: Scan) -> bool:
    if scan.levels is None:
        return scan.format in _FORMATS
    kind, low, high = Levels(*scan.levels)
    return scan.format in _FORMATS and kind == "integer" and low >= 0 and high < 2**16
