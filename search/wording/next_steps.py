"""The commands that a study suggests to its user."""

import math
import shlex
from typing import NamedTuple

from search.record import Record, Trial
from search.wording.labels import duration_text


class NextStep(NamedTuple):
    purpose: str  # a sentence that ends in a colon
    command: str


def steps_text(steps: list[NextStep]) -> str:
    return "\n".join(f"{step.purpose}\n  {step.command}" for step in steps)


def folder_text(record: Record) -> str:
    """The study's folder as one word of a command."""
    return shlex.quote(str(record.folder))


def new_folder_text(record: Record, ending: str) -> str:
    """A folder for a command's --out, named after the study."""
    return shlex.quote(f"{record.folder.resolve().name}-{ending}")


def resume_command(record: Record, subcommand: str) -> str:
    return f"cdcls {subcommand} {folder_text(record)} --out {folder_text(record)}"


def budget_step(record: Record, subcommand: str) -> NextStep:
    """How to go on with a study that its budget cut short."""
    budget = record.manifest.study.search.budget or 0
    purpose = f"The budget of {duration_text(budget)} cut this study short. To go on with twice the time:"
    return NextStep(purpose, f"{resume_command(record, subcommand)} --budget {math.ceil(2 * budget / 60)}m")


def export_step(record: Record, trial: Trial) -> NextStep:
    """How to get a trial's model. One that has no final weights is trained again first."""
    folder, model = folder_text(record), new_folder_text(record, f"trial-{trial.number}-model")
    if trial.state == "complete" and record.has_final_weights(trial):
        return NextStep("To export its model:", f"cdcls export {folder} --trial {trial.number} --out {model}")
    reason = "Its weights were not kept" if trial.state == "complete" else "It has no final weights"
    again = new_folder_text(record, f"trial-{trial.number}")
    command = f"cdcls train {folder} --trial {trial.number} --out {again} && cdcls export {again} --out {model}"
    return NextStep(f"{reason}. To train it again and export it:", command)
