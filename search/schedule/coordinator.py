"""The record's only writer: it takes the next steps, and books what workers report."""

import errno
import logging
import time
import uuid
from collections import Counter

from safetensors import safe_open

from cdcls.settings import Part
from cdcls.training import cluster_classes
from search.errors import StudyFailed
from search.record import Record, Training, Trial
from search.record.entries import CLUSTERING_BASELINE, TrialState
from search.schedule import design, ranking, verdict
from search.schedule.design import Wanted
from search.schedule.jobs import AnyReport, Evaluated, Failed, Job, Scored, Trained
from search.schedule.rungs import falls_at_rung
from search.schedule.sampler import Sampler
from search.schedule.steps import Cluster, Copy, Fail, GiveUp, Run, Signal, next_step, space_digest

log = logging.getLogger(__name__)

MOST_LOSSES = 5  # of a trial's worker in a row, without an epoch finished in between


class Coordinator:
    def __init__(self, record: Record) -> None:
        self.record, self.head = record, record.head
        self.opening = design.opening_trials(record.head)
        self.sampler = Sampler(record)
        self.busy: dict[int, Job] = {}
        self.done = False
        self._losses: Counter[int] = Counter()
        self._reported: set[str] = set()

    def advance(self) -> Run | None:
        """Take every step that needs no worker. Returns the next that does, unless all have to wait."""
        while True:
            match step := next_step(self.record, self.opening, self.busy.keys()):
                case Wanted():
                    self._add(step)
                case Signal.SUGGEST:
                    self._suggest()
                case Cluster(trial):
                    self._cluster(trial)
                case Copy(trial, twin):
                    trial.curve, trial.results = list(twin.curve), dict(twin.results)
                    self._end(trial, "complete")
                case Fail(trial, reason):
                    self._end(trial, "failed", reason)
                case Signal.DECIDE:
                    self.head.verdicts.append(verdict.decide(self.record))
                    self.record.save_head()
                case Signal.COMPARE:
                    reached = ranking.current_verdict(self.record)
                    assert reached
                    reached.comparisons = verdict.compare(self.record, reached)
                    self.record.save_head()
                case GiveUp(reason):
                    raise StudyFailed(reason)
                case Run():
                    return step
                case _:
                    self.done = step is Signal.DONE
                    return None

    def next_job(self) -> Job | None:
        step = self.advance()
        return self._start(step.trial, step.part) if step else None

    def book(self, number: int, report: AnyReport) -> bool:
        """Record a worker's report, and say whether its job goes on."""
        trial, job = self.record.trials[number], self.busy[number]
        self._account(trial, job, report)
        match report:
            case Trained():
                curve = [*self.record.training_of(trial).curve[: report.epoch - 1], report.point]
                files = {"weights": report.weights, "optimizer": report.optimizer}
                self.record.save_training(Training(key=job.training.key, curve=curve, epoch=report.epoch, **files))
                trial.curve.append(report.point.model_copy())
                del self._losses[number]
            case Scored():
                trial.curve[-1].score = report.score
                study = self.head.study
                if falls_at_rung(trial, report.score, self.record.trials, study.rungs(), study.search.reduction):
                    return self._end(trial, "pruned")
            case Evaluated():
                if report.result:
                    trial.results[job.part] = report.result
                return self._end(trial, "complete")
            case Failed():
                if report.in_training:
                    self.record.save_training(Training(key=job.training.key, error=report.reason))
                return self._give_up_on(trial, report.reason)
        self.record.save_trial(trial)
        return True

    def lose(self, number: int, error: OSError | None) -> None:
        """The job's worker died, or its machine is at fault. The trial goes on from its last epoch."""
        trial = self.record.trials[number]
        self._losses[number] += 1
        if error and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise error
        if self._losses[number] < MOST_LOSSES:
            cause = f" ({error})" if error else ""
            log.warning("Trial %d lost its worker%s, and goes on from epoch %d.", number, cause, len(trial.curve))
            self._release(trial)
        elif error:
            raise StudyFailed(f"Trial {number} cannot run: {error}")
        else:
            self._give_up_on(trial, f"its worker died {MOST_LOSSES} times in a row, perhaps for lack of memory")

    def release_all(self) -> None:
        for number in list(self.busy):
            self._release(self.record.trials[number])

    def drop_unneeded_weights(self) -> None:
        needed = ranking.needed_trainings(self.record)
        for training in list(self.record.trainings.values()):
            if training.weights and training.key not in needed:
                self.record.save_training(Training(key=training.key, curve=training.curve))

    def _add(self, wanted: Wanted) -> Trial:
        baseline = self._baseline_for(wanted) if wanted.settings.clusters_needed(self.head.classes) else None
        trial = wanted.as_trial(self.head, len(self.record.trials), baseline)
        if trial.kind == "search":
            trial.name = f"trial-{trial.number}"
        original = None if wanted.of is None else self.record.trials[wanted.of]
        if original and trial.identity == design.identity(self.head, original.settings):
            trial.identity = original.identity  # the seed changes nothing, so what tuning found is its result too
        if baseline is None:
            trial.training = design.training_key(self.head, trial.settings)
        self.record.save_trial(trial)
        return trial

    def _baseline_for(self, wanted: Wanted) -> int:
        if wanted.of is not None and (original := self.record.trials[wanted.of].clusters_from) is not None:
            return original
        settings = design.clustering_baseline(self.head, wanted.settings)
        key = design.training_key(self.head, settings)
        kept = (trial for trial in self.record.trials if trial.training == key and trial.kind != "search")
        return (next(kept, None) or self._add(Wanted(CLUSTERING_BASELINE, "control", settings))).number

    def _suggest(self) -> None:
        if settings := self.sampler.suggest():
            self._add(Wanted("", "search", settings, tune=design.grid_of(self.head.study, settings)))
        else:
            count = len(ranking.of_kind(self.record, "search"))
            log.warning(
                "The space is exhausted after %d trials: every other point repeats a trial or a control.", count
            )
            self.head.exhausted = space_digest(self.record)
            self.record.save_head()

    def _cluster(self, trial: Trial) -> None:
        assert trial.clusters_from is not None
        count = trial.settings.clusters_needed(self.head.classes)
        alike = (
            other
            for other in self.record.trials
            if (other.clusters_from, other.settings.domains.count) == (trial.clusters_from, count)
        )
        trial.clusters = next((other.clusters for other in alike if other.clusters), None)
        if trial.clusters is None:
            assert count
            with safe_open(str(self.record.weights_of(self.record.trials[trial.clusters_from])), "np") as weights:
                trial.clusters = cluster_classes(weights.get_tensor("classifier"), count)
        trial.training = design.training_key(self.head, trial.settings, trial.clusters)
        self.record.save_trial(trial)

    def _start(self, trial: Trial, part: Part) -> Job:
        study, training, epochs = self.head.study, self.record.training_of(trial), trial.settings.train.epochs
        files = [training.weights] + [training.optimizer] * (training.epoch < epochs)
        if not all(name and self.record.file(name).exists() for name in files):
            training = Training(key=training.key)
        scored = {epoch: point.score for epoch, point in enumerate(trial.curve, 1) if epoch <= training.epoch}
        trial.curve = [
            point.model_copy(update={"score": scored.get(epoch)})
            for epoch, point in enumerate(training.curve[: training.epoch], 1)
        ]
        due = set(study.rungs() if trial.kind == "search" else ())
        due |= set(range(every, epochs, every) if (every := study.search.score_every) else ())
        self.busy[trial.number] = job = Job(
            folder=str(self.record.folder.absolute()),
            launch=self.head.launches[-1].id,
            trial=trial.number,
            attempt=f"attempts/{trial.number:04}-{uuid.uuid4().hex[:8]}",
            settings=trial.settings,
            tune=trial.untuned,
            clusters=trial.clusters,
            training=training.model_copy(update={"curve": []}),
            score_at=sorted(epoch for epoch in due if scored.get(epoch) is None and self.head.has("select")),
            part=part,
        )
        if trial.unfinished:
            trial.state = "running"
        self.record.save_trial(trial)
        return job

    def _account(self, trial: Trial, job: Job, report: AnyReport) -> None:
        trial.seconds += report.seconds
        trial.images += report.images
        trial.peak_memory = max(trial.peak_memory, report.peak_memory)
        if job.attempt not in self._reported:
            self._reported.add(job.attempt)
            trial.nodes.append(report.node)
        if report.hardware not in (hardware := self.head.launches[-1].hardware):
            hardware.append(report.hardware)
            self.record.save_head()

    def _give_up_on(self, trial: Trial, reason: str) -> bool:
        """A trial that fails on the test images stays complete: test images decide nothing."""
        return (
            self._end(trial, "failed", reason)
            if trial.unfinished
            else self._end(trial, "complete", f"on the test images: {reason}")
        )

    def _release(self, trial: Trial) -> None:
        del self.busy[trial.number]
        if trial.unfinished:
            trial.state = "interrupted"
            self.record.save_trial(trial)

    def _end(self, trial: Trial, state: TrialState, error: str | None = None) -> bool:
        self.busy.pop(trial.number, None)
        if (selected := trial.results.get("select")) and selected.chosen:
            trial.settings, trial.params = trial.settings.replace(selected.chosen), trial.params | selected.chosen
        trial.state, trial.error, trial.ended = state, error, trial.ended or time.time()
        self.record.save_trial(trial)
        self.drop_unneeded_weights()
        return False
