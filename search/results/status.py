"""`cdcls status`, as JSON and as text."""

import textwrap
from typing import Any

from cdcls.cli.console import printable, text_table
from cdcls.errors import counted
from search.kinds import kind_of
from search.record import Record, Trial, ranking
from search.results import tables
from search.results.cautions import cautions
from search.results.summary import next_steps, summary_of
from search.results.transfer import leave_one_target_out
from search.wording.next_steps import steps_text


def status_of(record: Record) -> dict[str, Any]:
    manifest, best = record.manifest, kind_of(record).best_trial()
    return {
        "state": manifest.state,
        "kind": manifest.kind,
        "best": best.number if best else None,
        "answer": " ".join(kind_of(record).answer()),
        "cautions": cautions(record),
        "next": [step._asdict() for step in next_steps(record)],
        "trials": [trial_status(trial) for trial in record.trials],
        "comparisons": [each.model_dump() for each in kind_of(record).comparisons()],
        "leave_one_target_out": [row._asdict() for row in leave_one_target_out(record)],
        "budget_cuts": manifest.cuts.model_dump(exclude_defaults=True),
        "test_uses": [verdict.time for verdict in manifest.verdicts if manifest.has("test")],
    }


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


def status_text(record: Record, *, most_rows: int | None = 20) -> str:
    """What `cdcls status` prints. The answer comes last, so that it is in view when the tables have scrolled by."""
    manifest, shown = record.manifest, tables.all_tables(record)
    blocks = [f"{manifest.name}: {manifest.state}, {counted(len(record.trials), 'trial')}"]
    for name, table in reversed(shown.items()):
        if "arms" in shown and name in ("comparisons", "leaderboard") and most_rows:
            continue
        rows = table.rows
        if name == "leaderboard" and most_rows:
            named = {trial.name for trial in ranking.trials_of_kind(record, "control")}
            rows = [row for place, row in enumerate(rows) if place < most_rows or row[1] in named]
        hidden = len(table.rows) - len(rows)
        more = f"\n… and {hidden} more: `cdcls status --all`" if hidden else ""
        blocks.append(f"{table.title}\n{text_table(table.header, rows)}{more}\n{textwrap.fill(table.note, 110)}")
    summary = summary_of(record)
    blocks += ["\n".join(summary.lead), "\n".join(summary.details)]
    blocks.append("\n".join(f"Caution: {text}" for text in cautions(record)))
    blocks.append(steps_text(summary.steps))
    return printable("\n\n".join(filter(None, blocks)))
