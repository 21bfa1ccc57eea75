"""Comparing a dataset with the published counts of the benchmark's five."""

import re

from cdcls.data.tables import CHEST_FINDINGS

_ISIC = {"mel": 1113, "nv": 6705, "bcc": 514, "akiec": 327, "bkl": 1099, "df": 115, "vasc": 142}
_CHEST = dict(zip(map(str.lower, CHEST_FINDINGS), (4215, 1093, 3955, 9547, 2139, 2705, 2194), strict=True))
_EUROSAT = {"annualcrop", "herbaceousvegetation", "permanentcrop", "sealake", "pasture", "highway"}


def compare_with_published(class_counts: dict[str, int]) -> str | None:
    """A sentence on how the counts compare, if the class names are those of a benchmark dataset."""
    counts = {name.lower(): count for name, count in class_counts.items()}
    classes, images = len(counts), sum(counts.values())
    remark = ""
    if counts.keys() == _ISIC.keys():
        name, published, equal = "ISIC2018", "10,015 images in 7 classes", counts == _ISIC
    elif classes > 2 and counts.keys() <= _CHEST.keys():
        off_by = sum(abs(counts.get(finding, 0) - count) for finding, count in _CHEST.items())
        name, published = "ChestX", "25,848 images in 7 classes (25,847 in the paper)"
        equal = off_by <= 1 and images <= 25_848
    elif len(counts.keys() & _EUROSAT) > 3:
        name, published, equal = "EuroSAT", "27,000 images in 10 classes", (classes, images) == (10, 27_000)
    elif sum("___" in name for name in counts) > 4:
        name, published, equal = "CropDiseases", "43,456 images in 38 classes", (classes, images) == (38, 43_456)
        remark = " This is all of PlantVillage; the benchmark uses its train split." if images == 54_305 else ""
    elif 2 < classes <= 100 and all(re.fullmatch(r"n\d{8}", name) for name in counts):
        name, published = "miniImageNet", "64, 16 or 20 classes (train, val, test) of 600 images"
        equal = classes in (64, 16, 20) and set(counts.values()) == {600}
        remark = " A split with all 100 classes is not the benchmark's." if classes == 100 else ""
    else:
        return None
    if equal:
        return f"Matches the benchmark's {name}: {published}."
    return f"Differs from the benchmark's {name}, which has {published}; this has {images:,} in {classes}.{remark}"
