"""Hashes that tell when two trials would train the same weights, or get the same score."""

from typing import Any

from cdcls.digests import digest
from cdcls.effective_settings import evaluation_key_fields, training_key_fields
from cdcls.settings import TrialSettings
from search.record import Manifest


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
