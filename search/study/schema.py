"""The keys of a study file. The docstrings are the source of docs/reference/settings.md."""

import math
import os
import re
from collections.abc import Iterator
from itertools import chain, product
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import Field, ValidationInfo, field_validator, model_validator

from cdcls.bucket import address_of
from cdcls.data import DataSpec
from cdcls.data.spec import UnlabelledSpec
from cdcls.errors import first_few, suggest
from cdcls.schema import Settings, flatten
from cdcls.settings import AFTER_TRAINING, AdaptSettings, EvaluationSettings, Role, Seed, TrialSettings
from search.study.space import Axis, Condition, extremes, read_axis, size

MOST_COMBINATIONS = 2000
_EARLIEST_RUNG = 3  # before it, the best learning rates are still behind those that hardly train (docs/figures.md)
_SECONDS = {
    **dict.fromkeys(["d", "day", "days"], 86400),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1),
}
_CHECKED_TOGETHER = ("backbone.", *AFTER_TRAINING)

Arm: TypeAlias = dict[str, Any]  # dotted settings, and optionally `against`: the arm to compare with


class TargetSpec(DataSpec):
    role: Role = "split"
    """`split`: half of each class selects and the other half tests. `select` or `test`: all images do that.
    `both`: all do both, which is the authors' protocol and flatters the winner."""
    unlabelled: str | None = Field(None, min_length=1)
    """Any folder of images, for `features.neighbours` and `unlabelled.*`. The default is the selection images, without
    their labels. Test images and their groups are left out of it."""

    @property
    def unlabelled_spec(self) -> UnlabelledSpec | None:
        return UnlabelledSpec.like(self, self.unlabelled) if self.unlabelled else None


