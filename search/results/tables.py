"""The tables of a study, as text cells. The terminal, the page, CSV, Markdown and LaTeX all show these."""

from itertools import product
from statistics import fmean
from typing import NamedTuple

from cdcls.errors import some
from cdcls.schema import Settings
from search.record import Comparison, Record, Trial
from search.results.answer import coverage_text, distinct_comparisons, level_text, test_score
from search.results.labels import score_text, setting_text, value_text
from search.results.transfer import CAVEAT, leave_one_target_out
from search.schedule import ranking
from search.study import Range


class Table(NamedTuple):
    """A cell holds one number or one text, so that a spreadsheet can take it."""

    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""
    best: frozenset[tuple[int, int]] = frozenset()  # (row, column) of the cells to set in bold
    over: dict[int, str] = {}  # column → the start of its header, which neighbours may share as a line above


def all_tables(record: Record) -> dict[str, Table]:
    """The most telling first. Those without rows are left out."""
    ablation = record.head.kind == "ablation"
    tables = (
        {"arms": accuracies(record), "contrasts": contrasts(record)} if ablation else {"accuracy": accuracies(record)}
    )
    tables |= {
        "published": published(record),
        "comparisons": comparisons(record),
        "confirmation": confirmation(record),
        "transfer": transfer(record),
        "uneven": uneven(record),
        "leaderboard": leaderboard(record),
    }
    return {name: table for name, table in tables.items() if table.rows}


def leaderboard(record: Record) -> Table:
    def order(trial: Trial) -> tuple[object, ...]:
        return (
            trial.state != "complete",
            trial.score is None,
            -len(trial.curve) * (trial.state == "pruned"),
            -(trial.score or 0),
        )

    def values(trial: Trial) -> list[str]:
        own = {name: value for name, value in trial.settings.dotted().items() if name not in trial.untuned}
        in_effect = {name: own[name] for name in own if name in trial.params or name not in (*study.space, *trial.tune)}
        return [value_text(in_effect.get(name, "")) for name in shown]

    study, best = record.head.study, ranking.best_trial(record)
    shown = [*(study.space if record.head.kind == "search" else ["train.seed"]), *study.tune]
    trials = sorted((trial for trial in record.trials if trial.kind not in ("confirm", "lost")), key=order)
    rows = [
        [str(trial.number), trial.name, trial.state, str(len(trial.curve)), score_text(trial.score), *values(trial)]
        for trial in trials
    ]
    header = ["trial", "name", "state", "epochs", "score", *map(setting_text, shown)]
    winner = [row for row, trial in enumerate(trials) if best and trial.name == best.name and trial.state == "complete"]
    note = "Scores are on selection images, after so many epochs. Only complete trials rank."
    return Table("Leaderboard", header, rows, note, _whole_rows(winner, header))


def uneven(record: Record) -> Table:
    rows = [
        [str(trial.number), trial.name, part, score_text(result.score), score_text(result.uneven_score)]
        for trial in record.trials
        for part, result in trial.results.items()
        if result.uneven
    ]
    note = "These heads learn from the queries, and so gain from balanced ones. Real queries seldom are."
    return Table("Transductive trials", ["trial", "name", "images", "balanced", "uneven"], rows, note)


def transfer(record: Record) -> Table:
    rows = [
        [_target_text(each.target), each.name, *map(score_text, (each.score, each.stock, each.best))]
        for each in leave_one_target_out(record)
    ]
    header = ["left out", "the others choose", "its score", "stock model", "best of any trial"]
    return Table("Leaving one target out", header, rows, CAVEAT)


def confirmation(record: Record) -> Table:
    verdict, rows = ranking.current_verdict(record), []
    groups = {trial.number: seeds for trial in ranking.finalists(record) if (seeds := ranking.seeds_of(record, trial))}
    most = max(map(len, groups.values()), default=0)
    for number, seeds in groups.items():
        trial = record.trials[number]
        each = [score_text(seed.score) if seed.state == "complete" else seed.state for seed in seeds]
        tested = test_score(record, verdict.groups.get(trial.name, [])) if verdict else None
        scores = map(score_text, (trial.score, ranking.mean_score(seeds)))
        rows.append([trial.name, *scores, *each, *[""] * (most - len(each)), score_text(tested)])
    header = ["name", "in the search", "confirmed", *(f"seed {index + 1}" for index in range(most)), "test"]
    winner = [place for place, row in enumerate(rows) if verdict and row[0] == verdict.winner]
    note = "The winner is picked by its confirmed score. Then the controls and the best searched finalist are tested."
    return Table("Confirmation", header, rows, note, _whole_rows(winner, header))


def comparisons(record: Record) -> Table:
    shown = distinct_comparisons(record)
    columns, cells = _intervals(shown)
    rows = [
        [each.name, each.against, _target_text(each.target), *interval, f"{each.episode_ci95:.2f}"]
        for each, interval in zip(shown, cells, strict=True)
    ]
    note = _on_intervals(record)
    note += ' "episodes ±" is the customary 95% interval, which covers only the sampling of episodes.'
    header = ["name", "against", "target", *columns, "episodes ±"]
    return Table("Paired differences on the test images", header, rows, note)


