"""The jobs that a study still has to run, and how long they take.

One list serves `--dry-run`, the budget and the time left. They differ only in its prices, which are assumed, probed
(`launch/speed.py`), or observed in the study's own trials.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from statistics import fmean, median

from cdcls.adapt import episode_count, make_head
from cdcls.keys import token_key_fields
from cdcls.settings import AFTER_TRAINING, VIEWS, Part
from search.kinds import StudyKind, kind_of
from search.kinds.requests import TrialRequest, missing, training_key, tuning_grid
from search.labels import CONTROLS
from search.record import DatasetInfo, Manifest, Record, Trial, ranking
from search.record.entries import CLUSTERING_BASELINE, Activity
from search.study.space import extremes, size

# Ended trials, from which the rate of pruning is taken. The sampler's first ten are random, and more often pruned.
ENOUGH_SEARCHED = 14
_RECENT = 6  # trials that a time is taken from, so that it follows a change of machine
_MOST_CORNERS = 64  # of a space that needs no training
_NOT_ADDED = -1  # the number of a trial that is only expected
_UNKNOWN = "unknown"  # the name of one whose settings the sampler has yet to choose
_STAGES = {"control": "controls", "search": "search", "confirm": "confirmation", "arm": "arms"}


@dataclass(frozen=True)
class Job:
    """One or more alike jobs. The amounts are totals, and are fractions where pruning may end a job early."""

    trial: Trial
    part: Part = "select"
    count: float = 1
    epochs: float = 0
    rungs: float = 0  # scorings at a rung
    scorings: float = 1  # on all images of the part
    embeddings: float = 1  # those of the scorings that cannot use another job's features

    @property
    def stage(self) -> str:
        return "test" if self.part == "test" else _STAGES[self.trial.kind]

    @property
    def is_suggestion(self) -> bool:
        return self.stage == "search" and self.trial.number == _NOT_ADDED

    @property
    def phase(self) -> int:
        """A job waits for all those of earlier phases: 0 can start now, 1 waits for the search, and 2 is the test."""
        if self.part == "test":
            return 2
        return int(self.trial.number == _NOT_ADDED and not self.is_suggestion)

    @property
    def tunes(self) -> bool:
        return bool(self.trial.tune) and self.part == "select"


Price = Callable[[Job], float]  # in a worker's seconds


def duration(jobs: Iterable[Job], price: Price, workers: int) -> float:
    """The seconds until the last job ends, when each in turn goes to the worker that is free first."""
    phases: dict[int, list[float]] = defaultdict(lambda: [0.0] * min(workers, 10_000))
    for job in jobs:
        ends, pieces = phases[job.phase], min(math.ceil(job.count), 20 * workers)
        seconds = price(job) / pieces
        for _ in range(pieces):
            heapq.heapreplace(ends, ends[0] + seconds)
    return sum(map(max, phases.values()))


def before_the_start(manifest: Manifest) -> Record:
    """A record in memory, in which the trials that the study names itself are waiting."""
    record = Record(Path(), manifest.model_copy(update={"verdicts": [], "exhausted": None}))
    kind = kind_of(record)
    requests = kind.opening_trials()
    clustered = [each.settings for each in requests if each.settings.clusters_needed(manifest.classes)]
    baselines = {training_key(manifest, settings): settings for settings in map(kind.clustering_baseline, clustered)}
    for key in baselines.keys() - {training_key(manifest, each.settings) for each in requests}:
        requests.append(TrialRequest(CLUSTERING_BASELINE, "control", baselines[key]))
    record.trials = [request.as_trial(manifest, number, None) for number, request in enumerate(requests)]
    return record


def remaining_jobs(record: Record, *, finalists: int | None = None, seeds: int | None = None) -> list[Job]:
    """The jobs until the verdict, with so many finalists and seeds. The defaults are the study's, if none are added."""
    kind = kind_of(record)
    jobs = [training_job(kind, trial) for trial in record.trials if trial.unfinished] + _suggestions(kind)
    if verdict := kind.current_verdict():
        tested = ranking.trials_in(record, verdict)
    else:
        groups = [_seeds(kind, first, seeds or kind.least_seeds) for first in _contenders(kind, finalists)]
        expected = [seed for group in groups for seed in group if seed.number == _NOT_ADDED]
        jobs += [training_job(kind, seed) for seed in expected if seed.kind != "search"]  # those are suggestions
        tested = _expected_tests(kind, groups) if kind.needs_verdict else []
    jobs += [Job(trial, "test") for trial in tested if record.manifest.has("test") and "test" not in trial.results]
    return _without_shared_work(record, jobs)


