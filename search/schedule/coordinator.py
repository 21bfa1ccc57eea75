"""The record's only writer: it takes the next steps, and books what workers report."""

import logging
import time
from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest

from safetensors import safe_open

from cdcls.canonical import inert_settings
from cdcls.errors import is_full_disk
from cdcls.settings import Part, TrialSettings
from cdcls.training import cluster_classes
from search.errors import StudyFailed
from search.record import Record, Training, Trial
from search.record.dropping import BY_HAND, take_requests
from search.record.entries import CLUSTERING_BASELINE, TrialState
from search.record.folder import new_attempt
from search.record.upkeep import mend_training
from search.schedule import design, ranking, verdict
from search.schedule.design import Wanted
from search.schedule.jobs import AnyReport, Evaluated, Failed, Job, Scored, Trained
from search.schedule.keeping import drop_unneeded_files
from search.schedule.reuse import borrow
from search.schedule.rungs import falls_at_rung
from search.schedule.sampler import Sampler
from search.schedule.steps import Add, Cluster, Copy, Fail, GiveUp, Run, Signal, next_step
from search.schedule.watch import Watch

log = logging.getLogger(__name__)

MOST_LOSSES = 5  # of a trial's worker in a row, without an epoch finished in between
MOST_HALVINGS = 8  # of the images in a pass; by then there is one


