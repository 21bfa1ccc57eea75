"""The mistakes in a study that can be found before any training."""

import logging
import random
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, product
from typing import Any, get_args

from cdcls.adapt import make_head
from cdcls.data import Dataset
from cdcls.errors import InputError, suggest
from cdcls.fewshot import Target
from cdcls.fewshot.evaluation import refuse_neighbours_with_tokens
from cdcls.keys import inert_settings
from cdcls.methods.user import check_user_methods
from cdcls.model import Backbone
from cdcls.model.features import pieces_of
from cdcls.settings import HEADS, TrialSettings
from search.kinds import StudyKind
from search.kinds.requests import tuning_grid
from search.study import Study
from search.study.space import every_value, extremes

log = logging.getLogger(__name__)

_SAMPLED_CORNERS = 500
_OF_THE_SOURCE = (
    *("domains.", "attention.", "registers.", "cls.redraw"),
    *(f"train.{name}" for name in ("objective", "batch_size", "label_smoothing", "augment", "styles")),
)


def check_targets(study: Study, kind: type[StudyKind], targets: dict[str, Target]) -> None:
    parts = {part for target in targets.values() for part in target.pools}
    kind.check_targets(study, parts)
    if study.tune and "select" not in parts:
        raise InputError("tune chooses on selection images, and no target has any. Give one the role split.")
    if study.evaluation.disjoint_groups:  # whether the groups leave enough queries shows only in drawing
        for (name, target), shot in product(targets.items(), study.evaluation.shots):
            try:
                for pool in target.pools.values():
                    pool.episodes(study.evaluation, shot)
            except InputError as error:
                raise InputError(f"targets.{name}: {error}") from None


def settings_to_check(
    study: Study, kind: type[StudyKind], as_exported: dict[str, Any]
) -> Iterator[tuple[str, TrialSettings]]:
    """Enough of the study's possible trials to find what could be wrong with any, each with its key in the file."""
    fixed = kind.fixed_settings(study)
    yield from fixed.items()  # first, so that nothing else is blamed for their faults
    first = next(iter(fixed.values()))
    for name, choices in study.tune.items():
        for value in choices:
            yield f"tune.{name}", first.replace({name: value, "cls.block": 1})
    yield from kind.derived_settings(study, as_exported)


def check_tune(study: Study) -> None:
    """Refuse a head in `tune` that trains a token, because tuning embeds each image only once."""
    heads = {name: choices for name, choices in study.tune.items() if name.startswith("adapt.")}
    corners = [study.trial.model_copy(update={"adapt": adapt}) for adapt in study.adaptations()]
    tuned = [corner for corner in corners if tuning_grid(study, corner)]
    for corner, values in product(tuned, product(*heads.values())):
        chosen = dict(zip(heads, values, strict=True))
        if make_head(corner.replace(chosen).adapt).trains_tokens:
            raise InputError(f"tune: {chosen} would train a token in every episode. Set trial.adapt.cls: fix.")
    if study.tune and len(tuned) < len(corners):
        log.warning(
            "`tune` skips the trials whose head trains a token in every episode. To tune those with adapt.method: "
            "finetune too, give them adapt.cls: fix."
        )


def check_axes(study: Study) -> None:
    """Refuse an axis that no trial would vary: its `when` never holds, or the other settings leave it no effect."""
    for name in study.space:
        meeting = (settings for settings in _some_trials(study, name) if study.searches(name, settings.dotted()))
        if (first := next(meeting, None)) is None:
            if name in study.when:
                raise InputError(
                    f"space.{name}.when asks for {study.when[name]}, which no trial has. Give it values that are "
                    "fixed or listed under `space`, or remove the axis."
                )
        elif all(name in inert_settings(settings) for settings in chain([first], meeting)):
            raise InputError(
                f"space.{name} has no effect in any trial. {_what_it_needs(name, first)}Leave it out with "
                f"--set space.{name}=null, or change the other settings."
            )


