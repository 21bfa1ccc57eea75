"""What to run next."""

import math
import shlex
from typing import NamedTuple

from search.labels import folder_text, new_folder_text
from search.record import Record, Trial, ranking
from search.record.manifest import BudgetCuts
from search.results.explanations import seeds_to_settle
from search.results.outcome import Outcome
from search.study.space import size


class NextStep(NamedTuple):
    purpose: str
    command: str


def next_steps(outcome: Outcome) -> list[NextStep]:
    record, manifest, folder = outcome.record, outcome.record.manifest, folder_text(outcome.record)
    resume = f"cdcls {outcome.kind.command} {folder} --out {folder}"
    if manifest.state == "running":
        return [NextStep("see how far the study has got", f"cdcls status {folder}")]
    if manifest.state == "interrupted":
        return [NextStep("go on with the interrupted study", resume)]
    if manifest.state == "failed":
        return [NextStep("go on, once the cause of the failure is fixed", resume)]

    steps = []
    if best := outcome.best_model:
        study = shlex.quote(outcome.better_study) if outcome.better_study else folder
        steps.append(NextStep("save the best model", f"cdcls export {study} --out {new_folder_text(record, 'model')}"))
        if not best.accuracies and manifest.has("test"):
            option = "" if outcome.kind.needs_verdict else " --test"
            steps.append(NextStep("score it on the test images", resume + option))
    if manifest.cuts != BudgetCuts():
        minutes = math.ceil(2 * (manifest.study.search.budget or 0) / 60)
        steps.append(NextStep("go on with twice the budget", f"{resume} --budget {minutes}m"))
    if outcome.kind.trial_kind == "search":
        steps += _search_steps(outcome, resume)
    elif manifest.study.arms and (seeds := _seeds_to_add(outcome)):
        steps.append(NextStep("add seeds that may settle a comparison", f"{resume} --set seeds={seeds}"))
    return [*steps, NextStep("browse the trials in MLflow", f"cdcls ui {folder}")]


def _search_steps(outcome: Outcome, resume: str) -> list[NextStep]:
    record, study, steps = outcome.record, outcome.record.manifest.study, []
    searched, trials = ranking.trials_of_kind(record, "search"), study.search.planned_trials
    if ranking.ranked(searched) and size(study.space) > 1:
        command = f"cdcls ablate --from {folder_text(record)} --axes --out {new_folder_text(record, 'axes')}"
        steps.append(NextStep("measure what each axis does", command))
    if trials <= len(searched) and trials < size(study.space):
        steps.append(NextStep("search on", f"{resume} --set search.trials={2 * trials}"))
    return steps


def _seeds_to_add(outcome: Outcome) -> int | None:
    """The fewest seeds for an ablation's arms that may settle a comparison that is open, or has no verdict."""
    seeds = max((len(group.seeds) for group in outcome.groups.values()), default=0)
    needed = [seeds_to_settle(each, seeds) for each in outcome.overall if each.is_open]
    needed += [seeds + 2 for each in outcome.overall if each.reason and "seed" in each.reason]
    return min(filter(None, needed), default=None)


def export_step(record: Record, trial: Trial) -> NextStep:
    """How to get a trial's model. One that has no final weights is trained again first."""
    folder, model = folder_text(record), new_folder_text(record, f"trial-{trial.number}-model")
    if trial.state == "complete" and record.has_final_weights(trial):
        return NextStep("To export its model:", f"cdcls export {folder} --trial {trial.number} --out {model}")
    reason = "Its weights were not kept" if trial.state == "complete" else "It has no final weights"
    again = new_folder_text(record, f"trial-{trial.number}")
    command = f"cdcls train {folder} --trial {trial.number} --out {again} && cdcls export {again} --out {model}"
    return NextStep(f"{reason}. To train it again and export it:", command)
