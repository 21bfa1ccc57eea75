"""The one rule for fair scores: a model is scored on groups that it has not met.

A group joins an image to its identical and near copies, and to whatever names the same patient, lesion or object. A
model has met the groups that trained it or chose it. It remembers them as a set of marks, which are strings.
"""

import hmac
import logging
import secrets
from collections import Counter
from collections.abc import Iterable, Sequence, Set
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from cdcls.data.cache import cached
from cdcls.data.copies import FEW_SHOTS, sketch_neighbours, survey_near_copies
from cdcls.data.dataset import PER_IMAGE, Dataset, joined_by
from cdcls.data.spec import BUILTIN_PREFIX
from cdcls.errors import InputError, counted, first_few
from cdcls.settings import EvaluationSettings
from cdcls.storage import digest

log = logging.getLogger(__name__)

_GROUP, _SKETCH = "group:", "sketch:"
_LEAST_BITS = 16
FEWEST_UNLABELLED, MOST_UNLABELLED = 10, 20_000  # images in a pool


def linked(dataset: Dataset) -> Dataset:
    """The dataset, with units that join near copies too."""
    return replace(dataset, units=survey_near_copies(dataset).units()) if _may_have_copies(dataset) else dataset


def shared_groups(datasets: Sequence[Dataset]) -> list[np.ndarray]:
    """For each dataset, its images' groups, by ids that hold across all the datasets."""
    counts = [len(dataset) for dataset in datasets]
    origins, starts = np.repeat(np.arange(len(datasets)), counts), np.cumsum([0, *counts])[:-1]
    lists: dict[str, Any] = {name: [*chain(*(getattr(each, name) for each in datasets))] for name in PER_IMAGE}
    together = replace(
        datasets[0],
        labels=np.concatenate([dataset.labels + start for dataset, start in zip(datasets, starts, strict=True)]),
        units=np.concatenate([dataset.units + start for dataset, start in zip(datasets, starts, strict=True)]),
        sizes=np.concatenate([dataset.sizes for dataset in datasets]),
        **lists,
    )
    copies: list[int | None] = [None] * len(together)
    if len(datasets) > 1 and any(map(_may_have_copies, datasets)):
        for number, rows in enumerate(survey_near_copies(together).sets()):
            for row in rows if len(set(origins[rows])) > 1 else ():
                copies[row] = number
    return np.split(joined_by(together.units.tolist(), together.identities, together.groups, copies), starts[1:])


def unlabelled_pool(images: Dataset, target: Dataset, tested: Sequence[tuple[Dataset, np.ndarray]]) -> Dataset:
    """The images, less the groups of the `tested` rows, and sampled if they are many. They get the target's scale,
    and their units get its ids, so that a group which is in both can be told.
    """
    labelled = list(dict.fromkeys([target, *(dataset for dataset, _ in tested)]))
    own, *others = shared_groups([linked(images), *labelled])
    groups = dict(zip(labelled, others, strict=True))
    barred = [group for dataset, rows in tested for group in groups[dataset][rows].tolist()]
    free = np.flatnonzero(~np.isin(own, barred))
    if len(free) < FEWEST_UNLABELLED:
        raise InputError(
            f"{images.spec.path} has {counted(len(images), 'image')}, of which {len(images) - len(free):,} are test "
            f"images or of their groups. A pool of unlabelled images needs {FEWEST_UNLABELLED} others. Add more."
        )
    rows, unit_of = sampled(images, free), dict(zip(groups[target].tolist(), target.units.tolist(), strict=True))
    lost = len(images) - len(free)
    left_out = f", and leaves out {lost:,} that share a group with test images" if lost else ""
    log.info("%s: the pool has %s%s.", images.spec.path, counted(len(rows), "unlabelled image"), left_out)
    units = np.array([unit_of.get(group, len(target) + group) for group in own[rows].tolist()])
    return replace(images.subset(rows), units=units, scale=images.scale.following(target.scale))


def sampled(dataset: Dataset, rows: np.ndarray) -> np.ndarray:
    """As many of the rows as a pool may have. The images' own pixels choose them, so no other image has a say."""
    return np.sort(sorted(rows, key=dataset.identities.__getitem__)[:MOST_UNLABELLED])


def marks_of(dataset: Dataset, rows: Iterable[int]) -> set[str]:
    """What a model remembers of images that it meets: their pixels' digests, their sketches and their groups."""
    marks, names = set(), set()
    for row in rows:
        marks |= {dataset.identities[row], _SKETCH + dataset.sketches[row]}
        names.add(dataset.groups[row])
    return marks | set(group_marks(digest(name) for name in names - {None}))


