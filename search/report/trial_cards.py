"""What the page says of a trial that is pointed at or chosen."""

import json
from typing import Any

from search.kinds import kind_of
from search.record import Record, Trial
from search.report.curves import CURVES, rounded_values
from search.wording.labels import params_text, score_text
from search.wording.next_steps import export_step
from search.wording.trial_history import histories


def trial_cards(record: Record) -> dict[str, Any]:
    """The study's fixed settings, and a card for each trial with the settings in which it differs."""
    fixed, told = record.manifest.study.trial.dotted(), histories(record, kind_of(record).current_verdict())
    cards = []
    for trial in record.trials:
        own = {name: value for name, value in trial.settings.dotted().items() if name not in trial.untuned}
        differing = {name: value for name, value in own.items() if name in trial.params or value != fixed.get(name)}
        curves = {label: curve_of(trial) for label, curve_of in CURVES.items()}
        cards.append(
            {
                "title": _title(trial),
                "hint": [_standing(trial), params_text(trial.params)],
                "fate": told[trial.number],
                "settings": _pairs(differing),
                "curves": [[label, list(curve), rounded_values(curve)] for label, curve in curves.items()],
                "step": export_step(record, trial) if trial.kind != "lost" else None,
            }
        )
    return {"fixed": _pairs(fixed), "cards": cards}


def _title(trial: Trial) -> str:
    if trial.kind == "search":
        return f"Trial {trial.number}"
    seed = "" if trial.kind == "control" else f", seed {trial.settings.train.seed}"
    return f"Trial {trial.number}: {trial.name}{seed}"


def _standing(trial: Trial) -> str:
    state = "unfinished" if trial.unfinished else trial.state
    if trial.score is None:
        return state
    return f"{state}, {score_text(trial.score)} at epoch {max(trial.scores)}"


def _pairs(settings: dict[str, Any]) -> list[list[str]]:
    """Each setting's name and value. Unlike in the tables, numbers keep all their digits."""
    return [[name, value if isinstance(value, str) else json.dumps(value)] for name, value in settings.items()]
