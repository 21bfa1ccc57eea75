"""The trials that a study asks for: their keys, their requests, and the controls."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from cdcls.adapt import make_head
from cdcls.keys import evaluation_key_fields, inert_settings, training_key_fields
from cdcls.methods.cd_cls import ClsSettings
from cdcls.schema import flatten
from cdcls.settings import TrialSettings
from cdcls.storage import digest
from search.record import Manifest, Trial
from search.record.entries import UNTUNED_CONTROLS, TrialKind
from search.study import Study

# Hashes that tell when two trials would train the same weights, or get the same score.


def training_key(manifest: Manifest, settings: TrialSettings, clusters: list[int] | None = None) -> str:
    """A hash that is equal for trials that would train the same weights."""
    parts: dict[str, Any] = {
        "settings": training_key_fields(settings, manifest.classes),
        "backbone": manifest.backbone(settings),
    }
    if settings.train.epochs and manifest.source:
        parts |= {"source": manifest.source.fingerprint, "clusters": clusters}
    return digest(parts)


def identity(manifest: Manifest, settings: TrialSettings, tune: dict[str, list[Any]] | None = None) -> str:
    """A hash that is equal for trials that would get the same score."""
    if tune:  # a setting that is inert now may count with another head
        return digest([identity(manifest, settings), settings.adapt.model_dump(exclude_defaults=True), tune])
    parts = [training_key(manifest, settings), *evaluation_key_fields(settings)]
    if not settings.train.epochs and settings.train.precision != manifest.study.trial.train.precision:
        parts.append(settings.train.precision)  # the weights are the same, but not the features
    return digest(parts)


# The trials that a study asks for by name: controls, arms, clustering baselines and confirmations.

FRESH_SEEDS = 1000  # confirmation seeds start this far above the search's


@dataclass(frozen=True)
class TrialRequest:
    """A trial that is to be added to the record."""

    name: str
    kind: TrialKind
    settings: TrialSettings
    of: int | None = None
    params: dict[str, Any] = field(default_factory=dict)
    tune: dict[str, list[Any]] = field(default_factory=dict)
    clusters: list[int] | None = None  # where they are known already
    identity: str = ""  # of a point of `search.first`, which has no name to be known by

    def as_trial(self, manifest: Manifest, number: int, clusters_from: int | None) -> Trial:
        return Trial(
            number=number,
            name=self.name,
            kind=self.kind,
            params=searched_values(manifest.study, self.settings, self.tune) | self.params,
            settings=self.settings,
            tune=self.tune,
            identity=identity(manifest, self.settings, self.tune),
            of=self.of,
            proxy=bool(manifest.study.search.proxy) and self.kind in ("search", "control"),
            clusters_from=clusters_from,
            clusters=self.clusters,
            created=time.time(),
        )


def missing(trials: list[Trial], requests: list[TrialRequest]) -> list[TrialRequest]:
    """The requests that are not among the trials yet."""

    def key(each: Trial | TrialRequest) -> tuple[object, ...]:
        if each.kind == "control":  # by name alone: it stays as it is when the study changes
            return (each.name,)
        return each.kind, each.name, each.of, each.settings.train.seed

    keys, identities = {key(trial) for trial in trials}, {trial.identity for trial in trials}
    return [each for each in requests if (each.identity not in identities if each.identity else key(each) not in keys)]


def searched_values(study: Study, settings: TrialSettings, tune: Iterable[str]) -> dict[str, Any]:
    """A trial's values on the axes that have an effect in it."""
    values, fixed, inert = settings.dotted(), study.trial.dotted(), inert_settings(settings)
    if any(name.startswith("adapt.") for name in tune):  # another head may use what this one does not
        inert = {name for name in inert if not name.startswith("adapt.")}
    inert |= {name for name in study.when if not study.searches(name, values) and values.get(name) == fixed.get(name)}
    return {name: values[name] for name in study.space if name in values and name not in inert}


def tuning_grid(study: Study, settings: TrialSettings, fixed: Iterable[str] = ()) -> dict[str, list[Any]]:
    """What is tuned for a trial that has set the `fixed` settings itself. Nothing is, if its head trains a token."""
    grid = {name: choices for name, choices in study.tune.items() if name not in fixed}
    first = {name: choices[0] for name, choices in grid.items() if name.startswith("adapt.")}
    return {} if make_head((settings.replace(first) if first else settings).adapt).trains_tokens else grid


def reseeded(manifest: Manifest, settings: TrialSettings, offset: int, count: int) -> list[TrialSettings]:
    """One copy per seed; or one in all where the seed changes nothing, as for the untrained control."""
    seeds = ((settings.train.seed + offset + index) % 2**31 for index in range(count))
    copies = [settings.replace({"train.seed": seed}) for seed in seeds]
    return copies[:1] if identity(manifest, copies[0]) == identity(manifest, copies[-1]) else copies


# The settings of the controls, which every searched trial is compared with.

# The baseline's token, and no domain tokens.
WITHOUT_CD_CLS = flatten({"cls": ClsSettings(init="pretrained", train=True).dotted(), "domains": {"count": 0}})


def baseline_settings(settings: TrialSettings) -> TrialSettings:
    return settings.with_default_methods().replace(WITHOUT_CD_CLS)


def controls(
    study: Study, as_exported: dict[str, Any] | None = None, *, proxy: bool = False
) -> dict[str, TrialSettings]:
    """Each control's settings, by name. The baseline comes first, because other trials wait for its clusters."""
    fixed = study.searched_trial if proxy else study.trial
    plain = {"features.neighbours": 0}
    if study.model:
        stock = fixed.replace({"adapt.method": "prototypes", "adapt.normalize": "none"} | plain)
        named, untrained = {"prototypes": stock}, fixed
        export = study.trial.replace(as_exported or {}).replace(study.search.proxy if proxy else {})
        if as_exported and export != stock:
            named = {"export": export} | named
    else:
        baseline = baseline_settings(fixed)
        untrained = baseline.replace({"train.epochs": 0})
        named = {"baseline": baseline, "paper": fixed.with_default_methods()} if study.source else {}
        named["untrained"] = untrained.replace(plain)
    if control_grid(study, "tuned", untrained):
        named["tuned"] = untrained.replace(plain)
    if untrained.features.neighbours or any(
        control_grid(study, "neighbours", untrained).get("features.neighbours", ())
    ):
        named["neighbours"] = untrained
    return named


def control_grid(study: Study, name: str, settings: TrialSettings) -> dict[str, list[Any]]:
    """What is tuned for a control. `tuned` has no neighbours, so that the gain from unlabelled images shows apart."""
    if name in UNTUNED_CONTROLS:
        return {}
    return tuning_grid(study, settings, ["features.neighbours"] if name == "tuned" else [])