def training_job(kind: StudyKind, trial: Trial) -> Job:
    """The rest of a trial, if it is not pruned."""
    done, epochs = len(trial.curve), trial.settings.train.epochs
    rungs = sum(done < rung < epochs for rung in kind.rungs()) if trial.of is None else 0
    return Job(trial, epochs=max(0, epochs - done), rungs=rungs)


def expected_trial(manifest: Manifest, request: TrialRequest) -> Trial:
    return request.as_trial(manifest, _NOT_ADDED, None)


def typical_trial(manifest: Manifest, changes: dict[str, object] | None = None) -> Trial:
    """A searched trial that is yet to be suggested. It has the longest training in the space."""
    study = manifest.study
    longest = {"train.epochs": max(extremes(study.space["train.epochs"]))} if "train.epochs" in study.space else {}
    settings = study.searched_trial.replace(longest | (changes or {}))
    return expected_trial(manifest, TrialRequest(_UNKNOWN, "search", settings, tune=tuning_grid(study, settings)))


def _has_one_model(manifest: Manifest) -> bool:
    return all(name.startswith(AFTER_TRAINING) for name in manifest.study.space)


def _suggestions(kind: StudyKind) -> list[Job]:
    study, searched = kind.study, ranking.trials_of_kind(kind.record, "search")
    count = min(study.search.trials, size(study.space)) - len(searched)
    if count <= 0 or not kind.has_trials_to_suggest():
        return []
    if _has_one_model(kind.manifest):
        return _evaluations(kind.manifest, count)

    typical, ended = typical_trial(kind.manifest), [each for each in searched if not each.unfinished and each.timings]
    if len(ended) >= ENOUGH_SEARCHED:
        recent = ended[-max(_RECENT, len(ended) // 2) :]
        epochs, rungs, scorings = (
            count * fmean(trial.timings.get(activity, (0, 0))[0] for trial in recent)
            for activity in ("epoch", "rung", "select")
        )
        return [Job(typical, "select", count, epochs, rungs, scorings, scorings)]

    epochs, rungs, reached = 0.0, 0.0, 0
    before, after = float(len(searched)), len(searched) + count  # how many come so far, without these and with them
    for rung in kind.rungs():
        epochs += (rung - reached) * (after - before)
        rungs += after - before
        before, after = (survivors(arrivals, study.search.reduction) for arrivals in (before, after))
        reached = rung
    epochs += (typical.settings.train.epochs - reached) * (after - before)
    return [Job(typical, "select", count, epochs, rungs, after - before, after - before)]


def _evaluations(manifest: Manifest, count: float) -> list[Job]:
    """So many trials of one model, spread over the corners of the space. Those of one corner share their features."""
    axes = {name: extremes(axis) for name, axis in manifest.study.space.items()}
    corners = list(product(*axes.values()))
    corners = corners[:: math.ceil(len(corners) / _MOST_CORNERS)]
    trials = [typical_trial(manifest, dict(zip(axes, corner, strict=True))) for corner in corners]
    each = count / len(trials)
    return [Job(trial, count=each, scorings=each, embeddings=each if _trains_tokens(trial) else 1) for trial in trials]


def survivors(arrivals: float, reduction: int) -> float:
    """How many of so many trials in random order beat the percentile of those before them."""
    chances = [1.0, *((1 + (earlier - 1) / reduction) / (earlier + 1) for earlier in range(1, int(arrivals) + 1))]
    return sum(chances[:-1]) + chances[-1] * (arrivals % 1)


def _contenders(kind: StudyKind, finalists: int | None) -> list[Trial]:
    """A trial of each arm; or the controls and the leaders, with a typical trial for each that is not known yet."""
    if kind.trial_kind != "search":
        return [seeds[0] for seeds in kind.candidates().values() if seeds]
    record, searched = kind.record, ranking.trials_of_kind(kind.record, "search")
    count = max(1, finalists or record.manifest.cuts.finalists or kind.study.confirm.finalists)
    leaders = ranking.ranked(searched)[:count]
    if kind.has_trials_to_suggest() or any(trial.unfinished for trial in searched):
        leaders += [typical_trial(record.manifest)] * (min(count, kind.study.search.planned_trials) - len(leaders))
    controls = ranking.trials_of_kind(record, "control")
    return [control for control in controls if control.unfinished or control.state == "complete"] + leaders


def _seeds(kind: StudyKind, first: Trial, count: int) -> list[Trial]:
    """The trials that a contender will be judged by: those that it has, and those that it is expected to get."""
    if first.kind != "arm" and not kind.study.confirm.finalists:
        return [first]
    own = [each for each in kind.record.trials if each.name == first.name and each.kind != "search" and not each.proxy]
    requests = [] if kind.manifest.cuts.out_of_time else missing(own, kind.seeds_for(first, count))
    usable = [each for each in own if each.unfinished or each.state == "complete"]
    return usable + [expected_trial(kind.manifest, request) for request in requests]


def _expected_tests(kind: StudyKind, groups: list[list[Trial]]) -> list[Trial]:
    """Every arm. In a search, the controls, one finalist, and the best model, which is often in no group."""
    if kind.trial_kind != "search":
        return [seed for group in groups for seed in group]
    controls = {control.name for control in ranking.trials_of_kind(kind.record, "control")}
    tested = [seed for group in groups for seed in group if seed.name in controls]
    tested += next((group for group in groups if group and group[0].name not in controls), [])
    is_confirmed = kind.study.confirm.finalists and not kind.study.search.proxy
    return [*tested, typical_trial(kind.manifest)] if is_confirmed else tested


def _without_shared_work(record: Record, jobs: list[Job]) -> list[Job]:
    """Trials with one key share their training, and those that differ in adapt.* alone share features too."""
    manifest, lean = record.manifest, []
    done: set[object] = {trial.training for trial in record.trials if trial.state == "complete"}
    for job in jobs:
        trial, settings = job.trial, job.trial.settings
        if trial.name != _UNKNOWN or _has_one_model(manifest):
            training = trial.training or training_key(manifest, settings)
            features = str(
                [training, token_key_fields(settings), settings.features, job.tunes and trial.tune, job.part]
            )
            if training in done:
                job = replace(job, epochs=0, rungs=0)
            if features in done and not _trains_tokens(trial):
                job = replace(job, embeddings=0)
            done |= {training, features}
        lean.append(job)
    return lean


def _trains_tokens(trial: Trial) -> bool:
    return not trial.tune and make_head(trial.settings.adapt).trains_tokens


def pool_sizes(manifest: Manifest, part: Part, per_class: int | None = None) -> list[int]:
    """The images of each target that has this part. A rung keeps `per_class` of them, or what an episode needs."""
    targets = [info for info in manifest.targets.values() if part in info.parts]
    if per_class is None:
        return [info.parts[part] for info in targets]
    kept = max(per_class, manifest.study.evaluation.images_per_class)
    return [min(info.parts[part], kept * len(info.classes)) for info in targets]


def image_passes(manifest: Manifest, job: Job) -> tuple[float, float]:
    """How often the job sends an image through the backbone: with a backward pass, and without."""
    study, settings = manifest.study, job.trial.settings
    tune = job.trial.tune if job.tunes else {}
    views = sum(VIEWS[name] for name in tune.get("features.views", [settings.features.views]))
    views *= len(tune.get("features.crop", [settings.features.crop]))
    pools, styles = pool_sizes(manifest, job.part), settings.train.styles
    copies = 1 + len(pool_sizes(manifest, "select") if styles == "targets" else styles)
    trained = job.epochs * settings.images_per_epoch(copies * manifest.source.images if manifest.source else 0)
    if any(tune.get("features.neighbours", [settings.features.neighbours])):
        unlabelled = sum(_unlabelled_to_embed(info, job.part) for info in manifest.targets.values())
    else:
        unlabelled = 0
    if not _trains_tokens(job.trial):
        at_a_rung = sum(pool_sizes(manifest, "select", study.search.rung_images))
        return trained, views * (job.rungs * at_a_rung + job.embeddings * (sum(pools) + unlabelled))
    evaluation = study.evaluation
    classes = (
        views * (job.rungs + job.scorings) * len(pools) * episode_count(evaluation, settings.adapt) * evaluation.way
    )
    support, queries = classes * sum(evaluation.shots), classes * evaluation.queries * len(evaluation.shots)
    return trained + support * settings.adapt.steps, support + queries


def _unlabelled_to_embed(target: DatasetInfo, part: Part) -> int:
    """The images of a target's pool that are not among those of this part."""
    if part not in target.parts:
        return 0
    if target.unlabelled:
        return target.unlabelled.images
    return 0 if part == "select" else target.parts.get("select", 0)


class ObservedPrices:
    """Prices from the study's own timings. Each is taken from the trials that are most like the job's."""

    def __init__(self, record: Record) -> None:
        self.record = record
        # What was timed, in which trials, and whether they tuned → the image size → each trial's mean seconds.
        self._seen: dict[tuple[Activity, str, bool], dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
        for trial in record.trials:
            for (activity, (count, seconds)), alike in product(trial.timings.items(), self._likeness(trial)):
                tuned = bool(trial.tune) and activity in ("rung", "select")
                self._seen[activity, alike, tuned][trial.settings.backbone.image_size].append(seconds / count)

    @property
    def are_known(self) -> bool:
        """Whether both an epoch and an evaluation have been timed, as far as the study has them."""
        timed = {activity for activity, *_ in self._seen}
        trains = any(trial.settings.train.epochs for trial in self.record.trials)
        return bool(timed - {"epoch"}) and ("epoch" in timed or not trains)

    def __call__(self, job: Job) -> float:
        amounts: dict[Activity, float] = {"epoch": job.epochs, "rung": job.rungs, job.part: job.scorings}
        return sum(amount * self._seconds(activity, job) for activity, amount in amounts.items() if amount)

    def _likeness(self, trial: Trial) -> list[str]:
        """The sets of trials that it belongs to, the narrowest first: its settings, the searched ones, and all."""
        is_searched = trial.kind != "arm" and trial.name not in (*CONTROLS, CLUSTERING_BASELINE)
        return [f"named {trial.name}", *(["searched"] if is_searched else []), "all"]

    def _seconds(self, activity: Activity, job: Job) -> float:
        """For one epoch or scoring. One that has not been timed is scaled from the most similar that has."""
        size, tuned = job.trial.settings.backbone.image_size, job.tunes and activity != "epoch"
        similar: list[Activity] = [activity] if activity == "epoch" else [activity, "select", "test", "rung"]
        for with_tuning, alike, source in product((tuned, not tuned), self._likeness(job.trial), similar):
            if by_size := self._seen.get((source, alike, with_tuning)):
                nearest = min(by_size, key=lambda other: abs(other - size))
                images = self._images(activity) / (self._images(source) or 1)
                return median(by_size[nearest][-_RECENT:]) * (size / nearest) ** 2 * images
        return 0

    def _images(self, activity: Activity) -> int:
        manifest = self.record.manifest
        if activity == "epoch":
            return 1
        if activity == "rung":
            return sum(pool_sizes(manifest, "select", manifest.study.search.rung_images))
        return sum(pool_sizes(manifest, activity))
