"""The settings of the controls, which every searched trial is compared with."""

from typing import Any

from cdcls.methods.cd_cls import ClsSettings
from cdcls.schema import flatten
from cdcls.settings import TrialSettings
from search.design.requests import tuning_grid
from search.study import Study

# The baseline's token, and no domain tokens.
WITHOUT_CD_CLS = flatten({"cls": ClsSettings(init="pretrained", train=True).dotted(), "domains": {"count": 0}})


def baseline_settings(settings: TrialSettings) -> TrialSettings:
    return settings.with_default_methods().replace(WITHOUT_CD_CLS)


def controls(
    study: Study, as_exported: dict[str, Any] | None = None, *, proxy: bool = False
) -> dict[str, TrialSettings]:
    """Each control's settings, by name. The baseline comes first, because other trials wait for its clusters."""
    fixed = study.searched_trial if proxy else study.trial
    if study.model:
        stock = fixed.replace({"adapt.method": "prototypes", "adapt.normalize": "none"})
        named, untrained = {"prototypes": stock}, fixed
        export = study.trial.replace(as_exported or {}).replace(study.search.proxy if proxy else {})
        if as_exported and export != stock:
            named = {"export": export} | named
    else:
        baseline = baseline_settings(fixed)
        untrained = baseline.replace({"train.epochs": 0})
        named = {"baseline": baseline, "paper": fixed.with_default_methods(), "untrained": untrained}
    if tuning_grid(study, untrained):
        named["tuned"] = untrained
    return named
