"""`cdcls status`, as JSON, as text and as a data frame, with the commands to run next."""

import math
import re
import shlex
import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from cdcls.cli.console import printable, text_table
from cdcls.data.episodes import Accuracy
from cdcls.errors import counted
from search.labels import folder_text
from search.record import Record, Trial, ranking
from search.record.manifest import BudgetCuts
from search.results import tables
from search.results.answer import answer, answer_text, details
from search.results.cautions import cautions
from search.results.explanations import seeds_to_settle
from search.results.outcome import Model, Outcome, columns_of, outcome_of
from search.study.space import size

if TYPE_CHECKING:
    import pandas as pd

_WIDTH, _LINES = 120, 35
_LEADERS = 3  # searched trials that the short form shows


def status_of(record: Record) -> dict[str, Any]:
    manifest, outcome = record.manifest, outcome_of(record)
    best = outcome.best_model
    return {
        "state": manifest.state,
        "kind": manifest.kind,
        "best": best and best.trial.number,
        "best_model": best and _model(best) | {"comparisons": [each.model_dump() for each in outcome.against_rivals]},
        "best_by_target": {target: model.trial.number for target, model in outcome.by_target.items()},
        "target_models": {target: _model(model) for target, model in outcome.by_target.items()},
        "best_settings": outcome.best_settings and outcome.best_settings.name,
        "settings": {name: _accuracy(group.accuracy()) for name, group in outcome.groups.items()},
        "axes": [
            {"name": each.name, "best": each.best, "worst": each.worst}
            | each.comparison.model_dump(include={"difference", "low", "high", "level", "verdict", "reason"})
            for each in outcome.axes
        ],
        "unlabelled": manifest.study.uses_unlabelled,
        "answer": answer_text(outcome),
        "cautions": cautions(record),
        "next": [step._asdict() for step in next_steps(outcome)],
        "trials": [_trial(trial, outcome.trial_accuracies.get(trial.number)) for trial in record.trials],
        "comparisons": [each.model_dump() for each in outcome.comparisons],
        "leave_one_target_out": [asdict(row) for row in outcome.left_out],
        "budget_cuts": manifest.cuts.model_dump(exclude_defaults=True),
        "test_uses": [verdict.time for verdict in manifest.verdicts if manifest.has("test")],
    }


def _model(model: Model) -> dict[str, Any]:
    targets: dict[str, dict[str, Any]] = {}
    for each in (each for each in model.accuracies if each.target and each.shot):
        targets.setdefault(str(each.target), {})[str(each.shot)] = _accuracy(each)
    described = {"trial": model.trial.number, "name": model.trial.name, "chosen": model.chosen, "score": model.score}
    return described | _accuracy(model.accuracy()) | {"targets": targets}


def _accuracy(tested: Accuracy | None) -> dict[str, float | None]:
    return {key: getattr(tested, key, None) for key in ("accuracy", "low", "high")}


def _trial(trial: Trial, tested: Accuracy | None) -> dict[str, Any]:
    return {
        **_summary(trial),
        **trial.model_dump(include={"params", "proxy", "images", "peak_memory", "nodes"}),
        "test_low": tested.low if tested else None,
        "test_high": tested.high if tested else None,
        "uneven_scores": {part: each.uneven_score for part, each in trial.results.items() if each.uneven},
        "accuracies": {part: result.model_dump(mode="json")["accuracies"] for part, result in trial.results.items()},
    }


def _summary(trial: Trial) -> dict[str, Any]:
    """What both JSON and the data frame have of a trial."""
    return {
        **trial.model_dump(include={"number", "name", "kind", "of", "error", "seconds"}),
        **columns_of(trial),
        "seed": trial.settings.train.seed,
        "score": trial.score,
        "test_score": trial.results["test"].score if "test" in trial.results else None,
    }


def trials_frame(record: Record) -> "pd.DataFrame":
    import pandas as pd

    rows = []
    for trial in record.trials:
        row, scores = _summary(trial) | trial.params, trial.scores
        for part, result in trial.results.items():
            for target, shots in result.accuracies.items():
                row |= {f"{part}/{target}/{shot}-shot": accuracy for shot, accuracy in shots.items()}
        points = enumerate(trial.curve, 1)
        row["curve"] = [{"epoch": epoch, "score": scores.get(epoch), **point.losses} for epoch, point in points]
        rows.append(row)
    return pd.DataFrame(rows)


