"""What the record holds of trials, trainings and verdicts. Paths in them are relative to the study's folder."""

from statistics import fmean
from typing import Any, Literal

from pydantic import BaseModel, model_validator

from cdcls.data.episodes import Accuracies, Accuracy, mean_accuracy
from cdcls.settings import Part, TrialSettings
from search.record.migrate import with_cause

# The controls that are never tuned. The first of these that a search has is its starting model.
UNTUNED_CONTROLS = ("untrained", "export", "prototypes")
CLUSTERING_BASELINE = "clustering baseline"  # the name of a control that is only there for its clusters

TrialKind = Literal["search", "control", "confirm", "arm", "lost"]  # a lost one keeps its number from being used again
TrialState = Literal["waiting", "running", "interrupted", "complete", "pruned", "failed", "dropped"]

Cause = Literal["error", "diverged", "dropped by hand", "left the study", "out of budget"]
Activity = Literal["epoch", "rung", "select", "test"]  # what a worker spends its time on


class EpochResult(BaseModel):
    """One finished epoch."""

    losses: dict[str, float]
    time: float
    score: float | None = None  # on the rungs' subset of the selection images


class TargetChoice(BaseModel):
    """Features and a head that suit one target better than the trial's own, and the accuracies that they give there."""

    chosen: dict[str, Any]
    accuracies: dict[int, float]  # by shot


class EvalResult(BaseModel):
    """An evaluation on one part of the targets."""

    accuracies: Accuracies
    uneven: Accuracies | None = None  # of a transductive head, with `evaluation.balance: dirichlet` instead
    chosen: dict[str, Any] = {}  # by tuning
    by_target: dict[str, TargetChoice] = {}  # only where a target's best choice is not `chosen`
    last_cls: float | None = None  # the best score that tuning saw with the last CLS token alone
    outcomes: str | None  # an .npz file with each query's outcome; None if that has to be computed again
    time: float

    @property
    def score(self) -> float:
        return mean_accuracy(self.accuracies)

    @property
    def uneven_score(self) -> float | None:
        return mean_accuracy(self.uneven) if self.uneven else None

    def score_on(self, target: str) -> float:
        return fmean(self.accuracies[target].values())

    def best_score_on(self, target: str) -> float:
        """With the features and head that were chosen for this target alone."""
        return fmean(self.by_target[target].accuracies.values()) if target in self.by_target else self.score_on(target)


class CanFail(BaseModel):
    error: str | None = None  # a sentence for the user
    cause: Cause | None = None  # the same for the program

    @model_validator(mode="before")
    @classmethod
    def _read_earlier_formats(cls, stored: Any) -> Any:
        return with_cause(stored)


class Training(CanFail):
    """One run of source training. Trials that differ only in how they are evaluated share it."""

    key: str
    curve: list[EpochResult] = []
    epoch: int = 0  # that `weights` are from
    weights: str | None = None
    optimizer: str | None = None  # while the training may go on


class Trial(CanFail):
    """One setting of the hyperparameters, with one seed. It is complete yet has an error if a later job failed."""

    number: int
    name: str
    kind: TrialKind
    state: TrialState = "waiting"
    params: dict[str, Any] = {}  # the settings that the study varies
    settings: TrialSettings
    tune: dict[str, list[Any]] = {}  # what is chosen on the selection images, and then enters `settings` and `params`
    identity: str  # equal for trials that would give the same result
    of: int | None = None  # the trial that it confirms
    clusters_from: int | None = None  # the baseline whose classifier groups the classes
    clusters: list[int] | None = None
    training: str | None = None  # its key; unknown until the clusters are
    curve: list[EpochResult] = []
    results: dict[Part, EvalResult] = {}
    proxy: bool = False  # it ran under `search.proxy`, so its score compares only with others that did
    retried: bool = False  # after a failure
    created: float
    ended: float | None = None
    seconds: float = 0  # in a worker
    timings: dict[Activity, tuple[int, float]] = {}  # how often, and the seconds in all by the driver's clock
    images: int = 0  # passes through the backbone
    peak_memory: int = 0  # bytes: the GPU's, or else the worker's resident size
    nodes: list[str] = []  # one per attempt that reported

    @property
    def unfinished(self) -> bool:
        return self.state in ("waiting", "running", "interrupted")

    @property
    def untuned(self) -> dict[str, list[Any]]:
        """The part of `tune` that has yet to be chosen."""
        return {} if "select" in self.results else self.tune

    @property
    def scores(self) -> dict[int, float]:
        """Epoch → score on the selection images: at each rung, and at the last epoch."""
        scores = {epoch: point.score for epoch, point in enumerate(self.curve, 1) if point.score is not None}
        if "select" in self.results:
            scores[len(self.curve)] = self.results["select"].score
        return scores

    @property
    def score(self) -> float | None:
        """The latest of its scores."""
        return None if self.state in ("failed", "dropped") else next(reversed(self.scores.values()), None)


class Comparison(BaseModel):
    """The difference in accuracy between two groups of trials, in points, with its confidence interval."""

    name: str
    against: str
    target: str | None
    difference: float
    low: float | None  # None where there is no verdict
    high: float | None
    verdict: str  # better, worse, no detectable difference, or no verdict
    reason: str | None = None  # why there is no verdict
    level: float  # above 0.95 where it is corrected for the number of comparisons
    episode_ci95: float
    images_error: float
    seeds_error: float

    @property
    def is_open(self) -> bool:
        return self.verdict == "no detectable difference"


class BestModels(BaseModel):
    """The checkpoints that the selection images chose, by their trials' numbers."""

    best: int
    rivals: dict[str, int]  # a control's name → its best checkpoint, which the best model is compared with
    by_target: dict[str, int]
    better_study: str | None = None  # the folder of the study that this one came from, if its best model scores higher

    @property
    def numbers(self) -> list[int]:
        return [self.best, *self.rivals.values(), *self.by_target.values()]


class Measurements(BaseModel):
    """What the test images say of a verdict's groups and models. Whatever was not tested is absent."""

    groups: dict[str, list[Accuracy]] = {}  # means over seeds
    trials: dict[int, Accuracy] = {}
    best: list[Accuracy] = []
    by_target: dict[str, list[Accuracy]] = {}
    against_rivals: list[Comparison] = []


class Verdict(BaseModel):
    """A study's result: its best settings and its best models, and then what the test images say of them.

    It is saved before the test images are used, so they cannot change what was chosen.
    """

    basis: str  # `StudyKind.verdict_key()` when it was reached: a digest of the trials and settings
    time: float
    winner: str | None  # the group with the best settings
    groups: dict[str, list[int]]  # name → the trials, one per seed, that are tested
    pairs: list[tuple[str, str]]
    models: BestModels | None = None  # formats 1 to 3 chose none
    comparisons: list[Comparison] | None = None  # of the pairs
    measurements: Measurements | None = None

    @property
    def overall(self) -> list[Comparison]:
        """The comparisons over all targets together."""
        return [each for each in self.comparisons or [] if each.target is None]
