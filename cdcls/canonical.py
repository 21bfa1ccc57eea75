"""The settings that have an effect, in the form that is hashed, so that equal trainings get equal keys.

A setting counts unless it has its default or its owner calls it inert. So a new one needs no line here, and leaves
the keys in released study folders as they are. For the same reason a default can never change.
"""

from typing import Any

from cdcls.adapt import settings_in_effect
from cdcls.format1_keys import take_original_settings
from cdcls.schema import Settings, flatten
from cdcls.settings import AFTER_TRAINING, TrialSettings

ARITHMETIC = 1  # raise it when the same settings would give other weights or scores

_NEUTRAL = TrialSettings().dotted()
_WITHOUT_EPOCHS = ("backbone.", "cls.")
_NAMED_BY_ITS_TENSORS = ("backbone.name", "backbone.weights")


def training_settings(settings: TrialSettings) -> dict[str, Any]:
    """The dotted settings that affect the weights."""
    ignored = [*AFTER_TRAINING, "cls.at_test", *_NAMED_BY_ITS_TENSORS]
    ignored += [f"losses.{name}." for name, term in settings.losses.items() if not term.weight]
    ignored += [f"methods.{name}." for name, method in settings.methods.items() if not method.enabled]
    groups = {name: group for name, group in settings if isinstance(group, Settings)}
    inert = {f"{name}.{key}" for name, group in groups.items() for key in group.inert(settings)}
    live = {
        name: value
        for name, value in settings.dotted().items()
        if name not in inert and not name.startswith(tuple(ignored))
    }
    if settings.train.epochs:
        return live
    untrained = {name: value for name, value in live.items() if name.startswith(_WITHOUT_EPOCHS)}
    seeded = untrained.get("cls.init_std") and settings.cls.seed is None
    return untrained | ({"train.seed": settings.train.seed} if seeded else {})


def inert_settings(settings: TrialSettings) -> set[str]:
    """The dotted settings that affect neither the weights nor the scores."""
    live = {*training_settings(settings), *(f"adapt.{name}" for name in settings_in_effect(settings.adapt))}
    if token_form(settings):
        live |= {"cls.init_std", "cls.seed", "train.seed"}
    if settings.train.epochs:  # what switches a part off has an effect
        live |= {f"losses.{name}.weight" for name in settings.losses}
        live |= {f"methods.{name}.enabled" for name in settings.methods}
    always = ("backbone.", "features.", "adapt.options.", "cls.at_test", "train.epochs", "train.precision")
    return {name for name in settings.dotted() if name not in live and not name.startswith(always)}


def training_form(settings: TrialSettings, classes: int) -> dict[str, Any]:
    """What a training's key is the digest of, besides its backbone and its data."""
    live = training_settings(settings)
    form = take_original_settings(live, settings, classes)
    form |= {name: value for name, value in live.items() if name not in _NEUTRAL or value != _NEUTRAL[name]}
    acting = [name for name in settings.methods if f"methods.{name}.class" in live]
    if len(acting) > 1:
        form["order"] = acting
    return form


def token_form(settings: TrialSettings) -> dict[str, Any]:
    """What evaluation does to the trained CLS token."""
    if settings.cls.at_test == "kept":
        return {}
    return {"token_std": settings.cls.init_std, "token_seed": settings.token_seed}


def evaluation_forms(settings: TrialSettings) -> list[dict[str, Any]]:
    """What tells apart the results of trials that share a training."""
    features = settings.features.model_dump(mode="json", exclude_defaults=True)
    return [token_form(settings), settings_in_effect(settings.adapt) | flatten({"features": features})]
