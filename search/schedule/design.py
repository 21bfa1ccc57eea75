"""The trials that a study asks for by name: controls, arms, clustering baselines and confirmations."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from cdcls.adapt import make_head
from cdcls.canonical import evaluation_forms, inert_settings, training_form
from cdcls.digests import digest
from cdcls.methods.cd_cls import ClsSettings
from cdcls.schema import flatten
from cdcls.settings import TrialSettings
from search.record import Head, Trial
from search.record.entries import STOCK_CONTROLS, TrialKind
from search.study import Study

FRESH_SEEDS = 1000  # confirmation seeds start this far above the search's
# The baseline's token, and no domain tokens.
WITHOUT_CD_CLS = flatten({"cls": ClsSettings(init="pretrained", train=True).dotted(), "domains": {"count": 0}})


@dataclass(frozen=True)
class Wanted:
    name: str
    kind: TrialKind
    settings: TrialSettings
    of: int | None = None
    params: dict[str, Any] = field(default_factory=dict)
    tune: dict[str, list[Any]] = field(default_factory=dict)
    clusters: list[int] | None = None  # where they are known already
    identity: str = ""  # of a point of `search.first`, which has no name to be known by

    def as_trial(self, head: Head, number: int, clusters_from: int | None) -> Trial:
        return Trial(
            number=number,
            name=self.name,
            kind=self.kind,
            params=searched_values(head.study, self.settings, self.tune) | self.params,
            settings=self.settings,
            tune=self.tune,
            identity=identity(head, self.settings, self.tune),
            of=self.of,
            clusters_from=clusters_from,
            clusters=self.clusters,
            created=time.time(),
        )


def missing(trials: list[Trial], wanted: list[Wanted]) -> list[Wanted]:
    """Those that are not among the trials yet."""

    def key(each: Trial | Wanted) -> tuple[object, ...]:
        if each.kind == "control":  # by name alone: it stays as it is when the study changes
            return (each.name,)
        return each.kind, each.name, each.of, each.settings.train.seed

    keys, identities = {key(trial) for trial in trials}, {trial.identity for trial in trials}
    return [each for each in wanted if (each.identity not in identities if each.identity else key(each) not in keys)]


def searched_values(study: Study, settings: TrialSettings, tune: Iterable[str]) -> dict[str, Any]:
    """A trial's values on the axes that have an effect in it."""
    values, fixed, inert = settings.dotted(), study.trial.dotted(), inert_settings(settings)
    if any(name.startswith("adapt.") for name in tune):  # another head may use what this one does not
        inert = {name for name in inert if not name.startswith("adapt.")}
    inert |= {name for name in study.when if not study.searches(name, values) and values.get(name) == fixed.get(name)}
    return {name: values[name] for name in study.space if name in values and name not in inert}


def grid_of(study: Study, settings: TrialSettings, fixed: Iterable[str] = ()) -> dict[str, list[Any]]:
    """What is tuned for a trial that has set the `fixed` settings itself. Nothing is, if its head trains a token."""
    grid = {name: choices for name, choices in study.tune.items() if name not in fixed}
    first = {name: choices[0] for name, choices in grid.items() if name.startswith("adapt.")}
    return {} if make_head((settings.replace(first) if first else settings).adapt).trains_tokens else grid


def baseline_settings(settings: TrialSettings) -> TrialSettings:
    return settings.with_default_methods().replace(WITHOUT_CD_CLS)


def controls(study: Study, as_exported: dict[str, Any] | None = None) -> dict[str, TrialSettings]:
    """The baseline comes first, because other trials wait for its clusters."""
    if study.model:
        stock = study.trial.replace({"adapt.method": "prototypes", "adapt.normalize": "none"})
        named, untrained = {"prototypes": stock}, study.trial
        if as_exported and (export := study.trial.replace(as_exported)) != stock:
            named = {"export": export} | named
    else:
        baseline = baseline_settings(study.trial)
        untrained = baseline.replace({"train.epochs": 0})
        named = {"baseline": baseline, "paper": study.trial.with_default_methods(), "untrained": untrained}
    if grid_of(study, untrained):
        named["tuned"] = untrained
    return named


