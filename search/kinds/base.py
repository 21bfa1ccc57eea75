"""What the driver, the scheduler and the reports ask of a kind of study."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Set
from typing import Any, ClassVar

from cdcls.errors import InputError
from cdcls.settings import Part, TrialSettings
from cdcls.storage import digest
from search.kinds.requests import TrialRequest, baseline_settings
from search.record import Record, Trial, Verdict, ranking
from search.record.entries import BestModels, TrialKind
from search.study import Study

Candidates = dict[str, list[Trial]]  # an arm's or a finalist's name → its trials, one per seed
Pair = tuple[str, str]  # the name of a group, and of the group that it is compared against

KINDS: dict[str, type["StudyKind"]] = {}  # every subclass, by its `name`


class StudyKind(ABC):
    """A view of one record. It holds no state of its own, and changes nothing.

    Its sections follow a study's life: the checks, the trials, the verdict, and what views need to know.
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
    """Whether the best model's optimiser state is kept, so that `cdcls train` can add epochs."""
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

    def family_size(self, name: str, pairs: int) -> int:
        """By how much the error rate of a group's comparison is divided, when the study compares so many pairs."""
        return pairs if self.corrects_for_comparisons else 1

    def checkpoints(self) -> list[Trial]:
        """The trials that compete to be the best model, the best first."""
        return ranking.ranked([trial for seeds in self.candidates().values() for trial in seeds])

    def rivals(self) -> list[str]:
        """The names of the trials whose best checkpoint the best model is compared with."""
        return []

    def choose_models(self, *, among_kept: bool = False) -> BestModels | None:
        """The checkpoints with the highest selection scores. `among_kept` passes over those whose weights are gone."""
        trials = self.checkpoints()
        if among_kept:
            trials = [trial for trial in trials if self.record.has_final_weights(trial)] or trials
        if not trials:
            return None
        best, best_by_name = trials[0], {trial.name: trial.number for trial in reversed(trials)}
        return BestModels(
            best=best.number,
            rivals={name: best_by_name[name] for name in self.rivals() if name in best_by_name and name != best.name},
            by_target={
                target: max(trials, key=lambda trial: trial.results["select"].best_score_on(target)).number
                for target in best.results["select"].accuracies
            },
        )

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

    def standing_verdict(self) -> Verdict | None:
        """The verdict to show. While a study is extended, its last tested one stands until the next is tested."""
        current = self.current_verdict()
        earlier = reversed(self.manifest.verdicts) if self.needs_verdict else ()
        for verdict in filter(None, [current, *earlier]):
            trials = ranking.trials_in(self.record, verdict)
            if verdict.comparisons is not None and all(trial.state == "complete" for trial in trials):
                return verdict
        return current

    def models(self) -> BestModels | None:
        """The standing verdict's models. Without them, the best of the checkpoints that the study has."""
        verdict = self.standing_verdict()
        return (verdict and verdict.models) or self.choose_models(among_kept=True)

    def best_trial(self) -> Trial | None:
        """The best model's trial, which is the one to export."""
        models = self.models()
        return self.record.trials[models.best] if models else None

    def best_seeds(self) -> list[Trial]:
        """The trials with the best settings, one per seed. Before a verdict, those of the best so far."""
        verdict = self.standing_verdict()
        if verdict and verdict.winner:
            return [self.record.trials[number] for number in verdict.groups[verdict.winner]]
        return self._best_so_far()

    def _best_so_far(self) -> list[Trial]:
        groups = self.candidates()
        complete = {name: [trial for trial in groups[name] if trial.state == "complete"] for name in groups}
        best = ranking.best_group(complete)
        return complete[best] if best else []

    # What views need to know.

    def axes(self) -> dict[str, dict[str, Any]]:
        """Each setting that is varied alone → the name of an arm → that arm's value."""
        return {}

    def expected_trials(self) -> int:
        """How many trials of `trial_kind` it will have."""
        return len(ranking.trials_of_kind(self.record, self.trial_kind))