def _some_trials(study: Study, name: str) -> Iterator[TrialSettings]:
    """A fixed sample of the space's corners, with the values that the `when` of the axis `name` asks for."""
    choices = {key: extremes(axis) for key, axis in (study.space | study.tune).items()}
    for key, wanted in study.when.get(name, {}).items():
        if key in study.space:
            choices[key] = [value for value in wanted if value in (every_value(study.space[key]) or ())]
    rng = random.Random(0)
    for _ in range(_SAMPLED_CORNERS if all(choices.values()) else 0):
        with suppress(InputError):  # values that are valid one by one, but not together
            yield study.settings_at({key: rng.choice(values) for key, values in choices.items()})


def _what_it_needs(name: str, settings: TrialSettings) -> str:
    """A sentence with another setting of its group that would give the setting `name` an effect, if there is one."""
    group = name.partition(".")[0]
    for key, field in getattr(type(getattr(settings, group)), "model_fields", {}).items():
        for value in HEADS if key == "method" else (field.default, *get_args(field.annotation)):
            with suppress(InputError):
                if name not in inert_settings(settings.replace({f"{group}.{key}": value})):
                    return f"It would have one with {group}.{key}: {value}. "
    return ""


def check_settings(
    settings: TrialSettings, backbone: Backbone, source: Dataset | None, targets: dict[str, Target]
) -> None:
    backbone.check_size(settings.backbone.image_size)
    if settings.cls.block > (depth := backbone.architecture.depth):
        raise InputError(
            f"cls.block is {settings.cls.block}, but {settings.backbone.name} has {depth} blocks. Use 1 to {depth}."
        )
    make_head(settings.adapt)
    pieces_of(settings.features, depth, settings.cls.block)
    refuse_neighbours_with_tokens(settings.features, settings.adapt)
    check_user_methods(settings)
    _check_unlabelled(settings, targets)
    if source is None:
        _check_without_source(settings)
        return
    train, count, classes = settings.train, settings.domains.count, len(source.classes)
    if count != "classes" and count > classes:
        raise InputError(f"domains.count is {count}, but the source has {classes} classes. Use 0 to {classes}.")
    smallest = min(source.class_counts().values())
    if train.objective == "protonet" and (classes < train.way or smallest < train.shot + train.queries):
        raise InputError(
            f"protonet's episodes need {train.way} classes of {train.shot + train.queries} images, but the source has "
            f"{classes} classes, and the smallest has {smallest}. Lower train.way, train.shot or train.queries."
        )
    style_targets = [name for name, target in targets.items() if "select" in target.pools]
    if train.styles and not style_targets:
        raise InputError("train.styles come from selection images, and no target has any. Give one the role split.")
    for name in set(() if train.styles == "targets" else train.styles) - set(style_targets):
        raise InputError(
            f"train.styles: {name!r} is not a target with selection images. {suggest(name, style_targets)}"
        )


def _check_unlabelled(settings: TrialSettings, targets: dict[str, Target]) -> None:
    lacking = [name for name, target in targets.items() if not target.unlabelled]
    if lacking and (settings.features.neighbours or (settings.trains_on_unlabelled and len(lacking) == len(targets))):
        raise InputError(
            f"{lacking[0]} has no unlabelled images, because all of its own are test images. Set "
            f"targets.{lacking[0]}.unlabelled to a folder of others, or give it the role split."
        )


def _check_without_source(settings: TrialSettings) -> None:
    if settings.train.epochs and not settings.trains_on_unlabelled:
        raise InputError(
            "without a source, there is nothing to train on. Set unlabelled.weight above 0, or train.epochs to 0."
        )
    defaults = TrialSettings().replace({"domains.count": 0}).dotted()
    for name, value in settings.dotted().items():
        if settings.train.epochs and name.startswith(_OF_THE_SOURCE) and value != defaults[name]:
            raise InputError(f"{name} is {value!r}, but it acts on the source's images. Add a `source`, or remove it.")
