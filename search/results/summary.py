"""What `cdcls status` and the report say first: what won, by how much, how sure that is, and what to run next."""

from typing import NamedTuple

from search.kinds import kind_of
from search.record import Record
from search.record.entries import BudgetCuts
from search.wording.next_steps import NextStep, budget_step, folder_text, new_folder_text, resume_command


class Summary(NamedTuple):
    lead: list[str]  # what won; then by how much, and how sure that is
    details: list[str]
    steps: list[NextStep]


def summary_of(record: Record) -> Summary:
    answer = kind_of(record).answer()
    return Summary(answer[:2], answer[2:], next_steps(record))


def next_steps(record: Record) -> list[NextStep]:
    manifest, kind = record.manifest, kind_of(record)
    if manifest.state == "running":
        return [NextStep("To see how far the study has got:", f"cdcls status {folder_text(record)}")]
    if manifest.state == "interrupted":
        return [NextStep("The study was interrupted. To go on:", resume_command(record, kind.command))]
    if manifest.state == "failed":
        return [NextStep("The study failed. Fix the cause, and then go on:", resume_command(record, kind.command))]
    steps = []
    if kind.best_trial():
        command = f"cdcls export {folder_text(record)} --out {new_folder_text(record, 'model')}"
        steps.append(NextStep("To save the best model as a folder that stands alone:", command))
    if manifest.cuts != BudgetCuts():
        steps.append(budget_step(record, kind.command))
    return steps + kind.next_steps()
