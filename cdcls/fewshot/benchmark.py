"""Evaluating one model on a user's data: in episodes, with a fixed support set, or as a classifier."""

import logging
from typing import Any, Literal

import numpy as np

from cdcls.data import Dataset
from cdcls.data.partition import usable_classes
from cdcls.digests import digest
from cdcls.errors import InputError, counted, some
from cdcls.fewshot.classifier import FewShotClassifier
from cdcls.fewshot.confusion import scored
from cdcls.fewshot.episodes import uneven_twin
from cdcls.fewshot.evaluation import Evaluator, accuracy, episode_interval
from cdcls.fewshot.splits import Pool
from cdcls.model import Classifier, Encoder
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
    for caution in on_spent_rows(dataset, splits, rows, part):
        log.warning("%s", caution)
    return rows, part


def on_spent_rows(dataset: Dataset, splits: dict[str, Any], rows: np.ndarray, part: PartChoice) -> list[str]:
    """A caution, if the model has met some of the images that it is to be tested on."""
    spent = selection_digests(splits)
    count = sum(dataset.digests[row] in spent for row in rows)
    if part == "select" or not count:
        return []
    images = counted(count, "image")
    return [f"{dataset.spec.path}: {images} helped to choose this model, or to train it, which flatters it."]


def selection_digests(splits: dict[str, Any]) -> set[str]:
    """Of the images that helped to choose or train a model."""
    return {each for split in splits.values() for each in split.get("select", {}).get("digests", ())}


def episode_pool(dataset: Dataset, rows: np.ndarray, evaluation: EvaluationSettings) -> Pool:
    usable = usable_classes(dataset, [rows], evaluation)
    if not usable.all():
        log.warning("%s: left out the classes %s.", dataset.spec.path, some(np.array(dataset.classes)[~usable]))
    return Pool(dataset, rows[usable[dataset.labels[rows]]])


def evaluate_episodes(
    encoder: Encoder, pools: dict[str, tuple[Pool, PartChoice]], evaluation: EvaluationSettings
) -> dict[str, Any]:
    evaluator = Evaluator(encoder)
    result = _episode_results(evaluator, pools, evaluation)
    if twin := uneven_twin(evaluation, encoder.adapt):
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


def fit_support(encoder: Encoder, support: Dataset, method: str | None) -> FewShotClassifier:
    return FewShotClassifier(encoder.scaled_for(support.scale), method=method).fit(support.paths, support.labels)


def evaluate_fixed(
    encoder: Encoder, support: Dataset, method: str | None, test: Dataset, rows: np.ndarray
) -> dict[str, Any]:
    """Fit on all of `support`, and label the given rows of `test`."""
    truth = _truth(test, rows, support.classes, support.spec.path)
    known = set(support.digests)
    shared = [test.paths[row] for row in rows if test.digests[row] in known]
    if shared:
        log.warning(
            "In both the support and the test set, which flatters the result: %s (%s)",
            counted(len(shared), "image"),
            some(shared, 3),
        )
    if groups := ({test.groups[row] for row in rows} & set(support.groups)) - {None}:
        log.warning(
            "In both the support and the test set: %s (%s)",
            counted(len(groups), "group"),
            some(sorted(map(str, groups))),
        )

    classifier = fit_support(encoder, support, method)
    predicted = classifier.predict([test.paths[row] for row in rows])
    about = {"method": classifier.adapt_.method, "support_images": len(support), "shared_images": len(shared)}
    return scored(truth, predicted, test.units[rows], support.classes) | {"ci95": None} | about


def evaluate_classifier(
    classifier: Classifier, splits: dict[str, Any], test: Dataset, rows: np.ndarray
) -> dict[str, Any]:
    classes, seen = classifier.classes_.tolist(), selection_digests(splits)
    truth = _truth(test, rows, classes, "the classifier")
    fitted_on = {group for split in splits.values() for group in split.get("groups", ())}
    if groups := sorted(str(group) for group in {test.groups[row] for row in rows} if digest(group) in fitted_on):
        log.warning("The classifier was fitted on images of %s (%s)", counted(len(groups), "test group"), some(groups))
    predicted = classifier.predict_proba([test.paths[row] for row in rows]).argmax(1)
    shared = sum(test.digests[row] in seen for row in rows)
    return scored(truth, predicted, test.units[rows], classes) | {"shared_images": shared}


def _truth(test: Dataset, rows: np.ndarray, classes: list[str], owner: str) -> np.ndarray:
    """The rows' labels as positions in `classes`."""
    names = [test.classes[label] for label in test.labels[rows]]
    if unknown := sorted(set(names) - set(classes)):
        raise InputError(
            f"{test.spec.path} has classes that {owner} has no example of: {some(map(repr, unknown))}. "
            "Add examples of them, or spell the labels alike."
        )
    return np.array([classes.index(name) for name in names])