def status_text(record: Record, *, everything: bool = False) -> str:
    """What `cdcls status` prints. The answer comes last, so that it is in view when the tables have scrolled by."""
    manifest, outcome = record.manifest, outcome_of(record)
    heading = f"{manifest.name}: {manifest.state}, {counted(len(record.trials), 'trial')}."
    ending = _ending(outcome)
    if everything:
        blocks = [heading]
        for table in reversed(tables.all_tables(outcome).values()):
            blocks.append(f"{table.title}\n{text_table(table.header, table.cells)}\n{_wrapped(table.note)}")
        blocks.append("\n".join(map(_wrapped, details(outcome))))
    else:
        blocks = [f"{heading} Every table is in `cdcls status --all` and in {record.folder / 'report.html'}."]
        blocks.append(_short_table(outcome, most_rows=_LINES - len(ending.splitlines()) - 4))
    return printable("\n\n".join(filter(None, [*blocks, ending])))


def _ending(outcome: Outcome) -> str:
    """The answer, the cautions and the next steps."""
    sections, blocks = answer(outcome), []
    indent = 2 + max(len(title) for title, _ in sections)
    for title, lines in sections:
        heads = [title, *[""] * (len(lines) - 1)]
        blocks.append("\n".join(_wrapped(line, head.ljust(indent)) for head, line in zip(heads, lines, strict=True)))
    blocks.append("\n".join(_wrapped(text, "Caution: ") for text in cautions(outcome.record)))
    steps = next_steps(outcome)
    width = max(len(step.command) for step in steps)
    blocks.append("\n".join(f"{step.command.ljust(width)}  # {step.purpose}" for step in steps))
    return "\n\n".join(filter(None, blocks))


def _short_table(outcome: Outcome, most_rows: int) -> str:
    """The tested arms of an ablation. Otherwise the leading trials, the controls, and those that are running."""
    record = outcome.record
    if outcome.axes or record.manifest.kind == "train" or most_rows < _LEADERS:
        return ""
    if record.manifest.study.arms and outcome.tested_groups:
        table = tables.group_means(outcome)
        rows = table.cells
    else:
        shown = ranking.ranked(ranking.trials_of_kind(record, outcome.kind.trial_kind))[:_LEADERS]
        shown += ranking.trials_of_kind(record, "control")
        shown += [trial for trial in record.trials if trial.state == "running"]
        table = tables.leaderboard(outcome)
        rows = [row for row in table.cells if int(row[0].text) in {trial.number for trial in shown}]
    return text_table(table.header, rows[:most_rows]) if rows else ""


def _wrapped(text: str, head: str = "") -> str:
    """A command in backticks stays on one line, so that it can be copied."""
    unbroken = re.sub(r"`.*?`", lambda command: command[0].replace(" ", "\0"), text)
    indents: dict[str, Any] = {"initial_indent": head, "subsequent_indent": " " * len(head)}
    return textwrap.fill(unbroken, _WIDTH, break_long_words=False, break_on_hyphens=False, **indents).replace("\0", " ")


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
        study = outcome.better_study or record.folder
        export = f"cdcls export {shlex.quote(str(study))} --out {_named_after(study, 'model')}"
        steps.append(NextStep("save the best model", export))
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
        command = f"cdcls ablate --from {folder_text(record)} --axes --out {_named_after(record.folder, 'axes')}"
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
    folder, model = folder_text(record), _named_after(record.folder, f"trial-{trial.number}-model")
    if trial.state == "complete" and record.has_final_weights(trial):
        return NextStep("To export its model:", f"cdcls export {folder} --trial {trial.number} --out {model}")
    reason = "Its weights were not kept" if trial.state == "complete" else "It has no final weights"
    again = _named_after(record.folder, f"trial-{trial.number}")
    command = f"cdcls train {folder} --trial {trial.number} --out {again} && cdcls export {again} --out {model}"
    return NextStep(f"{reason}. To train it again and export it:", command)


def _named_after(study: Path, ending: str) -> str:
    """A new folder for a command's --out."""
    return shlex.quote(f"{study.resolve().name}-{ending}")
