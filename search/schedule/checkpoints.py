"""Which checkpoints are kept, and which are taken from other studies."""

import logging
import shutil
from collections.abc import Sequence
from pathlib import Path

from cdcls.keys import ARITHMETIC_VERSION
from cdcls.settings import TrialSettings
from cdcls.storage import atomic_write
from search.kinds import kind_of
from search.kinds.requests import training_key
from search.record import Manifest, Record, Training, Trial, ranking
from search.record.copies import fetched, publish
from search.record.folder import new_attempt
from search.record.repair import is_intact

log = logging.getLogger(__name__)


# Which checkpoints are kept.

LEADERS = 3  # searched trials whose weights stay, at the least


def delete_unneeded_checkpoints(record: Record, *, done: bool) -> None:
    """Delete what `keep` does not ask for.

    A training that no trial names is left alone: its trial's file may be restored.
    """
    kind, keepers = kind_of(record), _keepers(record, done=done)
    # While a study is extended, its last verdict's models stay beside those that lead now.
    chosen = [models for models in (kind.models(), None if done else kind.choose_models()) if models]
    with_weights = {trial.training for trial in keepers}
    with_weights |= {record.trials[number].training for models in chosen for number in models.numbers}
    with_optimizer = {record.trials[models.best].training for models in chosen}  # so that it can train on
    with_optimizer |= {trial.training for trial in keepers if trial.state != "complete" or _is_partial(record, trial)}
    if done and chosen and record.manifest.study.keep == "best":
        with_weights, with_optimizer = {record.trials[chosen[0].best].training}, set()
    for training in map(record.training_of, record.trials):
        if training.weights and training.key not in with_weights:
            record.save_training(training.model_copy(update={"epoch": 0, "weights": None, "optimizer": None}))
        elif training.optimizer and training.key not in with_optimizer:
            record.save_training(training.model_copy(update={"optimizer": None}))


def _keepers(record: Record, *, done: bool) -> list[Trial]:
    def keeps(trial: Trial) -> bool:
        if trial.state in ("failed", "dropped"):  # it may yet go on
            return not done and trial.cause != "diverged"
        return trial.unfinished or (trial.state == "complete" and trial.kind != "search")

    searched = ranking.ranked(ranking.trials_of_kind(record, "search"))
    leaders = searched[: max(record.manifest.study.confirm.finalists, LEADERS)]
    return leaders + [trial for trial in record.trials if keeps(trial)]


def _is_partial(record: Record, trial: Trial) -> bool:
    return record.training_of(trial).epoch < trial.settings.train.epochs


# Taking a checkpoint from another study, where it has the weights that training here would give.


def reuse_checkpoint(record: Record, trial: Trial, reusable: Sequence[Record]) -> None:
    """Copy the furthest such checkpoint, so that this study stands alone."""
    offers = [
        (other_study, other)
        for other_study in reusable
        if _computes_alike(other_study.manifest, record.manifest, trial.settings)
        for other in other_study.trials
        if other_study.training_of(other).epoch > record.training_of(trial).epoch
        and _leads_to(trial, other_study, other)
    ]
    if not offers:
        return
    other_study, other = max(offers, key=lambda offer: offer[0].training_of(offer[1]).epoch)
    found, attempt = other_study.training_of(other), new_attempt(trial)

    def copied(name: str | None) -> str | None:
        if name is None:
            return None
        copy = f"{attempt}/{Path(name).name}"
        with atomic_write(record.file(copy)) as draft:
            shutil.copyfile(fetched(other_study.file(name)), draft)
        publish(record.file(copy))
        return copy

    unfinished = found.epoch < trial.settings.train.epochs
    files = {"weights": copied(found.weights), "optimizer": copied(found.optimizer if unfinished else None)}
    key = record.training_of(trial).key
    record.save_training(Training(key=key, curve=found.curve[: found.epoch], epoch=found.epoch, **files))
    log.info(
        "Trial %d reuses the weights after epoch %d from trial %d of %s.",
        trial.number,
        found.epoch,
        other.number,
        other_study.address,
    )


def _leads_to(trial: Trial, other_study: Record, other: Trial) -> bool:
    """Whether the other trial's checkpoint is one of this trial's epochs."""
    found, epochs = other_study.training_of(other), trial.settings.train.epochs
    if found.epoch > epochs or not (other.settings.train.epochs == epochs or other.settings.can_train_on()):
        return False
    if (
        training_key(other_study.manifest, other.settings.replace({"train.epochs": epochs}), other.clusters)
        != trial.training
    ):
        return False
    needed = [found.weights] if found.epoch == epochs else [found.weights, found.optimizer]
    return all(name and is_intact(other_study.file(name)) for name in needed)


def _computes_alike(other_study: Manifest, manifest: Manifest, settings: TrialSettings) -> bool:
    """Whether two studies agree in what a training's key leaves out, because it cannot differ within a study."""
    if any(launch.arithmetic != ARITHMETIC_VERSION for launch in other_study.launches if launch.hardware):
        return False
    own = settings.own_code() - {settings.adapt.method}
    if own and (
        other_study.accepted_changes or any(other_study.code.get(name) != manifest.code.get(name) for name in own)
    ):
        return False
    same_images = (
        other_study.targets == manifest.targets and other_study.study.evaluation.seed == manifest.study.evaluation.seed
    )
    return same_images or not (settings.train.styles or settings.trains_on_unlabelled)
