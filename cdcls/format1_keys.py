"""The part of a training's hash that dates from format 1. Changing it would rename every stored training."""

from typing import Any

from cdcls.schema import flatten
from cdcls.settings import TrialSettings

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
