"""What the driver, the scheduler and the reports ask of a kind of study."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Set
from dataclasses import replace
from typing import Any, ClassVar

from cdcls.digests import digest
from cdcls.errors import InputError
from cdcls.settings import Part, TrialSettings
from search.design.controls import baseline_settings
from search.design.requests import TrialRequest
from search.design.work import Work, work_of
from search.record import Comparison, Record, Trial, Verdict, ranking
from search.record.entries import TrialKind
from search.study import Study
from search.wording.next_steps import NextStep

Candidates = dict[str, list[Trial]]  # an arm's or a finalist's name → its trials, one per seed
Pair = tuple[str, str]  # the name of a group, and of the group that it is compared against

KINDS: dict[str, type["StudyKind"]] = {}  # every subclass, by its `name`


class StudyKind(ABC):
    """A view of one record. It holds no state of its own, and changes nothing.

    Its sections follow a study's life: the checks, the trials, the verdict, and the answer.
    """

    name: ClassVar[str]
    """As a study file's `kind` names it, and `study.json` stores it."""
    command: ClassVar[str]
    """The subcommand of `cdcls` that runs it: `search`, `ablate` or `train`."""
    trial_kind: ClassVar[TrialKind] = "arm"
    """Of the trials that the study is for, as against its controls and confirmations."""
    unused_keys: ClassVar[set[str]] = {"arms", "seeds", "published"}
    """The keys of a study file that it ignores."""
    needs_ray: ClassVar[bool] = True
    """If false, its trials run in the driver's own process."""
    keeps_optimizer: ClassVar[bool] = True
    """Whether the winner's optimiser state is kept, so that `cdcls train` can add epochs."""
    corrects_for_comparisons: ClassVar[bool] = False
    """If true, the intervals are widened for their number (Bonferroni)."""

    def __init_subclass__(cls) -> None:
        assert "name" in vars(cls), f"{cls.__name__} needs a `name` of its own."
        KINDS[cls.name] = cls

    def __init__(self, record: Record) -> None:
        self.record, self.manifest, self.study = record, record.manifest, record.manifest.study

    # The checks. There is no record yet.

    @classmethod
    def prepare(cls, study: Study, previous: Record | None) -> Study:
        """The study as this kind runs it. Raises for what is wrong with it whatever its data are."""
        return study

    @classmethod
    def check_targets(cls, study: Study, parts: Set[Part]) -> None:
        """Raises unless the targets, which have images in these `parts`, can serve the study."""
        if "select" not in parts:
            raise InputError(
                "targets: A trial is scored on selection images, and no target has any. "
                "Give one the role split or select."
            )

    @classmethod
    def with_comparable_episodes(cls, study: Study) -> Study:
        """The study, with as many episodes as all the trials that it ranks against each other can run."""
        return study

    @classmethod
    def fixed_settings(cls, study: Study) -> dict[str, TrialSettings]:
        """The settings that the study file spells out, each under its key there."""
        return {"trial": study.trial}

    @classmethod
    def derived_settings(cls, study: Study, as_exported: dict[str, Any]) -> Iterator[tuple[str, TrialSettings]]:
        """Enough of its other possible trials to find what could be wrong with any, each with its origin."""
        return iter(())

    # The trials.

    @abstractmethod
    def opening_trials(self) -> list[TrialRequest]:
        """The trials that the study names itself. They are added first, and no two may share both name and seed."""

    def has_trials_to_suggest(self) -> bool:
        """Whether the sampler is to be asked for another trial."""
        return False

    def rungs(self) -> list[int]:
        """The epochs at which a suggested trial may be pruned."""
        return []

    def confirmations(self) -> list[TrialRequest]:
        """The trials to add once all others have ended."""
        return []

    def early_confirmations(self) -> list[TrialRequest]:
        """The confirmations that need not wait for the other trials."""
        return []

    def at_full_size(self, trial: Trial) -> TrialSettings:
        """A trial's settings without the proxy."""
        return trial.settings

    def expected_confirmations(self, finalists: int, seeds: int) -> list[TrialSettings]:
        """The settings of the confirmations that are still to be added, as far as they can be foreseen."""
        return []

    def expected_tests(self, seeds: int) -> list[TrialSettings]:
        """The settings of the trials that are still to be tested, as far as they can be foreseen."""
        trials = [trial for group in self.candidates().values() for trial in group if "test" not in trial.results]
        return [trial.settings for trial in trials] if self.needs_verdict else []

    def clustering_baseline(self, clustered: TrialSettings) -> TrialSettings:
        """The training whose classifier groups the source's classes for a trial: one per backbone and seed."""
        fixed = self.study.trial.model_copy(update={"backbone": clustered.backbone})
        return self._as_clustering_baseline(fixed.replace({"train.seed": clustered.train.seed}), clustered)

    @staticmethod
    def _as_clustering_baseline(fixed: TrialSettings, clustered: TrialSettings) -> TrialSettings:
        epochs = fixed.train.epochs or clustered.train.epochs
        return baseline_settings(fixed).replace({"train.objective": "classifier", "train.epochs": epochs})

    @abstractmethod
    def candidates(self) -> Candidates:
        """The groups that compete to win, by their trials' name. A resume drops unfinished arms that are in none."""

    @property
    def least_seeds(self) -> int:
        """The seeds that each candidate starts with."""
        return 1

    @property
    def most_seeds(self) -> int:
        return self.least_seeds

    @property
    def adds_seeds(self) -> bool:
        """Whether candidates get further seeds while a comparison is undecided on the selection images."""
        return self.most_seeds > self.least_seeds and self.manifest.has("select")

    def seeds_for(self, first: Trial, count: int) -> list[TrialRequest]:
        """The first `count` seeds of the candidate that `first` belongs to."""
        return []

    def main_candidate(self) -> str | None:
        """The candidate whose comparisons alone are worth further seeds, if there is one."""
        return None

    def forecast(self) -> dict[str, Work]:
        """The expected work of each stage, if no seeds are added."""
        return self.stages(self.least_seeds)

    def stages(self, seeds: int) -> dict[str, Work]:
        """The expected work of each stage, if every candidate gets so many seeds."""
        return self._stages_of(self.opening_trials())

    def _stages_of(self, requests: list[TrialRequest]) -> dict[str, Work]:
        """The work of training these trials and the baselines that they need, and of testing them."""
        clustered = [each.settings for each in requests if each.settings.clusters_needed(self.manifest.classes)]
        baselines = [TrialRequest("", "control", self.clustering_baseline(settings)) for settings in clustered]
        stages = {"arms": work_of(self.manifest, requests + baselines, "select")}
        if self.needs_verdict:
            already_tuned = [replace(request, tune={}) for request in requests]
            stages["test"] = work_of(self.manifest, already_tuned, "test", train=False)
        return stages

    # The verdict.

    @property
    def needs_verdict(self) -> bool:
        return True

    def candidates_to_test(self) -> Candidates:
        """The groups that are scored on the test images. The best of them on the selection images wins."""
        return self.candidates()

    def pairs_to_compare(self, groups: Candidates, winner: str | None) -> list[Pair]:
        """The groups whose difference on the test images gets an interval."""
        return []

    def confidence_level(self, comparisons: int) -> float:
        """The level of each interval in a family of so many. The correction is Bonferroni's."""
        return 1 - 0.05 / comparisons if self.corrects_for_comparisons else 0.95

    def verdict_key(self) -> str:
        """A hash that changes whenever a verdict has to be reached anew."""
        trials = [trial for trial in self.record.trials if trial.kind != "confirm"]
        standing = [trial.number for trial in trials if trial.state not in ("failed", "dropped")]
        cuts = self.manifest.cuts.model_dump(exclude_defaults=True, exclude={"search_ended"})
        return digest([standing, *self.verdict_inputs(), *cuts.items()])

    def verdict_inputs(self) -> list[Any]:
        """The study's own pairs, if it has any, and its numbers of seeds. A change in them asks for a new verdict."""
        return [None, self.study.confirm.model_dump(exclude_none=True)]

    def current_verdict(self) -> Verdict | None:
        """The verdict on the study as it is now, and not one from before it was extended."""
        if self.has_trials_to_suggest():
            return None
        key = self.verdict_key()
        for verdict in reversed(self.manifest.verdicts):
            trials = ranking.trials_in(self.record, verdict)
            if verdict.basis == key and all(trial.state == "complete" for trial in trials):
                return verdict
        return None

    def comparisons(self) -> list[Comparison]:
        """The comparisons of the current verdict: overall, and on each target."""
        verdict = self.current_verdict()
        return (verdict and verdict.comparisons) or []

    def best_seeds(self) -> list[Trial]:
        """The winner's trials, one per seed. Before the verdict, those of the best so far."""
        verdict = self.current_verdict()
        if verdict and verdict.winner:
            return [self.record.trials[number] for number in verdict.groups[verdict.winner]]
        return self._best_so_far()

    def _best_so_far(self) -> list[Trial]:
        groups = self.candidates()
        complete = {name: [trial for trial in groups[name] if trial.state == "complete"] for name in groups}
        best = ranking.best_group(complete)
        return complete[best] if best else []

    def best_trial(self) -> Trial | None:
        """The trial to export: the winner's first seed, and never its luckiest."""
        return next(iter(self.best_seeds()), None)

    # The answer.

    @abstractmethod
    def answer(self) -> list[str]:
        """The study's result in short paragraphs. The first says what won, the second by how much and how surely."""

    def next_steps(self) -> list[NextStep]:
        """The commands that would tell more once the study has finished."""
        return []

    def cautions(self) -> list[str]:
        """What limits the answer, beyond what applies to every kind."""
        return []

    def design_lines(self) -> list[str]:
        """What `--dry-run` says of its trials."""
        return []

    def expected_trials(self) -> int:
        """How many trials of `trial_kind` it will have."""
        return len(ranking.trials_of_kind(self.record, self.trial_kind))

    def leaderboard_settings(self) -> list[str]:
        """The settings that tell its trials apart, beside their names."""
        return ["train.seed"]

    def tested_groups(self) -> Candidates:
        """Each group's trials that have a test score so far."""
        groups = {name: [each for each in seeds if "test" in each.results] for name, seeds in self._reported().items()}
        return {name: seeds for name, seeds in groups.items() if seeds}

    def _reported(self) -> Candidates:
        verdict = self.current_verdict()
        groups = verdict.groups if verdict else {}
        return {name: [self.record.trials[number] for number in numbers] for name, numbers in groups.items()}
