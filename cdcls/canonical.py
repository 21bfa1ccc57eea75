"""Settings with everything that has no effect dropped, so that equal work gets an equal name.

These forms are hashed into study folders. A setting added later must be left out at its neutral value.
"""

import hashlib
import json
from typing import Any

from cdcls.settings import AdaptSettings, TrialSettings


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def training_form(settings: TrialSettings, classes: int) -> dict[str, Any]:
    """The settings that affect the weights. The backbone is named by its tensors' digest, elsewhere."""
    cls, train = settings.cls, settings.train
    form: dict[str, Any] = {"image_size": settings.backbone.image_size, "block": cls.block, "init": cls.init}
    if cls.init == "random":
        form["init_std"] = cls.init_std
    if train.epochs == 0:
        return form | ({"seed": train.seed} if form.get("init_std") else {})

    batching = {"batch_size"} if train.objective == "classifier" else {"way", "shot", "queries"}
    common = {"objective", "weight_decay", "epochs", "seed", "precision", "augment", "styles"}
    form |= train.model_dump(mode="json", include=common | batching)
    form["rates"] = {group: float(f"{rate:.12g}") for group, rate in settings.learning_rates().items()}
    if cls.redraw:
        form["redraw_std"] = cls.init_std
    if settings.domains.count:
        form["domains"] = _domain_form(settings, classes)
    form["losses"] = {name: term.model_dump() for name, term in settings.losses.items() if term.weight}
    return form


def _domain_form(settings: TrialSettings, classes: int) -> dict[str, Any]:
    cls, domains, rates = settings.cls, settings.domains, settings.learning_rates()
    form = domains.model_dump(include={"init_std", "assign", "combine"})
    if not domains.assign.startswith("style"):
        form["count"] = "classes" if domains.count == classes else domains.count
    if form.get("count") == 1:
        del form["assign"]
    token_stays_zero = cls.init == "random" and cls.init_std == 0 and not rates["cls"]
    if (rates["cls"] or rates["domains"]) and not token_stays_zero:
        form["orth_weight"] = domains.orth_weight
    return form


def token_form(settings: TrialSettings) -> dict[str, Any]:
    """What evaluation does to the trained CLS token."""
    if settings.cls.at_test == "kept":
        return {}
    return {"token_std": settings.cls.init_std, "token_seed": settings.train.seed}


def adapt_form(adapt: AdaptSettings) -> dict[str, Any]:
    live = {"method"}
    has_head = adapt.method == "finetune" or adapt.trains_tokens
    if has_head or adapt.method == "prototypes":
        live.add("normalize")
    if adapt.trains_tokens or (has_head and adapt.steps and adapt.lr):
        live |= {"steps", "lr"}
    if adapt.trains_tokens:
        live |= {"cls", "cls_lr"} | ({"orth_weight"} if adapt.cls == "decouple" else set())
    return adapt.model_dump(include=live)
