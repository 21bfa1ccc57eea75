"""What `study.json` holds: the study, its data and its launches."""

from typing import Any, Literal, Self

from pydantic import BaseModel, model_validator

from cdcls.data.scale import IMAGE_BY_IMAGE, Scale
from cdcls.settings import BackboneSettings, Part, TrialSettings
from search.record.entries import Verdict
from search.record.migrate import FORMAT, as_started
from search.study import Study

StudyState = Literal["running", "interrupted", "finished", "failed"]


class DatasetInfo(BaseModel):
    """What is recorded of a source or a target."""

    fingerprint: str
    as_read: str | None = None  # the fingerprint of all that the reader found at the last launch, if that differs
    layout: str
    images: int
    classes: list[str]
    groups: int | None
    skipped_images: int
    notes: list[str]
    skipped_classes: list[str] = []
    parts: dict[Part, int] = {}  # images in each
    split: str | None = None  # digest of the rows and units, unless the seed and the named groups alone give them
    scale: Scale = IMAGE_BY_IMAGE
    unlabelled: "DatasetInfo | None" = None  # a target's pool, if a folder gave it


class Launch(BaseModel):
    """One run of the command on the study's folder."""

    id: str
    started: float
    ended: float | None = None
    versions: dict[str, str]
    arithmetic: int = 1
    hardware: list[str] = []  # empty if no worker reported

    @property
    def seconds(self) -> float:
        """How long it took. One that is running has none yet."""
        return max(0, (self.ended or self.started) - self.started)


class BudgetCuts(BaseModel):
    """What `search.budget` left no time for. It holds until the budget is changed."""

    search_ended: bool = False
    finalists: int | None = None
    seeds: int | None = None  # for each finalist
    no_added_seeds: bool = False
    out_of_time: bool = False  # nothing more is trained


class Manifest(BaseModel):
    """The content of `study.json`."""

    format: int = FORMAT
    first_format: int = FORMAT  # of the release that started it, whose shipped studies it goes on with
    id: str
    name: str
    kind: str  # its `StudyKind.name`
    state: StudyState = "running"
    error: str | None = None
    study: Study
    source: DatasetInfo | None
    targets: dict[str, DatasetInfo]
    inherited_images: int = 0  # marks of those that trained or chose the model, or the settings, that it starts from
    met_in_test: int = 0  # test images that a release up to format 3 let train or choose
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
    def _keep_as_started(self) -> Self:
        self.study = as_started(self.study, self.first_format)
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
