"""What the driver sends a worker, and what comes back."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, TypeAdapter

from cdcls.settings import Part, TrialSettings
from search.record import EpochResult, EvalResult, Training
from search.record.entries import Cause


class Job(BaseModel):
    """An order to a worker: train a trial as far as needed, then score it on one part of the targets."""

    folder: str  # the study's
    launch: str
    trial: int
    attempt: str  # the only folder that the worker writes to
    settings: TrialSettings
    tune: dict[str, list[Any]] = {}  # never for test images
    by_target: dict[str, dict[str, Any]] = {}  # other features and heads, to score on one target each as well
    clusters: list[int] | None
    training: Training  # as far as it has come
    rungs: list[int]
    score_every: int
    scored: bool  # whether the epoch that it starts from has its score
    part: Part
    extensible: bool  # save the optimiser after the last epoch too, so that more epochs can follow
    gpu: float = 0  # its share of one
    threads: int | None = None
    halvings: int = 0  # of the images in a pass, after memory ran out

    def is_scored_at(self, epoch: int) -> bool:
        if epoch == 0 or (epoch == self.training.epoch and self.scored):
            return False
        return epoch in self.rungs or (self.score_every > 0 and epoch % self.score_every == 0)


class WorkerReport(BaseModel):
    seconds: float = 0
    images: int = 0
    peak_memory: int = 0
    node: str = ""
    hardware: str = ""


class Trained(WorkerReport):
    event: Literal["trained"] = "trained"
    epoch: int
    point: EpochResult
    weights: str | None = None  # if the epoch has a checkpoint
    optimizer: str | None = None


class EpochScored(WorkerReport):
    event: Literal["scored"] = "scored"
    score: float


class Evaluated(WorkerReport):
    event: Literal["evaluated"] = "evaluated"
    result: EvalResult | None  # None where the study has no such images


class Failed(WorkerReport):
    event: Literal["failed"] = "failed"
    reason: str
    cause: Cause = "error"
    in_training: bool
    out_of_memory: bool = False


AnyReport = Annotated[Trained | EpochScored | Evaluated | Failed, Field(discriminator="event")]
parse_report = TypeAdapter[AnyReport](AnyReport).validate_json
