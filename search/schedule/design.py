"""The trials that a study asks for by name: controls, arms, clustering baselines and confirmations."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from cdcls.adapt import make_head
from cdcls.canonical import evaluation_forms, training_form
from cdcls.digests import digest
from cdcls.settings import TrialSettings
from search.record import Head, Trial
from search.record.entries import STOCK_CONTROLS, TrialKind
from search.study import Study

FRESH_SEEDS = 1000  # confirmation seeds start this far above the search's


@dataclass(frozen=True)
class Wanted:
    name: str
    kind: TrialKind
    settings: TrialSettings
    of: int | None = None
    params: dict[str, Any] = field(default_factory=dict)
    tune: dict[str, list[Any]] = field(default_factory=dict)

    def as_trial(self, head: Head, number: int, clusters_from: int | None) -> Trial:
        values = self.settings.dotted()
        return Trial(
            number=number,
            name=self.name,
            kind=self.kind,
            params={name: values[name] for name in head.study.space if name in values} | self.params,
            settings=self.settings,
            tune=self.tune,
            identity=identity(head, self.settings, self.tune),
            of=self.of,
            clusters_from=clusters_from,
            created=time.time(),
        )


def grid_of(study: Study, settings: TrialSettings, fixed: Iterable[str] = ()) -> dict[str, list[Any]]:
    """What is tuned for a trial that has set the `fixed` settings itself. Nothing is, if its head trains a token."""
    grid = {name: choices for name, choices in study.tune.items() if name not in fixed}
    first = settings.replace({name: choices[0] for name, choices in grid.items()}) if grid else settings
    return {} if make_head(first.adapt).trains_tokens else grid


def baseline_settings(settings: TrialSettings) -> TrialSettings:
    return settings.with_default_methods().replace({"cls.init": "pretrained", "cls.train": True, "domains.count": 0})


def controls(study: Study) -> dict[str, TrialSettings]:
    """The baseline comes first, because other trials wait for its clusters."""
    if study.model:
        stock = study.trial.replace({"adapt.method": "prototypes", "adapt.normalize": "none"})
        named, untrained = {"prototypes": stock}, study.trial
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
            for name, settings in controls(study).items()
        ]
    if head.kind == "train":
        return [Wanted("trial", "arm", study.trial, tune=grid_of(study, study.trial))]
    seeded = {name: reseeded(head, study.arm_settings(name), 0, study.seeds) for name in study.arms}
    return [  # seed by seed, so that a study that is cut short has every arm
        Wanted(name, "arm", runs[index], params=study.arm_values(name), tune=grid_of(study, runs[0], study.arms[name]))
        for index in range(study.seeds)
        for name, runs in seeded.items()
        if index < len(runs)
    ]


def confirmations(head: Head, trial: Trial) -> list[Wanted]:
    seeded = reseeded(head, trial.settings, FRESH_SEEDS, head.study.confirm.seeds)
    return [Wanted(trial.name, "confirm", settings, trial.number, trial.params) for settings in seeded]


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
    return digest([training_key(head, settings), *evaluation_forms(settings)])
