"""The tables of a study, as text cells. The terminal, the page, CSV, Markdown and LaTeX all show these."""

from itertools import product
from statistics import fmean
from typing import NamedTuple

from cdcls.schema import Settings
from search.kinds import kind_of
from search.record import Comparison, Record, Trial, ranking
from search.results.transfer import CAVEAT, leave_one_target_out
from search.wording.labels import axis_text, score_text, setting_text, value_text
from search.wording.sentences import coverage_text, level_text


class Table(NamedTuple):
    """A table of text. A cell holds one number or one text, so that a spreadsheet can take it."""

    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""
    best: frozenset[tuple[int, int]] = frozenset()  # (row, column) of the cells to set in bold
    over: dict[int, str] = {}  # column → the start of its header, which neighbours may share as a line above


def all_tables(record: Record) -> dict[str, Table]:
    """The study's tables that have rows, the most telling first."""
    if kind_of(record).has_many_comparisons:
        tables = {"arms": accuracies(record, "arm"), "contrasts": contrasts(record)}
    else:
        tables = {"accuracy": accuracies(record, "name")}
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
            -len(trial.curve) if trial.state == "pruned" else 0,
            -(trial.score or 0),
        )

    def values(trial: Trial) -> list[str]:
        own = {name: value for name, value in trial.settings.dotted().items() if name not in trial.untuned}
        in_effect = {name: own[name] for name in own if name in trial.params or name not in (*study.space, *trial.tune)}
        return [value_text(in_effect.get(name, "")) for name in shown]

    study, best = record.manifest.study, kind_of(record).best_trial()
    shown = [*kind_of(record).leaderboard_settings(), *study.tune]
    trials = sorted((trial for trial in record.trials if trial.kind not in ("confirm", "lost")), key=order)
    rows = [
        [str(trial.number), trial.name, trial.state, str(len(trial.curve)), score_text(trial.score), *values(trial)]
        for trial in trials
    ]
    header = ["trial", "name", "state", "epochs", "score", *map(setting_text, shown)]
    winner = [row for row, trial in enumerate(trials) if best and trial.name == best.name and trial.state == "complete"]
    note = "Scores are on selection images, after so many epochs. Only complete trials rank."
    if study.search.proxy:
        note += " All these ran under the proxy, so their scores do not compare with the confirmed ones."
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
    verdict, rows = kind_of(record).current_verdict(), []
    candidates = kind_of(record).candidates().values()
    groups = {seeds[0].of: seeds for seeds in candidates if seeds and seeds[0].of is not None}
    most = max(map(len, groups.values()), default=0)
    for number, seeds in groups.items():
        trial = record.trials[number]
        each = [score_text(seed.score) if seed.state == "complete" else seed.state for seed in seeds]
        tested = ranking.test_score(record, verdict.groups.get(trial.name, [])) if verdict else None
        scores = map(score_text, (trial.score, ranking.mean_score(seeds)))
        rows.append([trial.name, *scores, *each, *[""] * (most - len(each)), score_text(tested)])
    searched = "under the proxy" if record.manifest.study.search.proxy else "in the search"
    header = ["name", searched, "confirmed", *(f"seed {index + 1}" for index in range(most)), "test"]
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
        ", and is corrected for the number of comparisons (Bonferroni)" if kind_of(record).has_many_comparisons else ""
    )
    return f"The interval covers {coverage_text(kind_of(record).current_verdict())}{corrected}."


def _target_text(target: str | None) -> str:
    """A target's name, in quotes if it is also the name of one of our summaries."""
    return f"“{target}”" if target in ("overall", "average") else target or "overall"


def accuracies(record: Record, first_column: str) -> Table:
    targets = [name for name, info in record.manifest.targets.items() if "test" in info.parts]
    shots = record.manifest.study.evaluation.shots
    averaged = {_target_text(name): [name] for name in targets} | ({"average": targets} if len(targets) > 1 else {})
    columns = [(label, shot) for label in averaged for shot in shots]
    rows = []
    for name, trials in kind_of(record).tested_groups().items():
        results = [trial.results["test"].accuracies for trial in trials]
        means = [fmean(each[target][shot] for each in results for target in averaged[label]) for label, shot in columns]
        rows.append([name, str(len(trials)), *map(score_text, means)])
    header = [
        first_column,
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
    study, rows = record.manifest.study, []
    for name, trials in kind_of(record).tested_groups().items():
        by_shot = [shots for trial in trials for shots in trial.results["test"].accuracies.values()]
        for shot, figure in study.published.get(name, {}).items():
            if shot in study.evaluation.shots:
                rows.append([name, str(shot), score_text(fmean(shots[shot] for shots in by_shot)), score_text(figure)])
    note = "Comparable only on the paper's backbone and data: miniImageNet to CropDiseases, EuroSAT, ISIC and ChestX."
    return Table("Beside the paper", ["arm", "shots", "ours", "paper"], rows, note)


def varied_settings(record: Record) -> Table:
    """What the short names in tables and figures stand for."""
    study, rows = record.manifest.study, []
    of_arms = {name: [] for arm in study.arms for name in study.arm_values(arm)}  # type: ignore[var-annotated]
    for name, axis in (study.space | study.tune | of_arms).items():
        group, _, key = name.partition(".")
        owner = getattr(study.trial, group)
        field = type(owner).model_fields.get(key) if isinstance(owner, Settings) else None
        values = axis_text(axis) or "by arm"
        meaning = " ".join(((field and field.description) or "").replace("`", "").split())
        rows.append([setting_text(name), name, f"tuned: {values}" if name in study.tune else values, meaning])
    return Table("What is varied", ["name", "setting", "values", "meaning"], rows)


def distinct_comparisons(record: Record) -> list[Comparison]:
    """The current comparisons. With one target, those on it are left out, as they repeat the overall ones."""
    found = kind_of(record).comparisons()
    several_targets = len({each.target for each in found if each.target}) > 1
    return [each for each in found if several_targets or each.target is None]


def _whole_rows(rows: list[int], header: list[str]) -> frozenset[tuple[int, int]]:
    return frozenset(product(rows, range(len(header))))
