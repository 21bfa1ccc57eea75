"""Runs the search's own sampler and rungs, one trial at a time, on learning curves that are already known."""

from itertools import count
from pathlib import Path

from search.kinds.requests import TrialRequest
from search.record import DatasetInfo, EpochResult, EvalResult, Manifest, Record
from search.record.manifest import backbone_key
from search.schedule.sampler import Sampler, should_prune


def empty_record(study):
    source = DatasetInfo(
        fingerprint="", layout="", images=1, classes=[""] * 64, groups=None, skipped_images=0, notes=[]
    )
    backbones = {backbone_key(study.trial.backbone): ""}
    manifest = Manifest(id="", name="", kind="search", study=study, source=source, targets={}, backbones=backbones)
    return Record(Path(), manifest)


def replayed_trials(study, curve_of):
    """Each trial once it is pruned or complete. `curve_of(params)` maps the rungs and the last epoch to a score."""
    record = empty_record(study)
    sampler, rungs = Sampler(record), study.rungs()
    for number in count():
        trial = TrialRequest("", "search", sampler.suggest()).as_trial(record.manifest, number, None)
        record.trials.append(trial)
        curve, epochs = curve_of(trial.params), trial.settings.train.epochs
        for epoch in range(1, epochs + 1):
            score = curve[epoch] if epoch in rungs else None
            trial.curve.append(EpochResult(losses={}, time=0, score=score))
            if should_prune(trial, score, record.trials, rungs, study.search.reduction):
                trial.state = "pruned"
                break
        else:
            trial.state = "complete"
            trial.results["select"] = EvalResult(accuracies={"": {0: curve[epochs]}}, outcomes="", time=0)
        yield trial
