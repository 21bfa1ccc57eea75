"""What `cdcls data check` reports."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np

from cdcls.data.copies import survey_near_copies
from cdcls.data.dataset import Dataset
from cdcls.data.halving import feasible_episodes_text, halve, usable_classes
from cdcls.data.published_counts import compare_with_published
from cdcls.errors import InputError, counted, first_few
from cdcls.settings import BackboneSettings, EvaluationSettings


def summarize(dataset: Dataset, evaluation: EvaluationSettings) -> dict[str, Any]:
    counts, problems, notes = dataset.class_counts(), list(dataset.problems), list(dataset.notes)
    notes += dataset.enlargement(BackboneSettings().image_size)
    published = compare_with_published(counts)
    copies: dict[str, list[int]] = defaultdict(list)
    for row, digest in enumerate(dataset.digests):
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
        notes.append(
            f"{near.described(ungrouped)}. `cdcls fit` keeps them in one fold, but they flatter a study's scores. "
            "Give each object a group, with --group-column or --group-pattern."
        )

    episodes = dict.fromkeys(["all", "split"], "No episode fits.")
    if len(counts) < 2:
        problems.append(
            f"There are usable images of {counted(len(counts), 'class')}, and two are needed. Give a folder that has "
            "a subfolder per class, or a table of paths and labels."
        )
    else:
        selects = halve(dataset.labels, dataset.units, evaluation.seed)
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
        "benchmark": published and published.sentence,
        "published": published.per_class if published else {},
        "scale": dict(dataset.spans),
        "episodes": episodes,
        "unusable": len(dataset.problems),
        "problems": problems,
        "notes": notes,
    }