def contrasts(record: Record) -> Table:
    shown = [each for each in distinct_comparisons(record) if each.target is None]
    columns, cells = _intervals(shown)
    rows = [[each.name, each.against, *interval] for each, interval in zip(shown, cells, strict=True)]
    title = "Arm against arm, over all targets and shots"
    return Table(title, ["arm", "against", *columns], rows, _on_intervals(record))


def _intervals(shown: list[Comparison]) -> tuple[list[str], list[list[str]]]:
    """A header, and each comparison's cells. The level is in the header, unless the rows differ in it."""
    cells = [[*(f"{value:+.2f}" for value in (each.difference, each.low, each.high)), each.verdict] for each in shown]
    levels = [level_text(each) for each in shown]
    if len(set(levels)) == 1:
        return ["difference", f"{levels[0]} low", f"{levels[0]} high", "verdict"], cells
    with_levels = [[*row, level] for row, level in zip(cells, levels, strict=True)]
    return ["difference", "low", "high", "verdict", "level"], with_levels


def _on_intervals(record: Record) -> str:
    corrected = (
        ", and is corrected for the number of comparisons (Bonferroni)" if record.head.kind == "ablation" else ""
    )
    return f"The interval covers {coverage_text(record)}{corrected}."


def _target_text(target: str | None) -> str:
    """A target that is called like one of our summaries is put in quotes."""
    return f"“{target}”" if target in ("overall", "average") else target or "overall"


def accuracies(record: Record) -> Table:
    targets = [name for name, facts in record.head.targets.items() if "test" in facts.parts]
    shots = record.head.study.evaluation.shots
    averaged = {_target_text(name): [name] for name in targets} | ({"average": targets} if len(targets) > 1 else {})
    columns = [(label, shot) for label in averaged for shot in shots]
    rows = []
    for name, trials in tested_groups(record).items():
        results = [trial.results["test"].accuracies for trial in trials]
        means = [fmean(each[target][shot] for each in results for target in averaged[label]) for label, shot in columns]
        rows.append([name, str(len(trials)), *map(score_text, means)])
    header = [
        "arm" if record.head.kind == "ablation" else "name",
        "seeds",
        *(f"{label} {shot}-shot" for label, shot in columns),
    ]
    best = frozenset(
        (place, column)
        for column in range(2, len(header))
        for place, row in enumerate(rows)
        if float(row[column]) == max(float(other[column]) for other in rows)
    )
    over = {column: label for column, (label, _) in enumerate(columns, start=2)}
    note = "Means over seeds. The highest in a column need not be detectably better: the paired differences tell."
    return Table("Accuracy on the test images", header, rows, note, best, over)


def published(record: Record) -> Table:
    study, rows = record.head.study, []
    for name, trials in tested_groups(record).items():
        by_shot = [shots for trial in trials for shots in trial.results["test"].accuracies.values()]
        for shot, figure in study.published.get(name, {}).items():
            if shot in study.evaluation.shots:
                rows.append([name, str(shot), score_text(fmean(shots[shot] for shots in by_shot)), score_text(figure)])
    note = "Comparable only on the paper's backbone and data: miniImageNet to CropDiseases, EuroSAT, ISIC and ChestX."
    return Table("Beside the paper", ["arm", "shots", "ours", "paper"], rows, note)


def varied_settings(record: Record) -> Table:
    """What the short names in tables and figures stand for."""
    study, rows = record.head.study, []
    of_arms = {name: [] for arm in study.arms for name in study.arm_values(arm)}  # type: ignore[var-annotated]
    for name, axis in (study.space | study.tune | of_arms).items():
        group, _, key = name.partition(".")
        owner = getattr(study.trial, group)
        field = type(owner).model_fields.get(key) if isinstance(owner, Settings) else None
        if isinstance(axis, Range):
            values = f"{value_text(axis.low)} to {value_text(axis.high)}{', logarithmic' if axis.log else ''}"
            values += f", in steps of {value_text(axis.step)}" if axis.step else ""
        else:
            values = some(map(value_text, axis), 12) or "by arm"
        meaning = " ".join(((field and field.description) or "").replace("`", "").split())
        rows.append([setting_text(name), name, f"tuned: {values}" if name in study.tune else values, meaning])
    return Table("What is varied", ["name", "setting", "values", "meaning"], rows)


def tested_groups(record: Record) -> dict[str, list[Trial]]:
    """Each arm's seeds, or those of a search's controls and best finalist, as far as they have been tested."""
    if record.head.kind == "ablation":
        groups = {name: [trial.number for trial in trials] for name, trials in ranking.arms(record).items()}
    else:
        groups = verdict.groups if (verdict := ranking.current_verdict(record)) else {}
    return {name: trials for name, numbers in groups.items() if (trials := ranking.tested_trials(record, numbers))}


def _whole_rows(rows: list[int], header: list[str]) -> frozenset[tuple[int, int]]:
    return frozenset(product(rows, range(len(header))))
