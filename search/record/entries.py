"""What the record's JSON files hold. Paths in them are relative to the study's folder."""

from typing import Any, Literal, Self

from pydantic import BaseModel, model_validator

from cdcls.data.scale import IMAGE_BY_IMAGE, Scale
from cdcls.score import Accuracies, mean_accuracy
from cdcls.settings import BackboneSettings, Part, TrialSettings
from search.record.formats import FORMAT, with_cause, with_original_reader
from search.study import Study

# The controls that are never tuned. The first of these that a search has is its starting model.
UNTUNED_CONTROLS = ("untrained", "export", "prototypes")
CLUSTERING_BASELINE = "clustering baseline"  # the name of a control that is only there for its clusters

StudyState = Literal["running", "interrupted", "finished", "failed"]
TrialKind = Literal["search", "control", "confirm", "arm", "lost"]  # a lost one keeps its number from being used again
TrialState = Literal["waiting", "running", "interrupted", "complete", "pruned", "failed", "dropped"]

Cause = Literal["error", "diverged", "dropped by hand", "left the study", "out of budget"]
Activity = Literal["epoch", "rung", "select", "test"]  # what a worker spends its time on


class EpochResult(BaseModel):
    """One finished epoch."""

    losses: dict[str, float]
    time: float
    score: float | None = None  # on the rungs' subset of the selection images


class EvalResult(BaseModel):
    """An evaluation on one part of the targets."""

    accuracies: Accuracies
    uneven: Accuracies | None = None  # of a transductive head, with `evaluation.balance: dirichlet` instead
    chosen: dict[str, Any] = {}  # by tuning
    last_cls: float | None = None  # the best score that tuning saw with the last CLS token alone
    outcomes: str | None  # an .npz file with each query's outcome; None if that has to be computed again
    time: float

    @property
    def score(self) -> float:
        return mean_accuracy(self.accuracies)

    @property
    def uneven_score(self) -> float | None:
        return mean_accuracy(self.uneven) if self.uneven else None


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
    low: float
    high: float
    verdict: str
    level: float  # above 0.95 where it is corrected for the number of comparisons
    episode_ci95: float
    images_error: float
    seeds_error: float

    @property
    def is_open(self) -> bool:
        return self.low <= 0 <= self.high


class Verdict(BaseModel):
    """A study's result: its winner, and the comparisons on the test images, each of which has a verdict of its own.

    It is saved before the test images are used, so they cannot change who won. The comparisons are added afterwards.
    """

    basis: str  # `StudyKind.verdict_key()` when it was reached: a digest of the trials and settings
    time: float
    winner: str | None
    groups: dict[str, list[int]]  # name → the trials, one per seed, that are tested
    pairs: list[tuple[str, str]]
    comparisons: list[Comparison] | None = None

    @property
    def overall(self) -> list[Comparison]:
        """The comparisons over all targets together."""
        return [each for each in self.comparisons or [] if each.target is None]

    @property
    def varies_seeds(self) -> bool:
        return any(len(seeds) > 1 for seeds in self.groups.values())


class DatasetInfo(BaseModel):
    """What is recorded of a source or a target."""

    fingerprint: str
    layout: str
    images: int
    classes: list[str]
    groups: int | None
    skipped_images: int
    notes: list[str]
    skipped_classes: list[str] = []
    parts: dict[Part, int] = {}  # images in each
    split: str | None = None  # digest of the test rows, if inherited images were moved out of them
    fewest_groups: int | None = None  # in a class of the test images
    scale: Scale = IMAGE_BY_IMAGE


class Launch(BaseModel):
    """One run of the command on the study's folder."""

    id: str
    started: float
    ended: float | None = None
    versions: dict[str, str]
    arithmetic: int = 1
    hardware: list[str] = []  # empty if no worker reported


class BudgetCuts(BaseModel):
    """What `search.budget` left no time for. It holds until the budget is changed."""

    search_ended: bool = False
    finalists: int | None = None
    seeds: int | None = None  # for each finalist
    no_added_seeds: bool = False


class Manifest(BaseModel):
    """The content of `study.json`."""

    format: int = FORMAT
    first_format: int = 1  # of the release that started it, whose shipped studies it goes on with
    id: str
    name: str
    kind: str  # its `StudyKind.name`
    state: StudyState = "running"
    error: str | None = None
    study: Study
    source: DatasetInfo | None
    targets: dict[str, DatasetInfo]
    shared_images: int = 0  # among both the selection and the test images
    source_in_targets: dict[Part, int] = {}  # how many images of each part are also the source's
    inherited_images: int = 0  # that trained or chose the model, or the settings, that the study starts from
    inherited_in_test: int = 0
    unread_origins: list[str] = []  # those of `chosen_by` that were not found
    as_exported: dict[str, Any] = {}  # the image size, features and head of the export that is its `model`
    backbones: dict[str, str]  # `backbone_key` → digest
    code: dict[str, dict[str, str]] = {}  # the user's `module:attribute` → each module that it runs → digest
    dropped_at_evaluation: list[str] = []  # the user's methods that learn something which evaluation leaves out
    accepted_changes: list[str] = []  # modules that changed after trials had run them
    launches: list[Launch] = []
    exhausted: str | None = None  # digest of the space that had nothing more to try
    cuts: BudgetCuts = BudgetCuts()
    verdicts: list[Verdict] = []
    trial_count: int = 0  # so that a missing file is missed

    @model_validator(mode="after")
    def _keep_original_reader(self) -> Self:
        self.study = with_original_reader(self.study, self.first_format)
        return self

    @property
    def classes(self) -> int:
        return len(self.source.classes) if self.source else 0

    def backbone(self, settings: TrialSettings) -> str:
        return self.backbones[backbone_key(settings.backbone)]

    def has(self, part: Part) -> bool:
        return any(part in info.parts for info in self.targets.values())


def backbone_key(backbone: BackboneSettings) -> str:
    return f"{backbone.name} {backbone.weights}" if backbone.weights else backbone.name
