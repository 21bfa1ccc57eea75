"""The settings that have an effect, in the form that is hashed, so that alike trials share a key."""

from typing import Any

from cdcls.adapt import settings_in_effect
from cdcls.schema import Settings, flatten
from cdcls.settings import AFTER_TRAINING, TrialSettings

# A setting counts unless it has its default, or its group's `inert` names it. So a new one needs no line here, and
# leaves the keys in released study folders as they are. For the same reason a default can never change. The settings
# that format 1 had count even at their defaults, as the end of this file has it.

ARITHMETIC_VERSION = 1  # raise it when the same settings would give other weights or scores

_DEFAULTS = TrialSettings().dotted()
_WITHOUT_EPOCHS = ("backbone.", "cls.")
_NAMED_BY_ITS_TENSORS = ("backbone.name", "backbone.weights")


def training_settings(settings: TrialSettings) -> dict[str, Any]:
    """The dotted settings that affect the weights."""
    ignored = [*AFTER_TRAINING, "cls.at_test", *_NAMED_BY_ITS_TENSORS]
    ignored += [f"losses.{name}." for name, term in settings.losses.items() if not term.weight]
    ignored += [f"methods.{name}." for name, method in settings.methods.items() if not method.enabled]
    ignored += [f"methods.{name}.unlabelled" for name, method in settings.methods.items() if not method.unlabelled]
    groups = {name: group for name, group in settings if isinstance(group, Settings)}
    inert = {f"{name}.{key}" for name, group in groups.items() for key in group.inert(settings)}
    effective = {
        name: value
        for name, value in settings.dotted().items()
        if name not in inert and not name.startswith(tuple(ignored))
    }
    if settings.train.epochs:
        return effective
    untrained = {name: value for name, value in effective.items() if name.startswith(_WITHOUT_EPOCHS)}
    seeded = untrained.get("cls.init_std") and settings.cls.seed is None
    return untrained | ({"train.seed": settings.train.seed} if seeded else {})


def inert_settings(settings: TrialSettings) -> set[str]:
    """The dotted settings that affect neither the weights nor the scores."""
    effective = {*training_settings(settings), *(f"adapt.{name}" for name in settings_in_effect(settings.adapt))}
    if token_key_fields(settings):
        effective |= {"cls.init_std", "cls.seed", "train.seed"}
    if settings.train.epochs:  # what switches a part off has an effect
        effective |= {f"losses.{name}.weight" for name in settings.losses}
        effective |= {f"methods.{name}.{switch}" for name in settings.methods for switch in ("enabled", "unlabelled")}
    always = ("backbone.", "features.", "adapt.options.", "cls.at_test", "train.epochs", "train.precision")
    return {name for name in settings.dotted() if name not in effective and not name.startswith(always)}


def training_key_fields(settings: TrialSettings, classes: int) -> dict[str, Any]:
    """What a training's key is the digest of, besides its backbone and its data."""
    effective = training_settings(settings)
    fields = take_original_settings(effective, settings, classes)
    fields |= {name: value for name, value in effective.items() if name not in _DEFAULTS or value != _DEFAULTS[name]}
    acting = [name for name in settings.methods if f"methods.{name}.class" in effective]
    if len(acting) > 1:
        fields["order"] = acting
    return fields


def token_key_fields(settings: TrialSettings) -> dict[str, Any]:
    """What evaluation does to the trained CLS token."""
    if settings.cls.at_test == "kept":
        return {}
    return {"token_std": settings.cls.init_std, "token_seed": settings.token_seed}


def evaluation_key_fields(settings: TrialSettings) -> list[dict[str, Any]]:
    """What tells apart the results of trials that share a training."""
    features = settings.features.model_dump(mode="json", exclude_defaults=True)
    return [token_key_fields(settings), settings_in_effect(settings.adapt) | flatten({"features": features})]


# The part of a training's hash that dates from format 1. Changing it would rename every stored training.

# These count even at their defaults, under short keys. The factors of a learning rate count as their product.
_SHORT_KEYS = {
    "backbone.image_size": "image_size",
    **{f"cls.{key}": key for key in ("block", "init")},
    **{f"train.{key}": key for key in ("objective", "weight_decay", "epochs", "seed", "precision", "augment")},
    **{f"train.{key}": key for key in ("styles", "batch_size", "way", "shot", "queries")},
}
_DOMAIN_KEYS = ("count", "init_std", "assign", "combine", "orth_weight")
_IN_THE_RATES = ("train.lr", "train.backbone_lr_scale", "cls.train", "domains.lr_scale", "domains.train")


def take_original_settings(live: dict[str, Any], settings: TrialSettings, classes: int) -> dict[str, Any]:
    """Remove from `live` the settings that format 1 had, and return them in the shape that it hashed."""
    form = {key: live.pop(name) for name, key in _SHORT_KEYS.items() if name in live}
    std, redraw = live.pop("cls.init_std", None), live.pop("cls.redraw", False)
    if settings.cls.init == "random":
        form["init_std"] = std
    if redraw:
        form["redraw_std"] = std
    if not settings.train.epochs:
        return form

    form["rates"] = {group: float(f"{rate:.12g}") for group, rate in settings.learning_rates().items()}
    domains = {key: live.pop(f"domains.{key}") for key in _DOMAIN_KEYS if f"domains.{key}" in live}
    if settings.domains.count:
        form["domains"] = domains | ({"count": "classes"} if domains.get("count") == classes else {})
    form["losses"] = {name: term.model_dump() for name, term in settings.losses.items() if term.weight}
    for name in [*_IN_THE_RATES, *flatten({"losses": form["losses"]})]:
        live.pop(name, None)
    return form
