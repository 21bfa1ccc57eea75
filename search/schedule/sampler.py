"""Which trials a search starts, and which it stops early."""

import json
import warnings
from collections.abc import Iterator
from itertools import islice, product
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from cdcls.errors import InputError
from cdcls.settings import TrialSettings
from search.kinds.requests import identity, searched_values, tuning_grid
from search.record import Record, Trial
from search.record.ranking import trials_of_kind
from search.study import Axis, Range
from search.study.space import contains, every_value, rounded, size

# Optuna's next suggestion. Its study is rebuilt from the record each time, so a resume changes nothing.

_FIRST_TRIALS = 10  # that TPE and GP draw at random, before they use the scores
_GUIDED_TRIES, _RANDOM_TRIES, _LARGEST_WALK = 10, 200, 200_000
_STATES = {
    "complete": TrialState.COMPLETE,
    "pruned": TrialState.PRUNED,
    "failed": TrialState.FAIL,
    "dropped": TrialState.FAIL,
}

optuna.logging.set_verbosity(optuna.logging.ERROR)


class Sampler:
    """Suggests the settings of a search's next trial, from the scores in its record."""

    def __init__(self, record: Record) -> None:
        self.record, self.space = record, record.manifest.study.space
        self.distributions = {name: _distribution(axis) for name, axis in self.space.items()}
        self._ended: dict[int, FrozenTrial] = {}
        self._walk = self._grid()

    def suggest(self) -> TrialSettings | None:
        """Settings that no trial has had in effect, or None if the space holds no more."""
        manifest = self.record.manifest
        tried = {trial.identity: trial for trial in self.record.trials}
        if manifest.study.search.sampler != "grid" and self.space:
            with warnings.catch_warnings(action="ignore"):
                study, rng = self.optuna_study(), np.random.default_rng(self._seed())
                for attempt in range(_GUIDED_TRIES + _RANDOM_TRIES):
                    if attempt < _GUIDED_TRIES and (kept := self._kept_defaults(rng)):
                        study.enqueue_trial(kept)
                    if attempt == _GUIDED_TRIES:
                        study.sampler = optuna.samplers.RandomSampler(self._seed())
                    asked = study.ask(self.distributions)
                    settings = self._settings(
                        {name: self._decoded(name, value) for name, value in asked.params.items()}
                    )
                    twin = settings and tried.get(self._identity(settings))
                    if settings and not twin:
                        return settings
                    if twin and twin.state == "complete":  # a repeat is answered from the record
                        study.tell(asked, twin.score)
                    else:
                        study.tell(asked, state=TrialState.FAIL)
        return next((settings for settings in self._walk if self._identity(settings) not in tried), None)

    def optuna_study(self) -> optuna.Study:
        study = optuna.create_study(direction="maximize", sampler=self._sampler())
        trials = [self._frozen(trial) for trial in trials_of_kind(self.record, "search")]
        if self.record.manifest.study.search.sampler == "gp":
            trials = self._for_gp(trials)
        study.add_trials(trials)
        return study

    def _for_gp(self, trials: list[FrozenTrial]) -> list[FrozenTrial]:
        """The trials in the only form that Optuna's GP learns from: complete, and with a value on every axis.

        A pruned trial counts as the worst so far. An axis without effect in a trial gets a random value, as any value
        would have given that score. A trial that lies outside the space as it is now is left out.
        """
        worst, whole = min((trial.value for trial in trials if trial.value is not None), default=0.0), []
        for frozen in trials:
            trial = self.record.trials[frozen.user_attrs["trial"]]
            in_effect = searched_values(self.record.manifest.study, trial.settings, trial.tune)
            if frozen.state != TrialState.FAIL and in_effect.keys() == frozen.params.keys():
                anywhere = optuna.create_study(sampler=optuna.samplers.RandomSampler(trial.number))
                params = anywhere.ask(self.distributions).params | frozen.params
                state = TrialState.RUNNING if trial.unfinished else TrialState.COMPLETE
                value = worst if frozen.state == TrialState.PRUNED else frozen.value
                whole.append(
                    optuna.create_trial(state=state, value=value, params=params, distributions=self.distributions)
                )
        return whole

    def stored_study(self, storage: str | None) -> optuna.Study:
        """A copy of the Optuna study in a storage, for people to look at. It replaces only its own earlier copy."""
        manifest = self.record.manifest
        name = f"{manifest.name}-{manifest.id[:8]}"
        if storage and name in optuna.get_all_study_names(storage):
            optuna.delete_study(study_name=name, storage=storage)
        study = optuna.create_study(storage=storage, study_name=name, direction="maximize")
        study.add_trials(self._frozen(trial) for trial in trials_of_kind(self.record, "search"))
        return study

    def _identity(self, settings: TrialSettings) -> str:
        return identity(self.record.manifest, settings, tuning_grid(self.record.manifest.study, settings))

    def _kept_defaults(self, rng: np.random.Generator) -> dict[str, Any]:
        """The axes that stay at their defaults in this trial.

        Were every axis drawn each time, one that is mostly harmful (`cls.block`) would hide the others' effects.
        """
        study = self.record.manifest.study
        first = len(trials_of_kind(self.record, "search")) < _FIRST_TRIALS
        if not first or study.search.start == "uniform" or study.search.sampler == "random":
            return {}
        return {name: value for name, value in self._encoded(study.trial.dotted()).items() if rng.random() < 0.5}

    def _seed(self) -> int:
        entropy = [self.record.manifest.study.search.seed, len(trials_of_kind(self.record, "search"))]
        return int(np.random.SeedSequence(entropy).generate_state(1)[0])

    def _sampler(self) -> optuna.samplers.BaseSampler:
        match self.record.manifest.study.search.sampler:
            case "tpe":
                return optuna.samplers.TPESampler(
                    n_startup_trials=_FIRST_TRIALS, seed=self._seed(), multivariate=True, group=True, constant_liar=True
                )
            case "gp":
                return optuna.samplers.GPSampler(n_startup_trials=_FIRST_TRIALS, seed=self._seed())
            case _:
                return optuna.samplers.RandomSampler(self._seed())

    def _frozen(self, trial: Trial) -> FrozenTrial:
        if trial.number in self._ended:
            return self._ended[trial.number]
        # Not from its `params`, which lack the axes that were added after it.
        params = self._encoded(searched_values(self.record.manifest.study, trial.settings, trial.tune))
        diverged = trial.state == "failed" and trial.cause == "diverged"
        frozen = optuna.create_trial(
            # TPE ignores a failed trial, and ranks a pruned one without scores below all others.
            state=TrialState.PRUNED if diverged else _STATES.get(trial.state, TrialState.RUNNING),
            value=trial.score if trial.state == "complete" else None,
            params=params,
            distributions={name: self.distributions[name] for name in params},
            intermediate_values=trial.scores if trial.state in ("pruned", "complete") else {},
            user_attrs={"trial": trial.number},
        )
        if not trial.unfinished:
            self._ended[trial.number] = frozen
        return frozen

    def _encoded(self, values: dict[str, Any]) -> dict[str, Any]:
        """The values that lie in the space, as Optuna's parameters."""
        return {
            name: values[name] if isinstance(axis, Range) else _choice(values[name])
            for name, axis in self.space.items()
            if name in values and contains(axis, values[name])
        }

    def _decoded(self, name: str, value: Any) -> Any:
        axis = self.space[name]
        if not isinstance(axis, Range):
            return next(choice for choice in axis if _choice(choice) == value)
        if axis.step:
            return rounded(value)
        # Four digits lose nothing on a wide range, and fit MLflow's columns, which would hide the exponent.
        wide = isinstance(value, float) and axis.high - axis.low > abs(value) / 10
        return min(max(float(f"{value:.4g}"), axis.low), axis.high) if wide else value

    def _grid(self) -> Iterator[TrialSettings]:
        """Every point of a finite space: the grid sampler, and the proof that nothing is left for the others."""
        if size(self.space) < float("inf"):
            axes = (every_value(axis)[:_LARGEST_WALK] for axis in self.space.values())
            for values in islice(product(*axes), _LARGEST_WALK):
                if settings := self._settings(dict(zip(self.space, values, strict=True))):
                    yield settings

    def _settings(self, params: dict[str, Any]) -> TrialSettings | None:
        """The trial settings for some values, or None if they are valid one by one but not together."""
        try:
            return self.record.manifest.study.settings_at(params)
        except InputError:
            return None


def _choice(value: Any) -> Any:
    """A value in a form that Optuna takes as a choice. It takes no list."""
    return json.dumps(value) if isinstance(value, list) else value


def _distribution(axis: Axis) -> BaseDistribution:
    if not isinstance(axis, Range):
        return CategoricalDistribution([_choice(value) for value in axis])
    if isinstance(axis.low, int):
        return IntDistribution(axis.low, int(axis.high), log=axis.log, step=int(axis.step or 1))
    return FloatDistribution(axis.low, axis.high, log=axis.log, step=axis.step)


# Asynchronous successive halving (ASHA), as a function of the record: there is no state to lose.


def should_prune(trial: Trial, score: float, trials: list[Trial], rungs: list[int], reduction: int) -> bool:
    """Whether `score`, at the trial's latest epoch, is outside the top share of those that got there before."""
    epoch = len(trial.curve)
    if trial.kind != "search" or epoch not in rungs:
        return False
    rivals = [other for other in trials if other.kind == "search" and other is not trial and len(other.curve) >= epoch]
    scores = [point.score for point in (rival.curve[epoch - 1] for rival in rivals) if point.score is not None]
    return bool(scores) and bool(score < np.percentile(scores, (1 - 1 / reduction) * 100))
