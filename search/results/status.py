"""`cdcls status`, as JSON, as text and as a data frame."""

import re
import textwrap
from typing import TYPE_CHECKING, Any

from cdcls.cli.console import printable, text_table
from cdcls.errors import counted
from search.record import Record, Trial, ranking
from search.record.entries import Accuracy
from search.results import tables
from search.results.answer import answer, answer_text, details
from search.results.cautions import cautions
from search.results.outcome import Model, Outcome, outcome_of
from search.results.steps import NextStep, next_steps
from search.results.tables import leave_one_target_out

# `cdcls status`, as JSON and as text.

if TYPE_CHECKING:
    import pandas as pd

_WIDTH, _LINES = 120, 35
_LEADERS = 3  # searched trials that the short form shows


def status_of(record: Record) -> dict[str, Any]:
    manifest, outcome = record.manifest, outcome_of(record)
    best, tested = outcome.best_model, outcome.trial_accuracies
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
        "answer": answer_text(outcome),
        "cautions": cautions(record),
        "next": [step._asdict() for step in next_steps(outcome)],
        "trials": [trial_status(trial) | _test_interval(tested.get(trial.number)) for trial in record.trials],
        "comparisons": [each.model_dump() for each in outcome.comparisons],
        "leave_one_target_out": [row._asdict() for row in leave_one_target_out(record)],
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


def _test_interval(tested: Accuracy | None) -> dict[str, float | None]:
    return {f"test_{key}": getattr(tested, key, None) for key in ("low", "high")}


def trial_status(trial: Trial) -> dict[str, Any]:
    stored = {"number", "name", "kind", "state", "params", "of", "proxy", "error"}
    cost = {"seconds", "images", "peak_memory", "nodes"}
    return trial.model_dump(include=stored | cost) | {
        "seed": trial.settings.train.seed,
        "epochs": len(trial.curve),
        "score": trial.score,
        "test_score": trial.results["test"].score if "test" in trial.results else None,
        "uneven_scores": {part: each.uneven_score for part, each in trial.results.items() if each.uneven},
        "accuracies": {part: result.model_dump(mode="json")["accuracies"] for part, result in trial.results.items()},
    }


def status_text(record: Record, *, everything: bool = False) -> str:
    """What `cdcls status` prints. The answer comes last, so that it is in view when the tables have scrolled by."""
    manifest, outcome = record.manifest, outcome_of(record)
    heading = f"{manifest.name}: {manifest.state}, {counted(len(record.trials), 'trial')}."
    ending = _ending(outcome)
    if everything:
        blocks = [heading, *map(_table_text, reversed(tables.all_tables(outcome).values()))]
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
    blocks.append(_steps_text(next_steps(outcome)))
    return "\n\n".join(filter(None, blocks))


def _table_text(table: tables.Table) -> str:
    return f"{table.title}\n{text_table(table.header, table.rows_with_intervals())}\n{_wrapped(table.note)}".rstrip()


def _steps_text(steps: list[NextStep]) -> str:
    width = max((len(step.command) for step in steps), default=0)
    return "\n".join(f"{step.command.ljust(width)}  # {step.purpose}" for step in steps)


def _short_table(outcome: Outcome, most_rows: int) -> str:
    """The tested arms of an ablation. Otherwise the leading trials, the controls, and those that are running."""
    record = outcome.record
    if outcome.axes or record.manifest.kind == "train" or most_rows < _LEADERS:
        return ""
    if record.manifest.study.arms and outcome.tested_groups:
        table = tables.group_means(outcome)
        rows = table.rows_with_intervals()
    else:
        shown = ranking.ranked(ranking.trials_of_kind(record, outcome.kind.trial_kind))[:_LEADERS]
        shown += ranking.trials_of_kind(record, "control")
        shown += [trial for trial in record.trials if trial.state == "running"]
        table = tables.leaderboard(outcome)
        rows = [row for row in table.rows if int(row[0]) in {trial.number for trial in shown}]
    return text_table(table.header, rows[:most_rows]) if rows else ""


def _wrapped(text: str, head: str = "") -> str:
    """A command in backticks stays on one line, so that it can be copied."""
    unbroken = re.sub(r"`.*?`", lambda command: command[0].replace(" ", "\0"), text)
    indents: dict[str, Any] = {"initial_indent": head, "subsequent_indent": " " * len(head)}
    return textwrap.fill(unbroken, _WIDTH, break_long_words=False, break_on_hyphens=False, **indents).replace("\0", " ")


# The trials as a data frame.

_COLUMNS = ("number", "name", "kind", "state", "of", "seed", "epochs", "score", "test_score", "seconds", "error")


def trials_frame(record: Record) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame([_row(trial) for trial in record.trials])


def _row(trial: Trial) -> dict[str, Any]:
    status, scores = trial_status(trial), trial.scores
    curve = [{"epoch": epoch, "score": scores.get(epoch), **point.losses} for epoch, point in enumerate(trial.curve, 1)]
    accuracies = {
        f"{part}/{target}/{shot}-shot": accuracy
        for part, result in trial.results.items()
        for target, shots in result.accuracies.items()
        for shot, accuracy in shots.items()
    }
    return {name: status[name] for name in _COLUMNS} | trial.params | accuracies | {"curve": curve}