def group_marks(digests: Iterable[str]) -> list[str]:
    """The marks of groups, from the digests of their names.

    Patients' ids are few enough to try them all against any hash. So these take a key, which stays with the user.
    """
    if not (digests := list(digests)):
        return []
    key, prefix = _key(), _own_prefix()
    return [prefix + hmac.digest(key, each.encode(), "sha256").hex()[:16] for each in digests]


def is_met(dataset: Dataset, marks: Set[str]) -> np.ndarray:
    """(N,) whether the marks name an image, or another of its unit. Earlier releases marked files, not pixels."""
    if not marks:
        return np.zeros(len(dataset), bool)
    names = list(set(dataset.groups) - {None})
    known = {name for name, mark in zip(names, group_marks(map(digest, names)), strict=True) if mark in marks}
    images = zip(dataset.identities, dataset.digests, dataset.groups, strict=True)
    met = np.array([pixels in marks or file in marks or group in known for pixels, file, group in images])
    if _may_have_copies(dataset):
        met[_copies_of_absent_images(dataset, marks, met)] = True
    return np.isin(dataset.units, dataset.units[met])


def key_cautions(dataset: Dataset, marks: Set[str]) -> list[str]:
    """A caution if the marks name groups under a key that is not here."""
    if not dataset.group_count:
        return []
    own = _own_prefix()
    if all(mark.startswith(own) for mark in marks if mark.startswith(_GROUP)):
        return []
    return [
        "The model was made with another key, so a group that it has met is known only by its images, not by its "
        "name. Leave such groups out, or copy the folder `keys` from its maker's `cdcls data cache` to yours."
    ]


def _copies_of_absent_images(dataset: Dataset, marks: Set[str], met: np.ndarray) -> np.ndarray:
    """The rows that are copies of met images, where only the sketches of those are at hand."""
    remembered = {mark.removeprefix(_SKETCH) for mark in marks if mark.startswith(_SKETCH)}
    absent = sorted(remembered - {dataset.sketches[row] for row in np.flatnonzero(met)})
    if not absent or met.all():
        return np.zeros(0, int)
    pairs, distances, usual = sketch_neighbours([*dataset.sketches, *absent], FEW_SHOTS)
    # Images that all look alike have nearly the same sketches, which then tell nothing.
    rows, others = np.sort(pairs[2 * distances + _LEAST_BITS < usual], axis=1).T
    return rows[(rows < len(dataset)) & (others >= len(dataset))]


def _may_have_copies(dataset: Dataset) -> bool:
    return not dataset.spec.path.startswith(BUILTIN_PREFIX)


def _key() -> bytes:
    def draw(draft: Path) -> None:
        draft.touch(0o600)
        draft.write_text(secrets.token_hex(32))

    return cached("keys/groups", draw).read_bytes()


def _own_prefix() -> str:
    return f"{_GROUP}{digest(_key().hex())[:8]}:"


# Halving a dataset, and telling which episodes its classes can fill.


def halve(
    labels: np.ndarray,
    units: np.ndarray,
    seed: int,
    inside: np.ndarray | None = None,
    outside: np.ndarray | None = None,
) -> np.ndarray:
    """A mask of about half of each class, with every unit wholly on one side. Two masks can pin units to a side."""
    contents: list[Counter[int]] = [Counter() for _ in range(units.max() + 1)]
    for unit, label in zip(units.tolist(), labels.tolist(), strict=True):
        contents[unit][label] += 1
    shuffled = np.random.default_rng(seed).permutation(len(contents))
    sizes = np.bincount(units)
    lead: Counter[int] = Counter()  # per class, selection images minus test images
    selects, tests = np.zeros((2, len(contents)), bool)
    for half, pinned in ((selects, inside), (tests, outside)):
        if pinned is not None:
            half[units[pinned]] = True
    lead.update(labels[selects[units]].tolist())
    lead.subtract(labels[tests[units]].tolist())
    free = shuffled[~(selects | tests)[shuffled]]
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
    too_small = ~usable if halved else ~usable & (counts > 0)  # a part may lack a class altogether
    if usable.sum() >= evaluation.way and (dataset.spec.skip_small_classes or not too_small.any()):
        return usable
    if not counts.any() and not halved:
        raise InputError(f"{dataset.spec.path} has no images left for the episodes.")
    if not too_small.any():
        way = usable.sum()
        raise InputError(
            f"{dataset.spec.path} has {way} classes, too few for {evaluation.way}-way episodes. "
            f"Use --way {way} (in a study, evaluation.way: {way})."
        )
    small = first_few(f"{dataset.classes[label]} ({counts[label]})" for label in np.flatnonzero(too_small))
    where = " in each half (selection and test; groups and copies stay together)" if halved else ""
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
