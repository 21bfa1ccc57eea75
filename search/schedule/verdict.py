"""Choosing on the selection images, and then measuring on the test images."""

import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from pathlib import Path

import numpy as np

from cdcls.data.episodes import Accuracy
from cdcls.fewshot import Episodes, Interval, PairedOutcomes, evaluation_episodes, paired_interval
from cdcls.fewshot.intervals import Outcomes, accuracy_interval, has_too_few_groups, wants_seeds
from cdcls.settings import Part
from search.kinds import kind_of
from search.kinds.requests import TrialRequest, missing, reseeded
from search.record import Comparison, Manifest, Record, Trial, Verdict, is_study, ranking
from search.record.entries import BestModels, Measurements
from search.record.folder import outcome_key, read_arrays, target_path

# Whether trials labelled each query rightly, as the intervals need it.


def target_choice_key(key: str) -> str:
    """Where a file of outcomes has those with a target's own features and head."""
    return f"{key}_own"


class OutcomeReader:
    def __init__(self, record: Record, part: Part) -> None:
        self.record, self.part, manifest = record, part, record.manifest
        self.targets = [name for name, info in manifest.targets.items() if part in info.parts]
        self._pools: dict[tuple[str, int], tuple[Episodes, np.ndarray, np.ndarray]] = {}
        for target in self.targets:
            split = read_arrays(target_path(record.folder, manifest, target))
            labels, units = split["labels"][split[part]], split["units"][split[part]]
            for shot in manifest.study.evaluation.shots:
                episodes = evaluation_episodes(manifest.study.evaluation, shot, labels, units)
                self._pools[target, shot] = episodes, labels, units

    def of(self, seeds: list[Trial], *, target_choice: bool = False) -> dict[str, dict[int, Outcomes]]:
        """The outcomes by target and shot. With `target_choice`, those of each target's own features and head."""
        files = [self._outcomes(trial) for trial in seeds]
        cells: dict[str, dict[int, Outcomes]] = {target: {} for target in self.targets}
        for (target, shot), pool in self._pools.items():
            key = outcome_key(self.record.manifest.targets, target, shot)
            preferred = target_choice_key(key) if target_choice else key
            cells[target][shot] = Outcomes(*pool, np.stack([file.get(preferred, file[key]) for file in files]))
        return cells

    def paired(self, arm: list[Trial], reference: list[Trial]) -> dict[str, list[PairedOutcomes]]:
        """For each target, the paired outcomes of each shot. Each side has a trial per seed."""
        ours, theirs = self.of(arm), self.of(reference)
        return {
            target: [cell.against(theirs[target][shot].right) for shot, cell in cells.items()]
            for target, cells in ours.items()
        }

    def _outcomes(self, trial: Trial) -> dict[str, np.ndarray]:
        name = trial.results[self.part].outcomes
        assert name
        return read_arrays(self.record.file(name))


_USELESS_WIDTH = 50  # points. A wider interval tells nothing, unless it is of a difference and excludes zero


def decide(record: Record) -> Verdict:
    """A new verdict before its test: what was chosen, who is tested, and against whom."""
    kind = kind_of(record)
    groups = kind.candidates_to_test()
    winner = ranking.best_group(groups)
    numbers = {name: [trial.number for trial in trials if trial.state == "complete"] for name, trials in groups.items()}
    if models := kind.choose_models():
        models.better_study = _better_origin(record, record.trials[models.best]) if record.manifest.study.arms else None
    return Verdict(
        basis=kind.verdict_key(),
        time=time.time(),
        winner=winner,
        groups=numbers,
        pairs=kind.pairs_to_compare(groups, winner),
        models=models,
    )


def _better_origin(record: Record, best: Trial) -> str | None:
    """The study that this one took its settings from, if its best model scores higher on the same episodes."""

    def episodes(manifest: Manifest) -> object:
        targets = {name: (info.fingerprint, info.parts, info.split) for name, info in manifest.targets.items()}
        return targets, manifest.study.evaluation

    for folder in filter(is_study, map(Path, record.manifest.study.chosen_by)):
        origin = Record.open(folder, lenient=True)
        theirs = kind_of(origin).best_trial()
        comparable = theirs and not theirs.proxy and episodes(origin.manifest) == episodes(record.manifest)
        if theirs and comparable and theirs.results["select"].score > best.results["select"].score:
            return origin.address
    return None


def seed_cap(record: Record) -> int:
    """The most seeds that a candidate can get, or 0 if their number is fixed. The intervals allow for it."""
    kind = kind_of(record)
    return kind.most_seeds if kind.adds_seeds else 0


def compare(record: Record, verdict: Verdict) -> list[Comparison]:
    """The comparisons of settings. The overall ones are corrected as one family, and those per target as another."""
    kind, outcomes = kind_of(record), OutcomeReader(record, "test")
    tested = {name: _tested(record, numbers) for name, numbers in verdict.groups.items()}
    pairs = [pair for pair in verdict.pairs if all(tested.get(name) for name in pair)]
    comparisons: list[Comparison] = []
    for name, against in pairs:
        cells = outcomes.paired(tested[name], tested[against])
        family = kind.family_size(name, len(pairs))
        levels = 1 - 0.05 / family, 1 - 0.05 / (family * len(cells) if kind.corrects_for_comparisons else 1)
        lacks_seeds = any(_lacks_seeds(record, tested[side]) for side in (name, against))
        comparisons += compare_pair(name, against, cells, seed_cap(record), *levels, lacks_seeds=lacks_seeds)
    return comparisons


