"""Carries out each next action of a running study, and records what the workers report."""

import logging
import time
from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from safetensors import safe_open

from cdcls.bucket import address_of
from cdcls.errors import StudyFailed, is_full_disk
from cdcls.keys import inert_settings
from cdcls.methods.cd_cls import cluster_classes
from cdcls.settings import Part, TrialSettings
from search.kinds import kind_of
from search.kinds.requests import TrialRequest, identity, missing, training_key, tuning_grid
from search.record import Record, Trial, ranking
from search.record.copies import fetched
from search.record.entries import CLUSTERING_BASELINE, Activity, Cause, TrialState
from search.record.folder import new_attempt
from search.record.repair import repair_training
from search.schedule import verdict
from search.schedule.actions import (
    AddSeeds,
    AddTrials,
    AssignClusters,
    ChooseModels,
    Compare,
    ConfirmFinalists,
    CopyResults,
    FailTrial,
    GiveUp,
    RunJob,
    Signal,
    next_action,
)
from search.schedule.budget import Budget, Clock
from search.schedule.checkpoints import delete_unneeded_checkpoints, reuse_checkpoint
from search.schedule.jobs import AnyReport, EpochScored, Evaluated, Failed, Job, Trained
from search.schedule.sampler import Sampler, should_prune
from search.schedule.watchdog import BY_HAND, Watchdog

log = logging.getLogger(__name__)

MOST_LOSSES = 5  # of a trial's worker in a row, without a checkpoint in between
MOST_HALVINGS = 8  # of the images in a pass; by then there is one
_ACTIVITIES: dict[type, Activity] = {Trained: "epoch", EpochScored: "rung"}  # any other report ends an evaluation


