"""Evaluating one model on a user's data, in episodes."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from cdcls.data import Dataset, ImageLike
from cdcls.data.gate import is_met, key_cautions, linked, shared_groups, usable_classes
from cdcls.errors import InputError, counted, first_few
from cdcls.fewshot.evaluation import Evaluator
from cdcls.fewshot.intervals import Outcomes, accuracy_interval, episode_interval
from cdcls.fewshot.targets import Pool, uneven_evaluation
from cdcls.model import Encoder, Export
from cdcls.model.encoder import USUAL_NEIGHBOURS
from cdcls.model.export import Splits
from cdcls.settings import EvaluationSettings

log = logging.getLogger(__name__)

PartChoice = Literal["select", "test", "all"]


@dataclass(eq=False)
class Admitted:
    """The images of a dataset that pass the gate."""

    dataset: Dataset  # whose units join near copies
    rows: np.ndarray
    part: PartChoice
    left_out: int  # because the model has met their groups
    cautions: list[str]

    def refusal(self, reason: object) -> InputError:
        """The error for too few images, with why others were left out."""
        if not self.left_out:
            return InputError(str(reason))
        return InputError(
            f"{self.dataset.spec.path}: the model has met {self.left_out:,} of the {len(self.dataset):,} images or "
            f"their groups, and too few remain for a fair score. {reason}\nGive images that are new to it. --part all "
            "takes the met ones too, which flatters it."
        )

    def pool(self, evaluation: EvaluationSettings) -> Pool:
        """The images of the classes that can fill the episodes."""
        dataset, rows = self.dataset, self.rows
        try:
            usable = usable_classes(dataset, [rows], evaluation)
            pool = Pool(dataset, rows[usable[dataset.labels[rows]]])
            for shot in evaluation.shots:
                pool.episodes(evaluation, shot)
        except InputError as error:
            raise self.refusal(error) from None
        if not usable.all():
            log.warning(
                "%s: left out the classes %s, which have too few images for these episodes. To keep them, lower "
                "--shot or --queries, or add images.",
                dataset.spec.path,
                first_few(np.array(dataset.classes)[~usable]),
            )
        return pool


def admit(dataset: Dataset, splits: Splits, part: PartChoice | None = None, support: Dataset | None = None) -> Admitted:
    """The images to score a model on: those of groups that neither it nor its `support` has met, unless `part` says."""
    dataset, marks = linked(dataset), splits.marks
    met = is_met(dataset, marks)
    if support:
        own, theirs = shared_groups([dataset, support])
        met |= np.isin(own, theirs)
    if part == "select" and not met.any():
        raise InputError(f"--part select: this model has met no image of {dataset.spec.path}. Use --part all.")
    if part in ("select", "all"):
        return Admitted(dataset, np.flatnonzero(met | (part == "all")), part, 0, [])

    rows = np.array(splits.test_rows.get(dataset.fingerprint, range(len(dataset))), int)
    left_out = int(met.sum())
    if left_out:
        log.info("%s: left out %s whose groups the model has met.", dataset.spec.path, counted(left_out, "image"))
    part = "test" if left_out or dataset.fingerprint in splits.test_rows else "all"
    return Admitted(dataset, rows[~met[rows]], part, left_out, key_cautions(dataset, marks))


def with_neighbours(
    encoder: Encoder, images: Sequence[ImageLike], unlabelled: Dataset | Iterable[ImageLike] | None, count: int | None
) -> Encoder:
    """The model as it should see such images: with a new pool, or with the export's if that is like them.

    `count` is the number of neighbours, where the user gave one.
    """
    if count == 0:
        return replace(encoder, pools={}).using(None)
    own = next((pool.count for pool in encoder.pools.values()), USUAL_NEIGHBOURS)
    if isinstance(unlabelled, Dataset):
        return encoder.scaled_for(unlabelled.scale).with_unlabelled(unlabelled.paths, count or own, unlabelled.units)
    if unlabelled is not None:
        return encoder.with_unlabelled(unlabelled, count or own)
    if count and encoder.pools:
        encoder = encoder.reading(encoder.module.features.replace({"neighbours": count}))
    encoder = encoder.suited_to(images)
    if count and not encoder.neighbours:
        raise InputError(
            "Neighbours need unlabelled images, and the model has none that suit these images and features. Give some "
            "with --unlabelled FOLDER (in Python, `unlabelled=`)."
        )
    return encoder


def encoder_for(
    encoder: Encoder, export: Export, dataset: Dataset, unlabelled: Dataset | None = None, count: int | None = None
) -> Encoder:
    """The same for a dataset. One that the export was chosen on gets the pool that it had then."""
    for name, pool in export.pools.items():
        if pool.fingerprint == dataset.fingerprint and name in encoder.pools and not unlabelled:
            return encoder.using(encoder.pools[name])
    return with_neighbours(encoder, dataset.paths, unlabelled, count)


def evaluation_for(export: Export, datasets: Iterable[Dataset], changes: Mapping[str, Any]) -> EvaluationSettings:
    """The export's episodes, with some changes. Its study's `disjoint_groups` holds only for that study's targets."""
    own = all(dataset.fingerprint in export.splits.test_rows for dataset in datasets)
    return export.evaluation.replace({**({} if own else {"disjoint_groups": True}), **changes})


def evaluate_episodes(
    pools: Mapping[str, tuple[Encoder, Pool, PartChoice]], evaluation: EvaluationSettings
) -> dict[str, Any]:
    """One model's results. It may have other unlabelled images for each pool."""
    evaluators = {name: (Evaluator(encoder), pool, part) for name, (encoder, pool, part) in pools.items()}
    result, (encoder, *_) = _episode_results(evaluators, evaluation), next(iter(pools.values()))
    if twin := uneven_evaluation(evaluation, encoder.adapt):
        result["uneven"] = _episode_results(evaluators, twin)
    return result


def _episode_results(
    pools: Mapping[str, tuple[Evaluator, Pool, PartChoice]], evaluation: EvaluationSettings
) -> dict[str, Any]:
    results, targets = [], []
    for name, (evaluator, pool, part) in pools.items():
        log.info("Evaluating on %s (%s)", name, counted(len(pool.rows), "image"))
        cells = {}
        for shot, right in evaluator.outcomes(pool, evaluation, evaluator.encoder.adapt).items():
            cells[shot] = Outcomes(pool.episodes(evaluation, shot), pool.labels, pool.units, right[None])
            results.append(
                {"data": name, "part": part, "shot": shot}
                | accuracy_interval([[cells[shot]]])._asdict()
                | {"ci95": episode_interval(right)}
                | {"images": len(pool.rows), "classes": len(np.unique(pool.labels))}
                | {"skipped_images": len(pool.dataset.problems), "unlabelled": evaluator.encoder.unlabelled_images}
            )
        targets.append(cells)
    outcomes = [cell.right[0] for cells in targets for cell in cells.values()]
    once_each = results[:: len(evaluation.shots)]
    parts = {result["part"] for result in results}
    return {
        **accuracy_interval([list(cells.values()) for cells in targets])._asdict(),
        "ci95": episode_interval(*outcomes),
        "images": sum(result["images"] for result in once_each),
        "classes": sum(result["classes"] for result in once_each),
        "part": parts.pop() if len(parts) == 1 else "mixed",
        "way": evaluation.way,
        "queries": evaluation.queries,
        "balance": evaluation.balance,
        "episodes": len(outcomes[0]),
        "results": results,
        "averages": [
            {"shot": shot} | accuracy_interval([[cells[shot]] for cells in targets])._asdict()
            for shot in evaluation.shots
        ],
    }
