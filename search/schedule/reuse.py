"""Taking a checkpoint from another study, where it has the weights that training here would give."""

import logging
import shutil
from collections.abc import Sequence
from pathlib import Path

from cdcls.canonical import ARITHMETIC
from cdcls.settings import TrialSettings
from cdcls.storage import staged
from search.record import Head, Record, Training, Trial
from search.record.folder import new_attempt
from search.record.upkeep import is_whole
from search.schedule.design import training_key

log = logging.getLogger(__name__)


def borrow(record: Record, trial: Trial, lenders: Sequence[Record]) -> None:
    """Copy the furthest such checkpoint, so that this study stands alone."""
    offers = [
        (lender, other)
        for lender in lenders
        if _computes_alike(lender.head, record.head, trial.settings)
        for other in lender.trials
        if lender.training_of(other).epoch > record.training_of(trial).epoch and _leads_to(trial, lender, other)
    ]
    if not offers:
        return
    lender, other = max(offers, key=lambda offer: offer[0].training_of(offer[1]).epoch)
    lent, attempt = lender.training_of(other), new_attempt(trial)

    def copied(name: str | None) -> str | None:
        if name is None:
            return None
        copy = f"{attempt}/{Path(name).name}"
        with staged(record.file(copy)) as draft:
            shutil.copyfile(lender.file(name), draft)
        return copy

    unfinished = lent.epoch < trial.settings.train.epochs
    files = {"weights": copied(lent.weights), "optimizer": copied(lent.optimizer if unfinished else None)}
    key = record.training_of(trial).key
    record.save_training(Training(key=key, curve=lent.curve[: lent.epoch], epoch=lent.epoch, **files))
    log.info("Trial %d takes epoch %d from trial %d of %s.", trial.number, lent.epoch, other.number, lender.folder)


def _leads_to(trial: Trial, lender: Record, other: Trial) -> bool:
    """Whether the other trial's checkpoint is one of this trial's epochs."""
    lent, epochs = lender.training_of(other), trial.settings.train.epochs
    if lent.epoch > epochs or not (other.settings.train.epochs == epochs or other.settings.can_train_on()):
        return False
    if training_key(lender.head, other.settings.replace({"train.epochs": epochs}), other.clusters) != trial.training:
        return False
    needed = [lent.weights] if lent.epoch == epochs else [lent.weights, lent.optimizer]
    return all(name and is_whole(lender.file(name)) for name in needed)


def _computes_alike(lender: Head, head: Head, settings: TrialSettings) -> bool:
    """What a key leaves out because it cannot differ within one study."""
    if any(launch.arithmetic != ARITHMETIC for launch in lender.launches if launch.hardware):
        return False
    own = settings.own_code() - {settings.adapt.method}
    if own and (lender.accepted_changes or any(lender.code.get(name) != head.code.get(name) for name in own)):
        return False
    same_images = lender.targets == head.targets and lender.study.evaluation.seed == head.study.evaluation.seed
    return same_images or not settings.train.styles
