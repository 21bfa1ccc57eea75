"""What `cdcls data check` reports."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from cdcls.data.copies import survey_near_copies
from cdcls.data.dataset import Dataset
from cdcls.data.gate import feasible_episodes_text, halve, usable_classes
from cdcls.data.images import evaluation_view, read_image
from cdcls.data.public_sets import compare_with_published
from cdcls.errors import InputError, counted, first_few
from cdcls.settings import BackboneSettings, EvaluationSettings

_TILE, _COLUMNS, _CAPTION, _MAX_CLASSES = 96, 10, 22, 200


def summarize(dataset: Dataset, evaluation: EvaluationSettings) -> dict[str, Any]:
    counts, problems, notes = dataset.class_counts(), list(dataset.problems), list(dataset.notes)
    notes += dataset.enlargement(BackboneSettings().image_size)
    benchmark, published = compare_with_published(counts)
    copies: dict[str, list[int]] = defaultdict(list)
    for row, digest in enumerate(dataset.identities):
        copies[digest].append(row)
    duplicates = [rows for rows in copies.values() if len(rows) > 1]
    if mixed := [rows for rows in duplicates if len(set(dataset.labels[rows])) > 1]:
        examples = first_few((dataset.paths[row] for row in mixed[0]), 3)
        notes.append(
            f"Identical files have different labels in {counted(len(mixed), 'set')}, such as {examples}. Keep only "
            "the file with the right label."
        )

    near = survey_near_copies(dataset)
    if ungrouped := near.ungrouped():
        notes.append(f"{near.described(ungrouped)}. Each set of them counts as one group.")

    episodes = dict.fromkeys(["all", "split"], "No episode fits.")
    if len(counts) < 2:
        problems.append(
            f"There are usable images of {counted(len(counts), 'class')}, and two are needed. Give a folder that has "
            "a subfolder per class, or a table of paths and labels."
        )
    else:
        selects = halve(dataset.labels, near.units(), evaluation.seed)
        halves = [np.bincount(dataset.labels[side], minlength=len(counts)) for side in (selects, ~selects)]
        episodes["all"] = feasible_episodes_text(halves[0] + halves[1], evaluation)
        episodes["split"] = feasible_episodes_text(np.minimum(*halves), evaluation)
        try:  # fewer classes than the default way is nothing to fix
            way = min(evaluation.way, len(counts))
            usable_classes(dataset, [np.arange(len(dataset))], evaluation.replace({"way": way}))
        except InputError as error:
            problems.append(str(error))

    pairs = set(zip(dataset.labels.tolist(), dataset.groups, strict=True))
    groups = Counter(label for label, group in pairs if group is not None)
    return {
        "layout": dataset.layout,
        "images": len(dataset),
        "classes": counts,
        "groups": dataset.group_count,
        "groups_per_class": {name: groups[label] for label, name in enumerate(counts)} if groups else {},
        "duplicates": [[dataset.paths[row] for row in rows] for rows in duplicates],
        "near_copies": sum(map(len, near.sets())),
        "near_copy_sets": near.paths(),
        "benchmark": benchmark,
        "published": published,
        "scale": dict(dataset.spans),
        "episodes": episodes,
        "unusable": len(dataset.problems),
        "problems": problems,
        "notes": notes,
    }


def write_contact_sheet(dataset: Dataset, path: Path) -> None:
    """A picture of what the model will see: a row per class."""
    import matplotlib

    if path.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise InputError(f"--contact-sheet is {path}. Give a name that ends in .png or .jpg.")
    font = ImageFont.truetype(Path(matplotlib.get_data_path()) / "fonts/ttf/DejaVuSans.ttf", 13)
    classes = dataset.classes[:_MAX_CLASSES]
    sheet = Image.new("RGB", (_COLUMNS * (_TILE + 2) + 2, len(classes) * (_TILE + _CAPTION) + 2), "white")
    for label, name in enumerate(classes):
        rows, top = np.flatnonzero(dataset.labels == label), label * (_TILE + _CAPTION)
        ImageDraw.Draw(sheet).text((2, top + 4), f"{name} ({len(rows):,})", fill="black", font=font)
        spread = rows[np.linspace(0, len(rows) - 1, min(len(rows), _COLUMNS)).astype(int)]
        for column, row in enumerate(spread):
            tile = Image.fromarray(evaluation_view(read_image(dataset.paths[row], dataset.scale), _TILE))
            sheet.paste(tile, (2 + column * (_TILE + 2), top + _CAPTION))
    path.parent.mkdir(parents=True, exist_ok=True)
    sheet.save(path)