def clustering_baseline(head: Head, settings: TrialSettings) -> TrialSettings:
    """A search has one, whatever a trial's settings. An ablation has one per backbone and seed."""
    fixed = head.study.trial
    changes: dict[str, Any] = {
        "train.objective": "classifier",
        "train.epochs": fixed.train.epochs or settings.train.epochs,
    }
    if head.kind != "search":
        fixed = fixed.model_copy(update={"backbone": settings.backbone})
        changes["train.seed"] = settings.train.seed
    return baseline_settings(fixed).replace(changes)


def opening_trials(head: Head) -> list[Wanted]:
    study = head.study
    if head.kind == "search":
        return [
            Wanted(name, "control", settings, tune={} if name in STOCK_CONTROLS else grid_of(study, settings))
            for name, settings in controls(study, head.as_exported).items()
        ]
    if head.kind == "train":
        count, given = study.trial.clusters_needed(head.classes), study.clusters or ()
        clusters = list(given) if len(given) == head.classes and set(given) == set(range(count or 0)) else None
        return [Wanted("trial", "arm", study.trial, tune=grid_of(study, study.trial), clusters=clusters or None)]
    seeded = [arm_seeds(head, name, study.seeds) for name in study.arms]
    # Seed by seed, so that a study that is cut short has every arm.
    return [runs[index] for index in range(study.seeds) for runs in seeded if index < len(runs)]


def first_trials(head: Head) -> list[Wanted]:
    """The distinct points of `search.first`."""
    distinct = {}
    for settings in map(head.study.trial.replace, head.study.first_points()):
        tune = grid_of(head.study, settings)
        wanted = Wanted("", "search", settings, tune=tune, identity=identity(head, settings, tune))
        distinct[wanted.identity] = wanted
    return list(distinct.values())


def arm_seeds(head: Head, name: str, count: int) -> list[Wanted]:
    study, settings = head.study, head.study.arm_settings(name)
    tune = grid_of(study, settings, study.arms[name])
    seeded = reseeded(head, settings, 0, count)
    return [Wanted(name, "arm", each, params=study.arm_values(name), tune=tune) for each in seeded]


def confirmations(head: Head, trial: Trial, count: int) -> list[Wanted]:
    seeded = reseeded(head, trial.settings, FRESH_SEEDS, count)
    return [Wanted(trial.name, "confirm", each, trial.number, trial.params, clusters=trial.clusters) for each in seeded]


def reseeded(head: Head, settings: TrialSettings, offset: int, count: int) -> list[TrialSettings]:
    """One copy per seed; or one in all where the seed changes nothing, as for the untrained control."""
    seeds = ((settings.train.seed + offset + index) % 2**31 for index in range(count))
    copies = [settings.replace({"train.seed": seed}) for seed in seeds]
    return copies[:1] if identity(head, copies[0]) == identity(head, copies[-1]) else copies


def training_key(head: Head, settings: TrialSettings, clusters: list[int] | None = None) -> str:
    parts: dict[str, Any] = {"settings": training_form(settings, head.classes), "backbone": head.backbone(settings)}
    if settings.train.epochs and head.source:
        parts |= {"source": head.source.fingerprint, "clusters": clusters}
    return digest(parts)


def identity(head: Head, settings: TrialSettings, tune: dict[str, list[Any]] | None = None) -> str:
    if tune:  # a setting that is inert now may count with another head
        return digest([identity(head, settings), settings.adapt.model_dump(exclude_defaults=True), tune])
    parts = [training_key(head, settings), *evaluation_forms(settings)]
    if not settings.train.epochs and settings.train.precision != head.study.trial.train.precision:
        parts.append(settings.train.precision)  # the weights are the same, but not the features
    return digest(parts)