def measure(record: Record, groups: Mapping[str, list[int]], models: BestModels | None) -> Measurements:
    """The accuracies of the groups and the models. A model includes its seed, so only images vary for it."""
    outcomes, found = OutcomeReader(record, "test"), Measurements()
    for name, numbers in groups.items():
        if seeds := _tested(record, numbers):
            measured, lacks_seeds = accuracies(outcomes.of(seeds), seed_cap(record)), _lacks_seeds(record, seeds)
            found.groups[name] = [
                each.model_copy(update={"low": None, "high": None}) if lacks_seeds or _tells_nothing(each) else each
                for each in measured
            ]
    for trial in _tested(record, range(len(record.trials))):
        found.trials[trial.number] = _accuracy(outcomes.of([trial]), None, None)
    if models is None:
        return found

    for target, number in models.by_target.items():
        if target in outcomes.targets and (tested := _tested(record, [number])):
            found.by_target[target] = accuracies({target: outcomes.of(tested, target_choice=True)[target]})
    if best := _tested(record, [models.best]):
        found.best = accuracies(outcomes.of(best))
        for name, number in models.rivals.items():
            if rival := _tested(record, [number]):
                found.against_rivals += compare_pair("best model", name, outcomes.paired(best, rival), max_seeds=0)
    return found


def accuracies(cells: Mapping[str, Mapping[int, Outcomes]], max_seeds: int = 0) -> list[Accuracy]:
    """The accuracy over all targets and shots, and then on each target, each shot, and each pair of the two."""
    shots = next(iter(cells.values()))
    return [_accuracy(cells, target, shot, max_seeds) for target in (None, *cells) for shot in (None, *shots)]


def _accuracy(
    cells: Mapping[str, Mapping[int, Outcomes]], target: str | None, shot: int | None, max_seeds: int = 0
) -> Accuracy:
    targets = [cells[target]] if target else cells.values()
    chosen = [[by_shot[shot]] if shot else list(by_shot.values()) for by_shot in targets]
    return Accuracy(target=target, shot=shot, **accuracy_interval(chosen, max_seeds)._asdict())


def compare_pair(
    name: str,
    against: str,
    cells: Mapping[str, Sequence[PairedOutcomes]],
    max_seeds: int,
    overall_level: float = 0.95,
    target_level: float = 0.95,
    *,
    lacks_seeds: bool = False,
) -> Iterator[Comparison]:
    """The comparison of two groups over all targets, and then on each."""
    for target in [None, *cells]:
        targets, level = ([cells[target]], target_level) if target else (list(cells.values()), overall_level)
        interval = paired_interval(targets, level, max_seeds)
        found = {"verdict": interval.verdict, **interval._asdict()}
        if reason := _why_no_verdict(targets, interval, lacks_seeds=lacks_seeds):
            found |= {"verdict": "no verdict", "reason": reason, "low": None, "high": None}
        yield Comparison.model_validate({"name": name, "against": against, "target": target, "level": level} | found)


def _why_no_verdict(targets: list[Sequence[PairedOutcomes]], interval: Interval, *, lacks_seeds: bool) -> str | None:
    if has_too_few_groups(targets):
        return "the test images have too few groups a class for these shots"
    if lacks_seeds:
        return "one seed cannot show how much trainings vary"
    if interval.low <= 0 <= interval.high and interval.high - interval.low > _USELESS_WIDTH:
        return "the seeds are too few for how much they vary" if interval.seeds_error else "the images are too few"
    return None


def _tells_nothing(accuracy: Accuracy) -> bool:
    return accuracy.low is not None and accuracy.high is not None and accuracy.high - accuracy.low > _USELESS_WIDTH


def _tested(record: Record, numbers: Sequence[int]) -> list[Trial]:
    trials = [record.trials[number] for number in numbers]
    return [trial for trial in trials if "test" in trial.results and trial.results["test"].outcomes]


def _lacks_seeds(record: Record, seeds: list[Trial]) -> bool:
    """Whether a group has one seed, although another seed would give another model."""
    return len(seeds) == 1 and len(reseeded(record.manifest, seeds[0].settings, 0, 2)) > 1


# Which candidates get another seed. Only selection images are looked at here.


def next_seeds(record: Record, workers: int = 1) -> list[TrialRequest]:
    """More seeds for each candidate whose variance keeps a comparison undecided. No seed may be unfinished.

    Each gets one, and then more in turn until every worker has one.
    """
    kind, planned, outcomes = kind_of(record), decide(record), OutcomeReader(record, "select")
    groups, main = kind.candidates(), kind.main_candidate()
    complete = {name: [trial for trial in seeds if trial.state == "complete"] for name, seeds in groups.items()}
    has_room = {name for name, seeds in groups.items() if len(seeds) < kind.most_seeds}
    pairs = [pair for pair in planned.pairs if all(complete.get(name) for name in pair)]

    chosen = set()
    for name, against in pairs:
        if main in (None, name, against) and has_room & {name, against}:
            cells = list(outcomes.paired(complete[name], complete[against]).values())
            wishes = wants_seeds(cells, 1 - 0.05 / kind.family_size(name, len(pairs)))
            chosen |= {side for side, wish in zip((against, name), wishes, strict=True) if wish}

    # A finalist that would not be tested keeps pace with the main candidate, until it is clearly behind.
    leader = complete[main] if main else []
    for name in groups.keys() - planned.groups.keys():
        if 1 < len(complete[name]) < len(leader):
            cells = list(outcomes.paired(complete[name], leader).values())
            if paired_interval(cells).verdict != "worse":
                chosen.add(name)

    offers = [
        missing(record.trials, kind.seeds_for(seeds[0], kind.most_seeds))
        for name, seeds in groups.items()
        if name in chosen & has_room
    ]
    in_turn = [request for turn in zip_longest(*offers) for request in turn if request]
    return in_turn[: max(workers, sum(map(bool, offers)))]
