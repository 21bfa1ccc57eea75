"""The ablation that explains a search's winner."""

from typing import Any

from cdcls.errors import InputError
from search.record import Record
from search.results.labels import value_text
from search.schedule import ranking
from search.schedule.design import FRESH_SEEDS, controls
from search.study import Study


def explaining_study(record: Record) -> Study:
    """The winner, then the winner with each setting that differs from the paper control's put back."""
    study, winner = record.head.study, ranking.best_trial(record)
    if winner is None or record.head.kind != "search":
        raise InputError(f"{record.folder} is not a search with a complete trial. Name a study to ablate.")
    reference = controls(study)
    own, paper = winner.settings.dotted(), reference.get("paper", reference.get("prototypes", study.trial)).dotted()
    paper |= {f"losses.{name}.weight": 0.0 for name in winner.settings.losses} | {"train.seed": own["train.seed"]}
    paper |= {f"methods.{name}.enabled": False for name in winner.settings.methods}
    fixed = study.trial.dotted()
    values: dict[str, Any] = {
        name: value for name, value in own.items() if value != fixed.get(name) and name != "train.seed"
    }
    arms = {"winner": values}
    for name in (name for name in own if paper.get(name, own[name]) != own[name]):
        arms[f"{name} = {value_text(paper[name])}"] = values | {name: paper[name]}
    if len(arms) == 1:
        raise InputError(
            f"The winner of {record.folder} has the paper's settings. Try: cdcls ablate components --from …"
        )
    # Seeds that neither the search nor its confirmation chose by.
    trial = study.trial.replace({"train.seed": study.trial.train.seed + 2 * FRESH_SEEDS})
    return study.without_variation().updated(
        description=f"What each setting of {record.head.name}'s winner is worth.",
        trial=trial,
        tune={},
        arms=arms,
    )
