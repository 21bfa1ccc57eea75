"""Taking a checkpoint from another study, where it has the weights that training here would give."""

import logging
import shutil
from collections.abc import Sequence
from pathlib import Path

from cdcls.effective_settings import ARITHMETIC_VERSION
from cdcls.settings import TrialSettings
from cdcls.storage import atomic_write
from search.design.keys import training_key
from search.record import Manifest, Record, Training, Trial
from search.record.folder import new_attempt
from search.record.repair import is_intact

log = logging.getLogger(__name__)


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
            shutil.copyfile(other_study.file(name), draft)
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
        other_study.folder,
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
    return same_images or not settings.train.styles