class Coordinator:
    def __init__(self, record: Record, lenders: Sequence[Record] = ()) -> None:
        self.record, self.head, self.lenders = record, record.head, lenders
        self.opening = design.opening_trials(record.head) + design.first_trials(record.head)
        self.sampler, self.watch = Sampler(record), Watch(record)
        self.busy: dict[int, Job] = {}
        self.done = False
        self._losses: Counter[int] = Counter()
        self._halvings: Counter[int] = Counter()
        self._reported: set[str] = set()
        self._enforced = 0.0

    def advance(self) -> Run | None:
        """Take every step that needs no worker. Returns the next that does, unless all have to wait."""
        while True:
            match step := next_step(self.record, self.opening, self.busy.keys()):
                case Add(wanted):
                    for each in wanted:
                        if design.missing(self.record.trials, [each]):  # a point may repeat a control
                            self._add(each)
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
                    if step is Signal.DONE and not self.done:
                        self.done = True
                        drop_unneeded_files(self.record, done=True)
                    return None

    def next_job(self) -> Job | None:
        step = self.advance()
        return self._start(step.trial, step.part) if step else None

    def book(self, number: int, report: AnyReport) -> bool:
        """Record a worker's report, and say whether its job goes on."""
        trial, job = self.record.trials[number], self.busy[number]
        self._account(trial, job, report)
        self.watch.heard(number, report.seconds)
        training = self.record.training_of(trial)
        match report:
            case Trained():
                curve = [*training.curve[: report.epoch - 1], report.point]
                files = {"weights": report.weights, "optimizer": report.optimizer}
                self.record.save_training(Training(key=training.key, curve=curve, epoch=report.epoch, **files))
                if trial.unfinished:
                    trial.curve.append(report.point.model_copy())
                del self._losses[number]
            case Scored():
                trial.curve[-1].score = report.score
                study = self.head.study
                if falls_at_rung(trial, report.score, self.record.trials, study.rungs(), study.search.reduction):
                    return self._end(trial, "pruned")
            case Evaluated(result=result):
                if result:
                    earlier = trial.results.get(job.part, result)  # there is one where a lost file is replaced
                    trial.results[job.part] = result.model_copy(update={"chosen": earlier.chosen})
                return self._end(trial, "complete")
            case Failed(out_of_memory=True) if job.halvings < MOST_HALVINGS:
                self._halvings[number] += 1
                log.warning("Trial %d ran out of memory, and goes on with half as many images in a pass.", number)
                self._release(trial)
                return False
            case Failed():
                if report.in_training and trial.unfinished:
                    self.record.save_training(training.model_copy(update={"error": report.reason}))
                return self._give_up_on(trial, report.reason)
        self.record.save_trial(trial)
        return True

    def lose(self, number: int, error: OSError | None) -> None:
        """The job's worker died, or its machine is at fault. The trial goes on from its last epoch."""
        trial = self.record.trials[number]
        self._losses[number] += 1
        if error and is_full_disk(error):
            raise error
        if self._losses[number] < MOST_LOSSES:
            cause = f" ({error})" if error else ""
            log.warning("Trial %d lost its worker%s, and goes on from epoch %d.", number, cause, len(trial.curve))
            self._release(trial)
        elif error:
            raise StudyFailed(f"Trial {number} cannot run, on {MOST_LOSSES} workers in a row: {error}")
        else:
            self._give_up_on(trial, f"its worker died {MOST_LOSSES} times in a row, perhaps for lack of memory")

    def enforce(self) -> None:
        """End the trials that were dropped or are out of time. A worker whose trial leaves `busy` has to be ended."""
        if time.monotonic() < self._enforced + 0.5:
            return
        self._enforced = time.monotonic()
        asked = take_requests(self.record.folder)
        for trial in self.record.trials:
            if trial.number in asked and trial.unfinished:
                self._end(trial, "dropped", BY_HAND)
            elif trial.number in self.busy and self.watch.is_overdue(trial):
                limit = self.head.study.search.trial_time
                self._give_up_on(trial, f"it worked for longer than search.trial_time, {limit:g} s")

    def release_all(self) -> None:
        for number in list(self.busy):
            self._release(self.record.trials[number])

    def _add(self, wanted: Wanted) -> Trial:
        unclustered = wanted.settings.clusters_needed(self.head.classes) and wanted.clusters is None
        baseline = self._baseline_for(wanted.settings) if unclustered else None
        trial = wanted.as_trial(self.head, len(self.record.trials), baseline)
        if trial.kind == "search":
            trial.name = f"trial-{trial.number}"
        original = None if wanted.of is None else self.record.trials[wanted.of]
        if original and trial.identity == design.identity(self.head, original.settings):
            trial.identity = original.identity  # the seed changes nothing, so what tuning found is its result too
        if baseline is None:
            trial.training = design.training_key(self.head, trial.settings, trial.clusters)
        self.record.save_trial(trial)
        return trial

    def _baseline_for(self, clustered: TrialSettings) -> int:
        settings = design.clustering_baseline(self.head, clustered)
        key = design.training_key(self.head, settings)
        kept = (trial for trial in self.record.trials if trial.training == key and trial.kind != "search")
        return (next(kept, None) or self._add(Wanted(CLUSTERING_BASELINE, "control", settings))).number

    def _suggest(self) -> None:
        if settings := self.sampler.suggest():
            self._add(Wanted("", "search", settings, tune=design.grid_of(self.head.study, settings)))
            ends_a_grid = self.head.study.search.sampler == "grid" and not ranking.has_trials_to_suggest(self.record)
            if ends_a_grid and self.sampler.suggest() is None:  # the budget was just enough
                self._note_exhausted()
        else:
            count = len(ranking.of_kind(self.record, "search"))
            log.warning(
                "The space is exhausted after %d trials: every other point repeats a trial or a control.", count
            )
            self._note_exhausted()

    def _note_exhausted(self) -> None:
        self.head.exhausted = ranking.space_digest(self.record)
        self.record.save_head()

    def _cluster(self, trial: Trial) -> None:
        assert trial.clusters_from is not None
        if self.record.trials[trial.clusters_from].kind == "lost":
            trial.clusters_from = self._baseline_for(trial.settings)
            self.record.save_trial(trial)
            return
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
        mend_training(self.record, trial)
        borrow(self.record, trial, self.lenders)
        study, training = self.head.study, self.record.training_of(trial)
        if trial.unfinished:
            scores = [point.score for point in trial.curve]
            trial.state, trial.curve = "running", [point.model_copy() for point in training.curve[: training.epoch]]
            for point, score in zip_longest(trial.curve, scores[: training.epoch]):
                point.score = score
        else:
            self._void_what_it_replaces(trial, part)
        self.busy[trial.number] = job = Job(
            folder=str(self.record.folder.absolute()),
            launch=self.head.launches[-1].id,
            trial=trial.number,
            attempt=new_attempt(trial),
            settings=trial.settings,
            tune=trial.tune if trial.unfinished else {},
            clusters=trial.clusters,
            training=training.model_copy(update={"curve": []}),
            rungs=study.rungs() if trial.unfinished and trial.kind == "search" else [],
            score_every=study.search.score_every if trial.unfinished else 0,
            scored=bool(trial.curve) and trial.curve[-1].score is not None,
            part=part,
            extensible=self.head.kind != "ablation" and trial.settings.can_train_on(),
            halvings=self._halvings[trial.number],
        )
        self.record.save_trial(trial)
        return job

    def _void_what_it_replaces(self, trial: Trial, part: Part) -> None:
        """For a later job of a complete trial. On a GPU, weights that are trained again differ a little."""
        if self.record.training_of(trial).epoch < trial.settings.train.epochs:
            trial.results = {name: each.model_copy(update={"outcomes": None}) for name, each in trial.results.items()}
        reached = ranking.current_verdict(self.record)
        if part == "test" and reached and reached.comparisons is not None:
            reached.comparisons = None
            self.record.save_head()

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
        """A complete trial stays complete, for test images decide nothing. The next launch tries again."""
        if trial.unfinished:
            return self._end(trial, "failed", reason)
        where = "on the test images" if self.busy[trial.number].part == "test" else "in replacing a lost file"
        return self._end(trial, "complete", f"{where}: {reason}")

    def _release(self, trial: Trial) -> None:
        del self.busy[trial.number]
        self.watch.forget(trial.number)
        if trial.unfinished:
            trial.state = "interrupted"
        self.record.save_trial(trial)

    def _end(self, trial: Trial, state: TrialState, error: str | None = None) -> bool:
        self.busy.pop(trial.number, None)
        self.watch.forget(trial.number)
        if trial.unfinished and (selected := trial.results.get("select")) and selected.chosen:
            trial.settings = trial.settings.replace(selected.chosen)
            inert = {name for name in inert_settings(trial.settings) if name.startswith("adapt.")}
            trial.params = {
                name: value for name, value in (trial.params | selected.chosen).items() if name not in inert
            }
        self.record.end_trial(trial, state, error)
        drop_unneeded_files(self.record, done=False)
        return False
