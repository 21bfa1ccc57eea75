"""How much work a study is expected to take, counted in passes of an image through the backbone."""

from dataclasses import astuple, dataclass
from itertools import chain

from cdcls.adapt import make_head
from cdcls.canonical import token_form
from cdcls.fewshot import episode_count
from cdcls.settings import Part, TrialSettings
from search.record import Head
from search.schedule import design
from search.study.space import extremes, size


@dataclass
class Work:
    trainings: float = 0
    trained: float = 0  # passes with a backward pass
    embedded: float = 0  # passes without
    epochs: float = 0  # each ends with a checkpoint

    def __add__(self, other: "Work") -> "Work":
        return Work(*(ours + theirs for ours, theirs in zip(astuple(self), astuple(other), strict=True)))

    def __mul__(self, times: float) -> "Work":
        return Work(*(amount * times for amount in astuple(self)))

    @property
    def images(self) -> float:
        return self.trained + self.embedded


def forecast(head: Head) -> dict[str, Work]:
    """Per stage. Searched settings are taken at their defaults, and early stopping at its average rate."""
    study, opening = head.study, [wanted.settings for wanted in design.opening_trials(head)]
    if head.kind != "search":
        baselines = [design.clustering_baseline(head, each) for each in opening if each.clusters_needed(head.classes)]
        stages = {"arms": _distinct(head, opening + baselines, "select")}
        return stages | ({"test": _distinct(head, opening, "test", train=False)} if head.kind == "ablation" else {})

    typical, trials = _typical_trial(head), min(study.search.trials, size(study.space) if study.space else 1)
    one_model = all(name.startswith("adapt.") for name in study.space)
    searched = _adapted(head, typical, opening, trials) if one_model else _searched(head, typical, trials)
    stages = {"controls": _distinct(head, opening, "select"), "search": searched}
    finalists = min(study.confirm.finalists, trials)
    seeded = [design.reseeded(head, each, design.FRESH_SEEDS, study.confirm.seeds) for each in [typical, *opening]]
    if study.confirm.finalists:
        one, *of_controls = (_distinct(head, runs, "select") for runs in seeded)
        stages["confirmation"] = sum(of_controls, one * finalists)
    tested = seeded if study.confirm.finalists else [runs[:1] for runs in seeded]
    tested = [list(chain(*tested))] if one_model else tested
    stages["test"] = sum((_distinct(head, runs, "test", train=False) for runs in tested), Work())
    return stages


def _typical_trial(head: Head) -> TrialSettings:
    space = head.study.space
    return head.study.trial.replace(
        {"train.epochs": max(extremes(space["train.epochs"]))} if "train.epochs" in space else {}
    )


def _distinct(head: Head, trials: list[TrialSettings], part: Part, *, train: bool = True) -> Work:
    """Trials share trainings, and those that differ in adapt.* alone share features."""
    trainings = {design.training_key(head, settings): settings for settings in trials}
    evaluations = {
        design.identity(head, each)
        if make_head(each.adapt).trains_tokens
        else (design.training_key(head, each), str(token_form(each))): each
        for each in trials
    }
    work = sum((_evaluation(head, settings, part) for settings in evaluations.values()), Work())
    for settings in trainings.values() if train else ():
        work += _epochs(head, settings, settings.train.epochs) + Work(trainings=float(settings.train.epochs > 0))
    return work


def _adapted(head: Head, typical: TrialSettings, controls: list[TrialSettings], trials: float) -> Work:
    """All trials share one model and its features, perhaps a control's. Only training a token costs more."""
    corners = [typical.model_copy(update={"adapt": adapt}) for adapt in head.study.adaptations()]
    tokens = sum((_evaluation(head, each, "select") for each in corners if make_head(each.adapt).trains_tokens), Work())
    shared = _distinct(head, [*controls, typical], "select") + _distinct(head, controls, "select") * -1
    return shared + tokens * (trials / len(corners))


def _searched(head: Head, typical: TrialSettings, trials: float) -> Work:
    search, work, reached = head.study.search, Work(trainings=trials * (typical.train.epochs > 0)), 0
    for rung in head.study.rungs():
        work += (
            _epochs(head, typical, rung - reached) + _evaluation(head, typical, "select", search.rung_images)
        ) * trials
        trials, reached = _survivors(trials, search.reduction), rung
    return (
        work + (_epochs(head, typical, typical.train.epochs - reached) + _evaluation(head, typical, "select")) * trials
    )


def _survivors(arrivals: float, reduction: int) -> float:
    """How many of so many trials in random order beat the percentile of those before them."""
    chances = [1.0, *((1 + (earlier - 1) / reduction) / (earlier + 1) for earlier in range(1, int(arrivals) + 1))]
    return sum(chances[:-1]) + chances[-1] * (arrivals % 1)


def _epochs(head: Head, settings: TrialSettings, epochs: int) -> Work:
    return Work(trained=epochs * epoch_images(head, settings), epochs=epochs)


def epoch_images(head: Head, settings: TrialSettings) -> int:
    styles = settings.train.styles
    copies = 1 + (
        sum("select" in facts.parts for facts in head.targets.values()) if styles == "targets" else len(styles)
    )
    return copies * head.source.images if head.source else 0


def _evaluation(head: Head, settings: TrialSettings, part: Part, per_class: int | None = None) -> Work:
    evaluation, work = head.study.evaluation, Work()
    for facts in (facts for facts in head.targets.values() if part in facts.parts):
        if make_head(settings.adapt).trains_tokens:
            classes = episode_count(evaluation, settings.adapt) * evaluation.way
            support = classes * sum(evaluation.shots)
            queries = classes * evaluation.queries * len(evaluation.shots)
            work += Work(trained=support * settings.adapt.steps, embedded=support + queries)
        else:
            most = max(per_class, evaluation.images_per_class) * len(facts.classes) if per_class else facts.images
            work += Work(embedded=min(facts.parts[part], most))
    return work
