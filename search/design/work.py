"""How much work a study is expected to take, counted in passes of an image through the backbone."""

from dataclasses import astuple, dataclass, replace
from itertools import product

from cdcls.adapt import episode_count, make_head
from cdcls.effective_settings import token_key_fields
from cdcls.settings import VIEWS, Part, TrialSettings
from search.design.keys import identity, training_key
from search.design.requests import TrialRequest, tuning_grid
from search.record import Manifest
from search.study.space import extremes


@dataclass
class Work:
    trainings: float = 0
    trained: float = 0  # passes with a backward pass
    embedded: float = 0  # passes without
    trained_at_full_size: float = 0  # the same two, with a smaller image counted as its share of the pixels
    embedded_at_full_size: float = 0
    epochs: float = 0  # each ends with a checkpoint
    tunings: float = 0  # scorings of all combinations on the selection images
    rung_tunings: float = 0  # and on a rung's
    scorings: float = 0  # of one combination

    def __add__(self, other: "Work") -> "Work":
        return Work(*(ours + theirs for ours, theirs in zip(astuple(self), astuple(other), strict=True)))

    def __mul__(self, times: float) -> "Work":
        return Work(*(amount * times for amount in astuple(self)))

    @property
    def images(self) -> float:
        return self.trained + self.embedded


def typical_trial(manifest: Manifest) -> TrialRequest:
    space = manifest.study.space
    settings = manifest.study.searched_trial.replace(
        {"train.epochs": max(extremes(space["train.epochs"]))} if "train.epochs" in space else {}
    )
    return TrialRequest("", "search", settings, tune=tuning_grid(manifest.study, settings))


def work_of(manifest: Manifest, trials: list[TrialRequest], part: Part, *, train: bool = True) -> Work:
    """The work of some trials. They share trainings, and those that differ in adapt.* alone share features."""

    def passes_name(each: TrialRequest) -> str:
        settings = each.settings
        if make_head(settings.adapt).trains_tokens:
            return identity(manifest, settings)
        return str([training_key(manifest, settings), token_key_fields(settings), settings.features, each.tune])

    trainings = {training_key(manifest, each.settings): each.settings for each in trials}
    evaluations = {passes_name(each): each for each in trials}
    work = sum((_evaluation(manifest, each, part) for each in evaluations.values()), Work())
    for settings in trainings.values() if train else ():
        work += _epochs(manifest, settings, settings.train.epochs) + Work(trainings=float(settings.train.epochs > 0))
    return work


def work_on_one_model(manifest: Manifest, typical: TrialRequest, controls: list[TrialRequest], trials: float) -> Work:
    """The work of a search whose trials share one model. Only other features, or training a token, add to it."""
    axes = {name: extremes(axis) for name, axis in manifest.study.space.items()}
    corners = [
        replace(typical, settings=typical.settings.replace(dict(zip(axes, values, strict=True))))
        for values in product(*axes.values())
    ]
    with_tokens = [each for each in corners if make_head(each.settings.adapt).trains_tokens]
    tokens = sum((_evaluation(manifest, each, "select") for each in with_tokens), Work())
    on_features = [each for each in corners if each not in with_tokens] or [typical]
    shared = work_of(manifest, controls + on_features, "select") + work_of(manifest, controls, "select") * -1
    return shared + tokens * (trials / len(corners))


def work_with_pruning(manifest: Manifest, typical: TrialRequest, trials: float) -> Work:
    search, settings = manifest.study.search, typical.settings
    work, reached = Work(trainings=trials if settings.train.epochs else 0), 0
    for rung in manifest.study.rungs():
        scoring = _evaluation(manifest, typical, "select", search.rung_images)
        work += (_epochs(manifest, settings, rung - reached) + scoring) * trials
        trials, reached = survivors(trials, search.reduction), rung
    ending = _epochs(manifest, settings, settings.train.epochs - reached) + _evaluation(manifest, typical, "select")
    return work + ending * trials


def work_at_rungs(manifest: Manifest, trials: list[TrialRequest]) -> Work:
    """The work of scoring trials at every rung, though they are never pruned."""
    trained = [each for each in trials if each.settings.train.epochs]
    scorings = (_evaluation(manifest, each, "select", manifest.study.search.rung_images) for each in trained)
    return sum(scorings, Work()) * len(manifest.study.rungs())


def survivors(arrivals: float, reduction: int) -> float:
    """How many of so many trials in random order beat the percentile of those before them."""
    chances = [1.0, *((1 + (earlier - 1) / reduction) / (earlier + 1) for earlier in range(1, int(arrivals) + 1))]
    return sum(chances[:-1]) + chances[-1] * (arrivals % 1)


def _epochs(manifest: Manifest, settings: TrialSettings, epochs: int) -> Work:
    return _passes(manifest, settings, trained=epochs * epoch_images(manifest, settings)) + Work(epochs=epochs)


def _passes(manifest: Manifest, settings: TrialSettings, *, trained: float = 0, embedded: float = 0) -> Work:
    pixels = (settings.backbone.image_size / manifest.study.trial.backbone.image_size) ** 2
    return Work(0, trained, embedded, trained * pixels, embedded * pixels)


def epoch_images(manifest: Manifest, settings: TrialSettings) -> int:
    styles = settings.train.styles
    copies = 1 + (
        sum("select" in info.parts for info in manifest.targets.values()) if styles == "targets" else len(styles)
    )
    return copies * manifest.source.images if manifest.source else 0


def pool_sizes(manifest: Manifest, part: Part, per_class: int | None = None) -> list[int]:
    """The images of each target that has this part. A rung keeps `per_class` of them, or what an episode needs."""
    targets = [info for info in manifest.targets.values() if part in info.parts]
    if per_class is None:
        return [info.parts[part] for info in targets]
    kept = max(per_class, manifest.study.evaluation.images_per_class)
    return [min(info.parts[part], kept * len(info.classes)) for info in targets]


def _evaluation(manifest: Manifest, trial: TrialRequest, part: Part, per_class: int | None = None) -> Work:
    evaluation, settings, sizes = manifest.study.evaluation, trial.settings, pool_sizes(manifest, part, per_class)
    views = sum(VIEWS[name] for name in trial.tune.get("features.views", [settings.features.views]))
    crops = len(trial.tune.get("features.crop", [settings.features.crop]))
    if not trial.tune and make_head(settings.adapt).trains_tokens:
        classes = len(sizes) * episode_count(evaluation, settings.adapt) * evaluation.way
        support = classes * sum(evaluation.shots)
        queries = classes * evaluation.queries * len(evaluation.shots)
        passes = _passes(manifest, settings, trained=support * settings.adapt.steps, embedded=support + queries)
        return passes * (views * crops)
    work = _passes(manifest, settings, embedded=sum(sizes) * views * crops)
    if not trial.tune:
        return work + Work(scorings=1)
    return work + (Work(rung_tunings=1) if per_class else Work(tunings=1))
