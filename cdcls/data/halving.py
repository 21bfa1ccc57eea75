"""Halving a dataset, and telling which episodes its classes can fill."""

from collections import Counter

import numpy as np

from cdcls.data.dataset import Dataset
from cdcls.errors import InputError, counted, first_few
from cdcls.settings import EvaluationSettings


def halve(labels: np.ndarray, units: np.ndarray, seed: int, pinned: np.ndarray | None = None) -> np.ndarray:
    """A mask of about half of each class, with every unit wholly on one side. It covers all that `pinned` marks."""
    contents: list[Counter[int]] = [Counter() for _ in range(units.max() + 1)]
    for unit, label in zip(units.tolist(), labels.tolist(), strict=True):
        contents[unit][label] += 1
    shuffled = np.random.default_rng(seed).permutation(len(contents))
    sizes = np.bincount(units)
    lead: Counter[int] = Counter()  # per class, selection images minus test images
    selects = np.zeros(len(contents), bool)
    if pinned is not None:
        selects[units[pinned]] = True
        lead.update(labels[selects[units]].tolist())
    free = shuffled[~selects[shuffled]]
    # Large units go first, in random order, so that single images can even out what they leave.
    for unit in free[np.argsort(-sizes[free], kind="stable")].tolist():
        selects[unit] = side = sum(lead[label] * count for label, count in contents[unit].items()) <= 0
        for label, count in contents[unit].items():
            lead[label] += count if side else -count
    return selects[units]


def usable_classes(
    dataset: Dataset, parts: list[np.ndarray], evaluation: EvaluationSettings, *, halved: bool = False
) -> np.ndarray:
    """A mask of the classes that can fill an episode in every part. Others are an error, unless skipped."""
    counts = np.min([np.bincount(dataset.labels[rows], minlength=len(dataset.classes)) for rows in parts], axis=0)
    usable = counts >= evaluation.images_per_class
    too_small = ~usable if halved else ~usable & (counts > 0)  # a stored part may lack a class altogether
    if usable.sum() >= evaluation.way and (dataset.spec.skip_small_classes or not too_small.any()):
        return usable
    if not too_small.any():
        way = usable.sum()
        raise InputError(
            f"{dataset.spec.path} has {way} classes, too few for {evaluation.way}-way episodes. "
            f"Use --way {way} (in a study, evaluation.way: {way})."
        )
    small = first_few(f"{dataset.classes[label]} ({counts[label]})" for label in np.flatnonzero(too_small))
    where = " in each half (selection and test; groups and identical images stay together)" if halved else ""
    remedies = [feasible_episodes_text(counts[usable | too_small], evaluation)]
    if usable.sum() >= 2:
        way_too = f", and use --way {usable.sum()} (`evaluation.way`)" if usable.sum() < evaluation.way else ""
        remedies.append(f"Leave them out with --skip-small-classes (in a study, `skip_small_classes: true`){way_too}.")
    raise InputError(
        f"{dataset.spec.path}: {max(evaluation.shots)} shots and {evaluation.queries} queries need "
        f"{counted(evaluation.images_per_class, 'image')} per class{where}. Too small: {small}. " + " ".join(remedies)
    )


def feasible_episodes_text(counts: np.ndarray, evaluation: EvaluationSettings) -> str:
    """A sentence that gives the episodes nearest to the wanted ones that all classes can fill."""
    smallest = int(counts.min())
    if smallest < 2 or len(counts) < 2:
        return "No episode fits every class: that takes two classes, and two images in each. Add images."
    shot = min(max(evaluation.shots), max(smallest - evaluation.queries, smallest // 2))
    way, queries = min(evaluation.way, len(counts)), min(evaluation.queries, smallest - shot)
    return f"Every class has enough images for {way}-way, {shot}-shot episodes with {queries} queries."
