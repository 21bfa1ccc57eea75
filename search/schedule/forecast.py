"""How much work a study is expected to take, counted in passes of an image through the backbone."""

from dataclasses import astuple, dataclass, replace
from itertools import chain, product

from cdcls.adapt import make_head
from cdcls.canonical import token_form
from cdcls.fewshot import episode_count
from cdcls.settings import AFTER_TRAINING, VIEWS, Part, TrialSettings
from search.record import Head
from search.schedule import design
from search.schedule.design import Wanted
from search.study.space import extremes, size


@dataclass
class Work:
    trainings: float = 0
    trained: float = 0  # passes with a backward pass
    embedded: float = 0  # passes without
    epochs: float = 0  # each ends with a checkpoint
    tunings: float = 0  # scorings of all combinations on the selection images
    rung_tunings: float = 0  # and on a rung's

    def __add__(self, other: "Work") -> "Work":
        return Work(*(ours + theirs for ours, theirs in zip(astuple(self), astuple(other), strict=True)))

    def __mul__(self, times: float) -> "Work":
        return Work(*(amount * times for amount in astuple(self)))

    @property
    def images(self) -> float:
        return self.trained + self.embedded


def with_most_seeds(head: Head) -> Head:
    """The study as it goes if everyone gets all of `max_seeds`."""
    study, most = head.study, head.study.most_seeds if head.has("select") else head.study.least_seeds
    return head.model_copy(update={"study": study.updated(seeds=most, confirm=study.confirm.replace({"seeds": most}))})


def forecast(head: Head) -> dict[str, Work]:
    """Per stage. Searched settings are at their defaults, early stopping at its average rate, and seeds at least."""
    study, opening = head.study, design.opening_trials(head)
    settled = [replace(wanted, tune={}) for wanted in opening]
    if head.kind != "search":
        baselines = [
            Wanted("", "control", design.clustering_baseline(head, each.settings))
            for each in opening
            if each.settings.clusters_needed(head.classes)
        ]
        stages = {"arms": _distinct(head, opening + baselines, "select")}
        return stages | ({"test": _distinct(head, settled, "test", train=False)} if head.kind == "ablation" else {})

    typical, trials = _typical_trial(head), min(study.search.trials, size(study.space) if study.space else 1)
    one_model = all(name.startswith(AFTER_TRAINING) for name in study.space)
    searched = _adapted(head, typical, opening, trials) if one_model else _searched(head, typical, trials)
    stages = {"controls": _distinct(head, opening, "select"), "search": searched}
    finalists = min(study.confirm.finalists, trials)
    seeded = [
        [
            Wanted("", "confirm", settings)
            for settings in design.reseeded(head, each.settings, design.FRESH_SEEDS, study.confirm.seeds)
        ]
        for each in [typical, *opening]
    ]
    if study.confirm.finalists:
        trained = [[each for each in runs if each.settings.train.epochs] for runs in seeded]
        one, *of_controls = (_distinct(head, runs, "select") for runs in trained)
        stages["confirmation"] = sum(of_controls, one * finalists)
    tested = seeded if study.confirm.finalists else [runs[:1] for runs in seeded]
    tested = [list(chain(*tested))] if one_model and not study.tune else tested
    stages["test"] = sum((_distinct(head, runs, "test", train=False) for runs in tested), Work())
    return stages


def _typical_trial(head: Head) -> Wanted:
    space = head.study.space
    settings = head.study.trial.replace(
        {"train.epochs": max(extremes(space["train.epochs"]))} if "train.epochs" in space else {}
    )
    return Wanted("", "search", settings, tune=design.grid_of(head.study, settings))


def _distinct(head: Head, trials: list[Wanted], part: Part, *, train: bool = True) -> Work:
    """Trials share trainings, and those that differ in adapt.* alone share features."""

    def passes_name(each: Wanted) -> str:
        settings = each.settings
        if make_head(settings.adapt).trains_tokens:
            return design.identity(head, settings)
        return str([design.training_key(head, settings), token_form(settings), settings.features, each.tune])

    trainings = {design.training_key(head, each.settings): each.settings for each in trials}
    evaluations = {passes_name(each): each for each in trials}
    work = sum((_evaluation(head, each, part) for each in evaluations.values()), Work())
    for settings in trainings.values() if train else ():
        work += _epochs(head, settings, settings.train.epochs) + Work(trainings=float(settings.train.epochs > 0))
    return work


def _adapted(head: Head, typical: Wanted, controls: list[Wanted], trials: float) -> Work:
    """All trials share one model, perhaps a control's. Only other features, or training a token, cost more."""
    axes = {name: extremes(axis) for name, axis in head.study.space.items()}
    corners = [
        replace(typical, settings=typical.settings.replace(dict(zip(axes, values, strict=True))))
        for values in product(*axes.values())
    ]
    with_tokens = [each for each in corners if make_head(each.settings.adapt).trains_tokens]
    tokens = sum((_evaluation(head, each, "select") for each in with_tokens), Work())
    on_features = [each for each in corners if each not in with_tokens] or [typical]
    shared = _distinct(head, controls + on_features, "select") + _distinct(head, controls, "select") * -1
    return shared + tokens * (trials / len(corners))


def _searched(head: Head, typical: Wanted, trials: float) -> Work:
    search, settings = head.study.search, typical.settings
    work, reached = Work(trainings=trials * (settings.train.epochs > 0)), 0
    for rung in head.study.rungs():
        scoring = _evaluation(head, typical, "select", search.rung_images)
        work += (_epochs(head, settings, rung - reached) + scoring) * trials
        trials, reached = _survivors(trials, search.reduction), rung
    ending = _epochs(head, settings, settings.train.epochs - reached) + _evaluation(head, typical, "select")
    return work + ending * trials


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


def pool_sizes(head: Head, part: Part, per_class: int | None = None) -> list[int]:
    """The images of each target that has this part. A rung keeps `per_class` of them, or what an episode needs."""
    targets = [facts for facts in head.targets.values() if part in facts.parts]
    if per_class is None:
        return [facts.parts[part] for facts in targets]
    kept = max(per_class, head.study.evaluation.images_per_class)
    return [min(facts.parts[part], kept * len(facts.classes)) for facts in targets]


def _evaluation(head: Head, trial: Wanted, part: Part, per_class: int | None = None) -> Work:
    evaluation, settings, sizes = head.study.evaluation, trial.settings, pool_sizes(head, part, per_class)
    views = sum(VIEWS[name] for name in trial.tune.get("features.views", [settings.features.views]))
    crops = len(trial.tune.get("features.crop", [settings.features.crop]))
    if not trial.tune and make_head(settings.adapt).trains_tokens:
        classes = len(sizes) * episode_count(evaluation, settings.adapt) * evaluation.way
        support = classes * sum(evaluation.shots)
        queries = classes * evaluation.queries * len(evaluation.shots)
        return Work(trained=support * settings.adapt.steps, embedded=support + queries) * (views * crops)
    work = Work(embedded=sum(sizes) * views * crops)
    if trial.tune:
        work += Work(rung_tunings=1) if per_class else Work(tunings=1)
    return work
