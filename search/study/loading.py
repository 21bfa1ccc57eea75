"""From a study's name and its overrides to a `Study`."""

import json
from collections.abc import Iterable
from functools import reduce
from pathlib import Path

from cdcls.errors import InputError
from cdcls.schema import flatten, nest
from cdcls.settings import TrialSettings
from search.study.layers import Layer, apply_override, is_declared, merge, read_layers, shipped_studies, with_parents
from search.study.schema import Study


def load_study(
    name: str | Layer, overrides: Iterable[str] = (), basis: Study | None = None, as_of_format: int | None = None
) -> Study:
    """Read a study.

    `name` is a file, a shipped study, or what a file would hold. `basis` lends its data and fixed settings.
    """
    shipped = shipped_studies(as_of_format)
    if isinstance(name, str):
        origin, (*inherited, own) = name, read_layers(name, Path.cwd(), shipped)
    else:
        origin, (*inherited, own) = "the study", with_parents(name, "the study", Path.cwd(), shipped)
    _refuse_fixed_axes(own, origin)
    for layer in inherited:
        layer.pop("description", None)  # it describes the other study
    if basis:
        inherited.append(_lent(basis))
        own = {key: value for key, value in own.items() if key not in ("source", "model", "targets")}
    return _build(reduce(merge, [*inherited, own], {}), overrides, origin)


def override(study: Study, overrides: Iterable[str], origin: str) -> Study:
    return _build(json.loads(study.model_dump_json()), overrides, origin)


def _build(tree: Layer, overrides: Iterable[str], origin: str) -> Study:
    tree = reduce(apply_override, overrides, tree)
    space, trial = tree.get("space"), tree.get("trial", {})
    if isinstance(space, dict) and isinstance(trial, dict):
        # Where the backbone is searched, the controls take its first choice and not one that nobody named.
        first = {
            name: axis[0]
            for name, axis in space.items()
            if name.startswith("backbone.") and isinstance(axis, list) and axis
        }
        tree["trial"] = nest(first | flatten(trial))
    return Study.parse(tree, origin)


def _lent(basis: Study) -> Layer:
    keys = {"source", "model", "targets", "trial", "evaluation", "resources", "imports"}
    lucky_token = {"trial": {"cls": {"seed"}}}  # an ablation judges the method, so each seed draws its own
    return basis.model_dump(mode="json", include=keys, exclude=lucky_token)


def _refuse_fixed_axes(layer: Layer, origin: str) -> None:
    defaults = TrialSettings().dotted()
    for key, verb in (("space", "searched"), ("tune", "tuned")):
        if isinstance(layer.get("trial"), dict) and isinstance(layer.get(key), dict):
            for name, value in flatten(layer["trial"]).items():
                if name in layer[key] and not is_declared(name) and value != defaults.get(name):
                    raise InputError(f"{origin}: {name} is both fixed at {value!r} and {verb}. Remove one of the two.")
