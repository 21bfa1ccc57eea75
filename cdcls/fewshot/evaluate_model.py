"""Evaluating one model on a user's data, in episodes."""

import logging
from typing import Any, Literal

import numpy as np

from cdcls.data import Dataset
from cdcls.data.halving import usable_classes
from cdcls.errors import InputError, counted, first_few
from cdcls.fewshot.episodes import uneven_evaluation
from cdcls.fewshot.evaluation import Evaluator, accuracy, episode_interval
from cdcls.fewshot.targets import Pool
from cdcls.model import Encoder
from cdcls.settings import EvaluationSettings

log = logging.getLogger(__name__)

PartChoice = Literal["select", "test", "all"]


def choose_rows(dataset: Dataset, splits: dict[str, Any], part: PartChoice | None) -> tuple[np.ndarray, PartChoice]:
    """The images to evaluate on. `splits` are an export's, and know its targets' images by their content."""
    own = [split for split in splits.values() if split["fingerprint"] == dataset.fingerprint]
    stored = {name: split[name] for split in own for name in ("select", "test") if name in split}
    part = part or ("test" if "test" in stored else "all")
    if part != "all" and part not in stored:
        reason = f"has no {part} images in this model's study" if own else "is not one of this model's own targets"
        raise InputError(f"--part {part}: {dataset.spec.path} {reason}. Use --part all.")
    rows = np.arange(len(dataset)) if part == "all" else np.array(stored[part]["rows"])
    for caution in used_row_cautions(dataset, splits, rows, part):
        log.warning("%s", caution)
    return rows, part


def used_row_cautions(dataset: Dataset, splits: dict[str, Any], rows: np.ndarray, part: PartChoice) -> list[str]:
    """A caution, if the model has met some of the images that it is to be tested on."""
    used = used_digests(splits)
    count = sum(dataset.digests[row] in used for row in rows)
    if part == "select" or not count:
        return []
    images = counted(count, "image")
    return [
        f"{dataset.spec.path}: {images} helped to choose or train this model, which flatters it. For a fair score, "
        "give --data images that are new to it."
    ]


def used_digests(splits: dict[str, Any]) -> set[str]:
    """The digests of the images that helped to choose or train a model."""
    return {each for split in splits.values() for each in split.get("select", {}).get("digests", ())}


def episode_pool(dataset: Dataset, rows: np.ndarray, evaluation: EvaluationSettings) -> Pool:
    usable = usable_classes(dataset, [rows], evaluation)
    if not usable.all():
        log.warning(
            "%s: left out the classes %s, which have too few images for these episodes. To keep them, lower --shot "
            "or --queries, or add images.",
            dataset.spec.path,
            first_few(np.array(dataset.classes)[~usable]),
        )
    return Pool(dataset, rows[usable[dataset.labels[rows]]])


def evaluate_episodes(
    encoder: Encoder, pools: dict[str, tuple[Pool, PartChoice]], evaluation: EvaluationSettings
) -> dict[str, Any]:
    evaluator = Evaluator(encoder)
    result = _episode_results(evaluator, pools, evaluation)
    if twin := uneven_evaluation(evaluation, encoder.adapt):
        result["uneven"] = _episode_results(evaluator, pools, twin)
    return result


def _episode_results(
    evaluator: Evaluator, pools: dict[str, tuple[Pool, PartChoice]], evaluation: EvaluationSettings
) -> dict[str, Any]:
    results, outcomes = [], []
    for name, (pool, part) in pools.items():
        log.info("Evaluating on %s (%s)", name, counted(len(pool.rows), "image"))
        for shot, graded in evaluator.outcomes(pool, evaluation, evaluator.encoder.adapt).items():
            outcomes.append(graded)
            results.append(
                {"data": name, "part": part, "shot": shot}
                | {"accuracy": accuracy(graded), "ci95": episode_interval(graded)}
                | {"images": len(pool.rows), "classes": len(np.unique(pool.labels))}
                | {"skipped_images": len(pool.dataset.problems)}
            )
    once_each = results[:: len(evaluation.shots)]
    parts = {result["part"] for result in results}
    return {
        "accuracy": float(np.mean([accuracy(graded) for graded in outcomes])),
        "ci95": episode_interval(*outcomes),
        "images": sum(result["images"] for result in once_each),
        "classes": sum(result["classes"] for result in once_each),
        "part": parts.pop() if len(parts) == 1 else "mixed",
        "way": evaluation.way,
        "queries": evaluation.queries,
        "balance": evaluation.balance,
        "episodes": len(outcomes[0]),
        "results": results,
    }