class SearchSettings(Settings):
    trials: int = Field(50, ge=0, le=100_000)
    """How many configurations to try, apart from controls and confirmations. Raise it to extend a search."""
    sampler: Literal["tpe", "gp", "random", "grid"] = "tpe"
    """How Optuna chooses them. `grid` needs lists and integer ranges."""
    first: tuple[dict[str, Any], ...] = ()
    """Points to try before the sampler's own, also when `trials` is used up. Each sets some axes; the others keep
    their fixed or default values."""
    start: Literal["defaults", "uniform"] = "defaults"
    """How `tpe` and `gp` draw their first ten trials. With `defaults`, each axis keeps its default half the time."""
    early_stopping: Literal["asha", "none"] = "asha"
    """`asha` stops a trial that is not among the best at a rung."""
    first_rung: Annotated[int, Field(ge=1)] | Literal["auto"] = "auto"
    """The first epoch at which a trial can be stopped; `auto` is a 27th of the full training, also under a proxy, but
    not before epoch 3 or within the warm-up."""
    reduction: int = Field(3, ge=2)
    """Each rung is this many times as late as the last, and about one in so many trials passes it."""
    rung_images: int = Field(100, ge=2)
    """Rungs are scored on a fixed subset of at most so many selection images per class."""
    score_every: int = Field(0, ge=0)
    """Also score every training after each so many epochs, for its curve alone. 0 does not."""
    seed: Seed = 0
    """The sampler's seed."""
    budget: Annotated[float, Field(gt=0)] | None = None
    """The wall-clock time in which the whole study ends with a verdict, summed over its launches: seconds, `8h` or
    `HH:MM:SS`. `trials` and `max_seeds` remain upper limits. Raise it to extend the study."""
    proxy: dict[str, Any] = {}
    """Dotted trial settings that make the search cheaper, such as `train.epochs` or `backbone.image_size`. Finalists
    and controls are confirmed without them, and only those scores choose the winner."""
    time: Annotated[float, Field(gt=0)] | None = None
    """Stop each launch after so long: seconds, `90m`, `1d12h` or `HH:MM:SS`. The same command goes on."""
    trial_time: Annotated[float, Field(gt=0)] | None = None
    """A trial that works for longer fails, and its worker is replaced. Its test has as long again."""

    @property
    def planned_trials(self) -> int:
        """The points of `first` are all tried, even if they are more than `trials`."""
        return max(self.trials, len(self.first))

    @field_validator("proxy", mode="before")
    @classmethod
    def _read_proxy(cls, value: Any) -> Any:
        return flatten(value) if isinstance(value, dict) else value

    @field_validator("budget", "time", "trial_time", mode="before")
    @classmethod
    def _read_duration(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        if clock := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", value):
            value = "{}d{}h{}m{}s".format(*clock.groups("0"))
        parts = re.findall(r"(\d+(?:\.\d+)?) ?([a-z]*) ?", value)
        is_whole = parts and "".join(chain(*parts)) == value.replace(" ", "")
        if is_whole and all(unit in _SECONDS or (len(parts) == 1 and not unit) for _, unit in parts):
            return sum(float(number) * _SECONDS.get(unit, 1) for number, unit in parts)
        raise ValueError(
            f"{value!r} is no duration. Write seconds, HH:MM:SS, or each number with d, h, m or s, as in 1h30m."
        )


class ConfirmSettings(Settings):
    finalists: int = Field(2, ge=0)
    """How many of the best trials are trained again, with the controls. 0 tests the best trial as it is."""
    seeds: int = Field(3, ge=1, le=100)
    """Fresh seeds for each of them."""
    max_seeds: Annotated[int, Field(ge=1, le=100)] | None = None
    """Add seeds, up to so many, where the spread between seeds keeps a comparison of the winner undecided."""

    @property
    def most_seeds(self) -> int:
        return max(self.seeds, self.max_seeds or 0)


class Resources(Settings):
    gpus: Annotated[float, Field(ge=0)] | Literal["auto"] = "auto"
    """Per trial; a fraction shares a GPU. `auto` is 1 if the cluster has any, and else 0."""
    cpus: Annotated[float, Field(gt=0)] | Literal["auto"] = "auto"
    """Per trial. `auto` divides a node's cores among its GPUs' trials, or without GPUs takes half, up to 8."""
    max_concurrent: Annotated[int, Field(ge=1)] | None = None
    """The most trials at a time. The default is as many as fit."""
    autoscale: bool | Literal["auto"] = "auto"
    """Wait for nodes that the cluster does not have yet. `auto` detects clusters started by `ray up`."""

    @field_validator("gpus")
    @classmethod
    def _check_gpus(cls, gpus: float | str) -> float | str:
        if isinstance(gpus, float) and (gpus > 1 or 0 < gpus < 0.01):
            raise ValueError(f"{gpus:g} is not a share of one GPU, and a trial uses only one. Give 0, or 0.01 to 1.")
        return gpus


class Study(Settings):
    description: str = ""
    """One line, shown by `cdcls spaces` and in MLflow."""
    kind: str | None = None
    """Such as `train`. By default a study with `arms` is an `ablation`, and any other a `search`."""
    source: DataSpec | None = None
    """The dataset to train on. A study that trains on unlabelled images needs none."""
    model: str | None = None
    """In place of a source: an export or a backbone, of which only `features.*` and `adapt.*` vary."""
    targets: dict[str, TargetSpec] = Field(min_length=1)
    """Name → the dataset to evaluate on."""
    trial: TrialSettings = TrialSettings()
    """Settings that are fixed for every trial."""
    evaluation: EvaluationSettings = EvaluationSettings()
    space: dict[str, Axis] = {}
    """Dotted setting → a list of choices, or `{low, high, log, step}`."""
    when: dict[str, Condition] = {}
    """Axis → dotted setting → the values under which that axis is searched. Write it inside the axis, as
    `{low, high, when}` or `{choices, when}`."""
    tune: dict[str, list[Any]] = {}
    """`features.*` or `adapt.*` → a list of choices. Every training is scored with each combination, and keeps its
    best."""
    search: SearchSettings = SearchSettings()
    confirm: ConfirmSettings = ConfirmSettings()
    arms: dict[str, Arm] = {}
    """For an ablation: name → dotted settings. Each is compared with the first, or with its `against`."""
    seeds: int = Field(3, ge=1, le=100)
    """How many seeds each arm is trained with, counted up from `train.seed`. An ablation has at most 10,000 trials."""
    max_seeds: Annotated[int, Field(ge=1, le=100)] | None = None
    """Add seeds, up to so many, to the arms whose spread between seeds keeps a comparison undecided."""
    test: bool = False
    """For `cdcls train`: score the trial on the test images too."""
    clusters: tuple[Annotated[int, Field(ge=0)], ...] | None = None
    """For `cdcls train`: each source class's domain, in place of k-means. `--trial` sets it."""
    chosen_by: tuple[str, ...] = ()
    """Studies or exports that these settings were taken from. The images that chose them are kept out of the test.
    `--from` and `--trial` set it."""
    published: dict[str, dict[int, float]] = {}
    """Arm → shot → the paper's mean accuracy, to be shown beside ours."""
    keep: Literal["all", "best"] = "all"
    """Whose weights stay when the study has finished: those of the controls, arms, confirmations and leading trials, or
    the winner's alone."""
    notify: str | None = Field(None, exclude=True)
    """A shell command to run when the study has finished or failed, with `status --json` on its standard input. It is
    never stored, so a study's folder cannot bring one."""
    resources: Resources = Resources()
    imports: tuple[str, ...] = ()
    """Folders with the modules of your own methods, loss terms and heads. The default is the study file's."""

    @model_validator(mode="before")
    @classmethod
    def _take_conditions(cls, given: Any) -> Any:
        """Move each `when` out of its axis, which leaves a plain list or range."""
        if not isinstance(given, dict) or not isinstance(given.get("space"), dict):
            return given
        space, when = {}, given.get("when", {})
        if not isinstance(when, dict):
            raise ValueError(f"when is {when!r}. Write it inside an axis of `space`.")
        for name, axis in given["space"].items():
            if isinstance(axis, dict) and "when" in axis:
                when = when | {name: axis["when"]}
                axis = {key: value for key, value in axis.items() if key != "when"}
            space[name] = axis["choices"] if isinstance(axis, dict) and axis.keys() == {"choices"} else axis
        return given | {"space": space, "when": when}

    @field_validator("when", mode="before")
    @classmethod
    def _read_conditions(cls, when: Any, info: ValidationInfo) -> Any:
        read: dict[str, Condition] = {}
        for name in (name for name in info.data.get("space", {}) if name in when):
            if not isinstance(when[name], dict):
                raise ValueError(
                    f"space.{name}.when is {when[name]!r}. Give settings and their values, as in "
                    f"{{cls.init: [random]}}."
                )
            read[name] = {}
            for key, values in flatten(when[name]).items():
                if key in when and key not in read.keys() - {name}:
                    raise ValueError(f"{name} depends on {key}, which has a `when` too. List {key} before it.")
                listed = values if isinstance(values, list) else [values]
                read[name][key] = extremes(read_axis(key, listed, info.data["trial"], f"space.{name}.when"))
        return read

    @field_validator("space", "tune", mode="before")
    @classmethod
    def _read_space(cls, space: Any, info: ValidationInfo) -> Any:
        if "trial" not in info.data:
            return {}
        if not isinstance(space, dict):
            return space
        return {name: read_axis(name, given, info.data["trial"], str(info.field_name)) for name, given in space.items()}

    @model_validator(mode="after")
    def _check(self) -> Self:
        trains = any(settings.train.epochs for settings in self._variants("train.epochs"))
        needs_source = trains and not self.trains_on_unlabelled
        if (self.source and self.model) or (needs_source and not self.source and not self.model):
            raise ValueError(
                "give either `source` (a dataset to train on) or `model` (a trained one). To train on unlabelled "
                "images alone, give neither, and set trial.unlabelled.weight: 1."
            )
        if self.arms and self.space:
            raise ValueError("a study has `space` (a search) or `arms` (an ablation). Remove one of them.")
        for name, arm in self.arms.items():
            self.arm_settings(name)
            if "against" in arm and (other := str(arm["against"])) not in self.arms.keys() - {name}:
                raise ValueError(f"arms.{name}.against: no other arm is {other!r}. {suggest(other, self.arms)}")
        varied = [*self.space, *self.set_by_arms()]
        if self.model and (odd := [name for name in varied if not name.startswith(AFTER_TRAINING)]):
            raise ValueError(f"{odd[0]} cannot vary: a study with `model` trains nothing. Vary features.* or adapt.*.")
        for name in self.tune:
            if not name.startswith(AFTER_TRAINING):
                raise ValueError(f"tune.{name}: only features.* and adapt.* need no training. Move it to `space`.")
            if name in self.space:
                raise ValueError(f"{name} is both searched and tuned. Remove it from `space` or from `tune`.")
        if (count := size(self.tune)) > MOST_COMBINATIONS:
            raise ValueError(f"tune has {count:,} combinations. Keep at most {MOST_COMBINATIONS:,}.")
        shaping = {name: extremes(axis) for name, axis in self.space.items() if name.startswith(_CHECKED_TOGETHER)}
        if (count := size(shaping)) > 10 * MOST_COMBINATIONS:
            raise ValueError(
                f"space lists {count:,} combinations of {first_few(shaping)}, and at most {10 * MOST_COMBINATIONS:,} "
                "are allowed. Shorten these lists, or give ranges in their place."
            )
        for point in self.first_points():
            if odd := [name for name in point if name not in self.space]:
                raise ValueError(f"search.first sets {odd[0]}, which is no axis. Add it to `space`, or remove it.")
            self.trial.replace(point, "search.first")
        self._check_proxy()
        if "train.epochs" in self.space and self.search.early_stopping != "none":
            raise ValueError("rungs cannot compare trials whose train.epochs differ. Set search.early_stopping: none.")
        if self.search.sampler == "grid" and math.isinf(size(self.space)):
            raise ValueError(
                "the grid sampler needs a finite `space`. Give each continuous range a `step`, or list its values."
            )
        return self

    def _check_proxy(self) -> None:
        for name in self.search.proxy:
            if name in self.space or name in self.tune or name == "train.seed":
                raise ValueError(f"search.proxy sets {name}, which the search varies itself. Remove one of the two.")
        if self.searched_trial != self.trial and not self.confirm.finalists:
            raise ValueError("search.proxy needs confirmation at full size. Set confirm.finalists to 1 or more.")

    @property
    def most_seeds(self) -> int:
        return max(self.seeds, self.max_seeds or 0)

    @property
    def trains_on_unlabelled(self) -> bool:
        return any(settings.trains_on_unlabelled for settings in self._variants("unlabelled.weight", "methods."))

    @property
    def uses_unlabelled(self) -> bool:
        """Whether any trial may use unlabelled images, which is another protocol than the paper's."""
        return self.trains_on_unlabelled or any(each.uses_unlabelled for each in self._variants("features.neighbours"))

    def _variants(self, *names: str) -> Iterator[TrialSettings]:
        """The fixed settings, each arm's, and the fixed ones at each end of the axes that start with these names."""
        yield self.trial
        yield from map(self.arm_settings, self.arms)
        for name, axis in (self.space | self.tune).items():
            yield from (self.trial.replace({name: value}) for value in extremes(axis) if name.startswith(names))

    @property
    def searched_trial(self) -> TrialSettings:
        """The fixed settings under the proxy, if there is one."""
        return self.trial.replace(self.search.proxy, "search.proxy") if self.search.proxy else self.trial

    def first_points(self) -> list[dict[str, Any]]:
        return [flatten(point) for point in self.search.first]

    def searches(self, name: str, values: dict[str, Any]) -> bool:
        """Whether an axis's `when` holds for these dotted settings."""
        return all(values.get(key) in allowed for key, allowed in self.when.get(name, {}).items())

    def settings_at(self, point: dict[str, Any]) -> TrialSettings:
        """The trial settings for a value of each axis. An axis whose `when` does not hold keeps its fixed value."""
        values = self.searched_trial.dotted() | {name: value for name, value in point.items() if name not in self.when}
        for name in self.when:
            if self.searches(name, values):
                values[name] = point[name]
        return self.trial.replace(values)

    def arm_values(self, name: str) -> dict[str, Any]:
        return {key: value for key, value in self.arms[name].items() if key != "against"}

    def set_by_arms(self) -> list[str]:
        """The dotted settings that any arm sets."""
        return list(dict.fromkeys(name for arm in self.arms for name in self.arm_values(arm)))

    def arm_settings(self, name: str) -> TrialSettings:
        return self.trial.replace(self.arm_values(name), f"arms.{name}")

    def pairs(self) -> list[tuple[str, str]]:
        """Each arm but the first, with the arm that it is compared with."""
        reference, *others = self.arms
        return [(name, str(self.arms[name].get("against", reference))) for name in others]

    def adaptations(self) -> list[AdaptSettings]:
        """`adapt.*` at each corner of the space."""
        axes = {name: extremes(axis) for name, axis in self.space.items() if name.startswith("adapt.")}
        return [self.trial.replace(dict(zip(axes, values, strict=True))).adapt for values in product(*axes.values())]

    def rungs(self) -> list[int]:
        """The epochs at which a search trial can be stopped. One in the last third would save too little."""
        search, epochs = self.search, self.searched_trial.train.epochs
        if search.first_rung == "auto":
            rung = max(_EARLIEST_RUNG, math.ceil(self.trial.train.epochs / 27), self.longest_warmup() + 1)
        else:
            rung = search.first_rung
        rungs: list[int] = []
        while search.early_stopping == "asha" and rung < epochs:
            if 3 * rung <= 2 * epochs or rung == search.first_rung:
                rungs.append(rung)
            rung *= search.reduction
        return rungs

    def longest_warmup(self) -> int:
        """The most warm-up epochs that a searched trial can have."""
        axis = self.space.get("train.warmup_epochs", [self.searched_trial.train.warmup_epochs])
        return int(max(extremes(axis)))

    def without_variation(self, **changes: Any) -> Self:
        """The study without its space and its arms, for a single training."""
        search = self.search.model_copy(update={"sampler": "tpe", "first": (), "proxy": {}, "budget": None})
        return self.updated(kind=None, space={}, arms={}, search=search, **changes)

    def taken_from(self, folder: Path) -> Self:
        """The study, with a note that the study in this folder chose its settings."""
        return self.updated(chosen_by=[address_of(os.path.abspath(folder))])

    def updated(self, **changes: Any) -> Self:
        """A copy with some keys changed. Those never given stay unset, so that a `model` can still fill them."""
        return self.parse(self.model_dump(mode="json", exclude_unset=True) | {"notify": self.notify} | changes)
