"""A worker that computes nothing, for tests of what the driver makes of given scores. It writes small real files."""

import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
from safetensors.numpy import save_file

from search.record import EpochResult, EvalResult
from search.record.folder import outcome_key, write_arrays
from search.runner.worker import Worker
from search.schedule.jobs import EpochScored, Evaluated, Failed, Trained


def work(job, manifest, score, at_rungs=None):
    """A score of None fails the job."""
    if score is None:
        yield Failed(reason="bad luck", in_training=False)
    folder, evaluation = Path(job.folder), manifest.study.evaluation
    (folder / job.attempt).mkdir(parents=True)
    for epoch in range(job.training.epoch + 1, job.settings.train.epochs + 1):
        if job.is_scored_at(epoch - 1):
            yield EpochScored(score=at_rungs or score)
        files = {kind: f"{job.attempt}/{kind}-{epoch}.safetensors" for kind in ("weights", "optimizer")}
        for name in files.values():
            save_file({"classifier": np.random.default_rng(0).random((manifest.classes, 2))}, folder / name)
        yield Trained(epoch=epoch, point=EpochResult(losses={}, time=time.time()), **files)

    outcomes = np.random.default_rng(0).random((evaluation.episodes, evaluation.way, evaluation.queries)) < score / 100
    keys = [outcome_key(manifest.targets, name, shot) for name in manifest.targets for shot in evaluation.shots]
    write_arrays(folder / (file := f"{job.attempt}/outcomes-{job.part}.npz"), dict.fromkeys(keys, outcomes))
    accuracies = {name: dict.fromkeys(evaluation.shots, score) for name in manifest.targets}
    yield Evaluated(result=EvalResult(accuracies=accuracies, outcomes=file, time=time.time()))


def scoring(score_of, at_rungs=lambda job: None):
    """Within it, every job gets the score that the function gives it. At rungs it may get another."""
    return patch.object(Worker, "run", lambda worker, job: work(job, worker.manifest, score_of(job), at_rungs(job)))


def favouring(count, share=1.0):
    """Within it, the real worker runs. Trials with this domains.count get `share` of their accuracy, others half."""
    run = Worker.run

    def biased(worker, job):
        for report in run(worker, job):
            if isinstance(report, Evaluated):
                factor = share if job.settings.domains.count == count else 0.5
                for shots in report.result.accuracies.values():
                    shots.update({shot: accuracy * factor for shot, accuracy in shots.items()})
            yield report

    return patch.object(Worker, "run", biased)