class Coordinator:
    """Hands jobs to a runner, and stores the reports that come back."""

    def __init__(self, record: Record, reusable: Sequence[Record] = ()) -> None:
        self.record, self.manifest, self.reusable = record, record.manifest, reusable
        self.kind = kind_of(record)
        self.opening = self.kind.opening_trials()
        self.sampler, self.watchdog = Sampler(record), Watchdog(record)
        self.workers = 1  # how many jobs can run at a time, as the driver keeps it
        self.clock = Clock(record)
        self.budget = Budget(record, self.clock, lambda: self.workers) if self.manifest.study.search.budget else None
        self.running: dict[int, Job] = {}
        self.done = False
        self._losses: Counter[int] = Counter()
        self._halvings: Counter[int] = Counter()
        self._last_report: dict[str, float] = {}  # attempt → when it came
        self._enforced = 0.0

    def advance(self) -> RunJob | None:
        """Take every action that needs no worker. Returns the next that does, unless all have to wait."""
        while True:
            match action := next_action(self.record, self.opening, self.running.keys(), self.workers):
                case ConfirmFinalists() if self.budget and self.budget.cut_confirmation_to_fit():
                    continue  # the cut is in the record now, so the next action follows it
                case AddSeeds(requests) if self.budget and not self.budget.admit_seeds(requests):
                    continue  # so is this refusal
                case Signal.SUGGEST if self.budget and not self.budget.admit_suggestion():
                    if not self.manifest.cuts.search_ended:
                        return None  # a running trial may yet be pruned, and leave time for another
                case AddTrials(requests):
                    for request in requests:
                        if missing(self.record.trials, [request]):  # a point may repeat a control
                            self._add(request)
                case Signal.SUGGEST:
                    self._suggest()
                case AssignClusters(trial):
                    self._cluster(trial)
                case CopyResults(trial, twin):
                    trial.curve, trial.results = list(twin.curve), dict(twin.results)
                    self._end(trial, "complete")
                case FailTrial(trial, reason, cause):
                    self._end(trial, "failed", reason, cause)
                case Signal.DECIDE:
                    self.manifest.verdicts.append(verdict.decide(self.record))
                    self.record.save_manifest()
                case ChooseModels(reached):
                    reached.models = self.kind.choose_models(among_kept=True)
                    self.record.save_manifest()
                case Compare(reached):
                    reached.comparisons = verdict.compare(self.record, reached)
                    reached.measurements = verdict.measure(self.record, reached.groups, reached.models)
                    self.record.save_manifest()
                case GiveUp(reason):
                    raise StudyFailed(reason)
                case RunJob():
                    return action
                case _:
                    if action is Signal.DONE and not self.done:
                        self.done = True
                        delete_unneeded_checkpoints(self.record, done=True)
                    return None

    def next_job(self) -> Job | None:
        action = self.advance()
        return self._start(action.trial, action.part) if action else None

    def handle_report(self, number: int, report: AnyReport) -> bool:
        """Record a worker's report, and say whether its job goes on."""
        trial, job = self.record.trials[number], self.running[number]
        self._account(trial, job, report)
        self.watchdog.heard(number, report.seconds)
        training = self.record.training_of(trial)
        match report:
            case Trained():
                training = training.model_copy(update={"curve": [*training.curve[: report.epoch - 1], report.point]})
                if report.weights:
                    training.epoch = report.epoch
                    training.weights, training.optimizer = report.weights, report.optimizer
                    self.record.expect(report.weights, report.optimizer)
                    del self._losses[number]
                if report.weights or training.key not in self.record.trainings:
                    self.record.save_training(training)
                else:  # the worker waits for each write, and the trial's file gets this epoch too
                    self.record.trainings[training.key] = training
                if trial.unfinished:
                    trial.curve.append(report.point.model_copy())
            case EpochScored():
                trial.curve[-1].score = report.score
                study = self.manifest.study
                if should_prune(trial, report.score, self.record.trials, self.kind.rungs(), study.search.reduction):
                    self._end(trial, "pruned")
                    return False
            case Evaluated(result=result):
                if result:
                    self.record.expect(result.outcomes)
                    earlier = trial.results.get(job.part, result)  # there is one where a lost file is replaced
                    trial.results[job.part] = result.model_copy(update={"chosen": earlier.chosen})
                self._end(trial, "complete")
                return False
            case Failed(out_of_memory=True) if job.halvings < MOST_HALVINGS:
                self._halvings[number] += 1
                log.warning(
                    "Trial %d ran out of memory. It goes on with half as many images in each forward pass, and the "
                    "same train.batch_size.",
                    number,
                )
                self._release(trial)
                return False
            case Failed():
                if report.in_training and trial.unfinished:
                    failure = {"error": report.reason, "cause": report.cause}
                    self.record.save_training(training.model_copy(update=failure))
                self._give_up_on(trial, report.reason, report.cause)
                return False
        self.record.save_trial(trial)
        return True

    def handle_lost_worker(self, number: int, error: OSError | None) -> None:
        """The job's worker died, or its machine is at fault. The trial goes on from its last checkpoint."""
        trial = self.record.trials[number]
        self._losses[number] += 1
        if error and is_full_disk(error):
            raise error
        if self._losses[number] < MOST_LOSSES:
            cause, epoch = f" ({error})" if error else "", self.record.training_of(trial).epoch
            log.warning("Trial %d lost its worker%s, and goes on from epoch %d.", number, cause, epoch)
            self._release(trial)
        elif error:
            raise StudyFailed(f"Trial {number} cannot run, on {MOST_LOSSES} workers in a row: {error}")
        else:
            self._give_up_on(
                trial,
                f"its worker died {MOST_LOSSES} times in a row, perhaps for lack of memory. Lower "
                "resources.max_concurrent, or use a machine with more memory.",
            )

    def end_unwanted_trials(self) -> None:
        """End the trials that were dropped or are out of time. The caller then has to end their workers."""
        if time.monotonic() < self._enforced + 0.5:
            return
        self._enforced = time.monotonic()
        asked = self.watchdog.take_requests()
        for trial in self.budget.overdue_trials() if self.budget else ():
            self._end(trial, "dropped", "to keep to search.budget", "out of budget")
        for trial in self.record.trials:
            if trial.number in asked and trial.unfinished:
                self._end(trial, "dropped", BY_HAND, "dropped by hand")
            elif trial.number in self.running and self.watchdog.is_overdue(trial):
                limit = self.manifest.study.search.trial_time
                self._give_up_on(
                    trial,
                    f"it ran for longer than search.trial_time ({limit:g} s). If it did not hang, raise that limit.",
                )
            elif self.budget and (silence := self.watchdog.silence(trial.number)) > self.budget.longest_silence():
                reason = f"it reported nothing for {silence:.0f} s. If it did not hang, raise search.budget"
                if trial.unfinished:  # not failed: that could end the study, which has other models to give
                    self._end(trial, "dropped", f"because {reason}")
                else:
                    self._give_up_on(trial, f"{reason}.")

    def release_all(self) -> None:
        for number in list(self.running):
            self._release(self.record.trials[number])

    def _add(self, request: TrialRequest) -> Trial:
        unclustered = request.settings.clusters_needed(self.manifest.classes) and request.clusters is None
        baseline = self._baseline_for(request.settings) if unclustered else None
        trial = request.as_trial(self.manifest, len(self.record.trials), baseline)
        if trial.kind == "search":
            trial.name = f"trial-{trial.number}"
        original = None if request.of is None else self.record.trials[request.of]
        if original and trial.identity == identity(self.manifest, original.settings):
            trial.identity = original.identity  # the seed changes nothing, so what tuning found is its result too
        if baseline is None:
            trial.training = training_key(self.manifest, trial.settings, trial.clusters)
        self.record.save_trial(trial)
        return trial

    def _baseline_for(self, clustered: TrialSettings) -> int:
        settings = self.kind.clustering_baseline(clustered)
        key = training_key(self.manifest, settings)
        kept = (trial for trial in self.record.trials if trial.training == key and trial.kind != "search")
        return (next(kept, None) or self._add(TrialRequest(CLUSTERING_BASELINE, "control", settings))).number

    def _suggest(self) -> None:
        if settings := self.sampler.suggest():
            self._add(TrialRequest("", "search", settings, tune=tuning_grid(self.manifest.study, settings)))
            ends_a_grid = self.manifest.study.search.sampler == "grid" and not self.kind.has_trials_to_suggest()
            if ends_a_grid and self.sampler.suggest() is None:  # the budget was just enough
                self._note_exhausted()
        else:
            count = len(ranking.trials_of_kind(self.record, "search"))
            log.warning(
                "The search ends after %d trials, because every combination in `space` has been tried, as a trial or "
                "a control. To search on, add values to `space`.",
                count,
            )
            self._note_exhausted()

    def _note_exhausted(self) -> None:
        self.manifest.exhausted = ranking.space_digest(self.record)
        self.record.save_manifest()

    def _cluster(self, trial: Trial) -> None:
        assert trial.clusters_from is not None
        if self.record.trials[trial.clusters_from].kind == "lost":
            trial.clusters_from = self._baseline_for(trial.settings)
            self.record.save_trial(trial)
            return
        count = trial.settings.clusters_needed(self.manifest.classes)
        alike = (
            other
            for other in self.record.trials
            if (other.clusters_from, other.settings.domains.count) == (trial.clusters_from, count)
        )
        trial.clusters = next((other.clusters for other in alike if other.clusters), None)
        if trial.clusters is None:
            file = self.record.weights_of(self.record.trials[trial.clusters_from])
            assert count and file
            with safe_open(fetched(file), "np") as weights:
                trial.clusters = cluster_classes(weights.get_tensor("classifier"), count)
        trial.training = training_key(self.manifest, trial.settings, trial.clusters)
        self.record.save_trial(trial)

    def _start(self, trial: Trial, part: Part) -> Job:
        repair_training(self.record, trial)
        reuse_checkpoint(self.record, trial, self.reusable)
        study, training = self.manifest.study, self.record.training_of(trial)
        if trial.unfinished:
            scores = [point.score for point in trial.curve]
            trial.state, trial.curve = "running", [point.model_copy() for point in training.curve[: training.epoch]]
            for point, score in zip_longest(trial.curve, scores[: training.epoch]):
                point.score = score
        else:
            self._void_what_it_replaces(trial, part)
        self.running[trial.number] = job = Job(
            folder=address_of(self.record.folder.absolute()),
            launch=self.manifest.launches[-1].id,
            trial=trial.number,
            attempt=new_attempt(trial),
            settings=trial.settings,
            tune=trial.tune if trial.unfinished else {},
            by_target=self._target_choices(trial),
            clusters=trial.clusters,
            training=training.model_copy(update={"curve": []}),
            rungs=self.kind.rungs() if trial.unfinished and trial.of is None else [],
            score_every=study.search.score_every if trial.unfinished else 0,
            scored=bool(trial.curve) and trial.curve[-1].score is not None,
            part=part,
            extensible=self.kind.keeps_optimizer and trial.settings.can_train_on(),
            halvings=self._halvings[trial.number],
        )
        self.record.save_trial(trial)
        return job

    def _target_choices(self, trial: Trial) -> dict[str, dict[str, Any]]:
        """The features and heads that tuning chose for single targets: the trial's, or else its finalist's."""
        selected = trial.results.get("select") or ranking.original(self.record, trial).results.get("select")
        return {name: choice.chosen for name, choice in selected.by_target.items()} if selected else {}

    def _void_what_it_replaces(self, trial: Trial, part: Part) -> None:
        """Forget the results that a complete trial's new job will replace. Retrained weights can differ a little."""
        if self.record.training_of(trial).epoch < trial.settings.train.epochs:
            trial.results = {name: each.model_copy(update={"outcomes": None}) for name, each in trial.results.items()}
        reached = self.kind.current_verdict()
        if part == "test" and reached and reached.measurements:
            reached.measurements = None  # so that all is compared again
            self.record.save_manifest()

    def _account(self, trial: Trial, job: Job, report: AnyReport) -> None:
        trial.seconds += report.seconds
        trial.images += report.images
        trial.peak_memory = max(trial.peak_memory, report.peak_memory)
        now = time.monotonic()
        if job.attempt not in self._last_report:
            trial.nodes.append(report.node)
        # The driver's clock includes Ray's overhead, but before a job's first report also the wait for a worker.
        seconds = now - self._last_report.get(job.attempt, now - report.seconds)
        self._last_report[job.attempt] = now
        if not isinstance(report, Failed):
            activity = _ACTIVITIES.get(type(report), job.part)
            count, total = trial.timings.get(activity, (0, 0.0))
            trial.timings[activity] = count + 1, total + seconds
        if report.hardware not in (hardware := self.manifest.launches[-1].hardware):
            hardware.append(report.hardware)
            self.record.save_manifest()

    def _give_up_on(self, trial: Trial, reason: str, cause: Cause = "error") -> None:
        """Fail the trial. One that is complete stays so, since its test decides nothing; the next launch retries it."""
        if trial.unfinished:
            self._end(trial, "failed", reason, cause)
        elif self.running[trial.number].part == "test":
            self._end(trial, "complete", f"on the test images: {reason}")
        else:
            self._end(trial, "complete", f"while it was scored again to replace a lost file: {reason}")

    def _release(self, trial: Trial) -> None:
        del self.running[trial.number]
        self.watchdog.forget(trial.number)
        if trial.unfinished:
            trial.state = "interrupted"
        self.record.save_trial(trial)

    def _end(self, trial: Trial, state: TrialState, error: str | None = None, cause: Cause = "error") -> None:
        self.running.pop(trial.number, None)
        self.watchdog.forget(trial.number)
        if trial.unfinished and (selected := trial.results.get("select")) and selected.chosen:
            _adopt_tuned_settings(trial, selected.chosen)
        self.record.end_trial(trial, state, error, cause)
        delete_unneeded_checkpoints(self.record, done=False)


def _adopt_tuned_settings(trial: Trial, chosen: dict[str, Any]) -> None:
    """Make what tuning chose the trial's own settings, which its test and its export then use."""
    trial.settings = trial.settings.replace(chosen)
    inert = {name for name in inert_settings(trial.settings) if name.startswith("adapt.")}
    trial.params = {name: value for name, value in (trial.params | chosen).items() if name not in inert}
