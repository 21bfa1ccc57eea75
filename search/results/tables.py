"""The tables of a study, as text cells. The terminal, the page, CSV, Markdown and LaTeX all show these."""

from itertools import product
from statistics import fmean
from typing import NamedTuple

from cdcls.schema import Settings
from search.kinds import kind_of
from search.record import Comparison, Record, Trial, ranking
from search.results.transfer import CAVEAT, leave_one_target_out
from search.study import Axis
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
    margins: dict[tuple[int, int], str] = {}  # (row, column) → the half-width of the cell's interval


def all_tables(record: Record) -> dict[str, Table]:
    """The study's tables that have rows, the most telling first."""
    if record.manifest.study.arms:
        tables = {
            "arm-settings": arm_settings(record),
            "arms": accuracies(record, "arm"),
            "contrasts": contrasts(record),
        }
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
    study, best = record.manifest.study, kind_of(record).best_trial()
    shown = [*kind_of(record).leaderboard_settings(), *study.tune]
    trials = sorted((trial for trial in record.trials if trial.kind not in ("confirm", "lost")), key=_standing)
    rows = [
        [
            str(trial.number),
            trial.name,
            trial.state,
            str(len(trial.curve)),
            score_text(trial.score),
            *_setting_cells(record, trial, shown),
        ]
        for trial in trials
    ]
    header = ["trial", "name", "state", "epochs", "score", *map(setting_text, shown)]
    winner = [row for row, trial in enumerate(trials) if best and trial.name == best.name and trial.state == "complete"]
    note = (
        "A score is the accuracy (%) on the selection images, after the number of epochs shown. Only complete trials "
        "are ranked."
    )
    if study.search.proxy:
        note += " All these ran under the proxy, so their scores do not compare with the confirmed ones."
    return Table("Leaderboard", header, rows, note, _whole_rows(winner, header))


def every_trial(record: Record) -> Table:
    """All trials, confirmations too. Scores that do not compare have separate columns, so any order is fair."""
    study, kind = record.manifest.study, kind_of(record)
    shown = list(dict.fromkeys([*kind.leaderboard_settings(), *study.set_by_arms(), *study.tune]))
    trials, rows = sorted(record.trials, key=_standing), []
    for trial in trials:
        final = trial.score if trial.state == "complete" else None
        scores = [
            None if trial.proxy else final,
            final if trial.proxy else None,
            trial.score if final is None else None,
            trial.results["test"].score if "test" in trial.results else None,
        ]
        described = [str(trial.number), trial.name, trial.kind, trial.state, str(len(trial.curve))]
        rows.append([*described, *map(score_text, scores), *_setting_cells(record, trial, shown)])
    header = ["trial", "name", "kind", "state", "epochs", "score", "proxy", "early", "test", *map(setting_text, shown)]
    filled = [column for column in range(len(header)) if any(row[column] for row in rows)]
    header, rows = [header[column] for column in filled], [[row[column] for column in filled] for row in rows]

    meanings = {
        "score": "“score” is the final accuracy (%) on the selection images.",
        "proxy": "“proxy” is the final accuracy on the selection images under the proxy.",
        "early": "“early” is the last score of a trial that did not finish, and compares only at equal epochs.",
        "test": "“test” is the accuracy on the test images.",
    }
    note = " ".join(meanings[title] for title in header if title in meanings)
    winners = {seed.number for seed in kind.best_seeds()} | {seed.of for seed in kind.best_seeds()}
    bold = [row for row, trial in enumerate(trials) if trial.number in winners]
    return Table("Every trial", header, rows, note, _whole_rows(bold, header))


def _standing(trial: Trial) -> tuple[object, ...]:
    """Sorts complete trials first, those at full size before the proxy's, and pruned ones by how far they got."""
    epochs = len(trial.curve) if trial.state == "pruned" else 0
    return trial.state != "complete", trial.proxy, trial.score is None, -epochs, -(trial.score or 0)


def _setting_cells(record: Record, trial: Trial, names: list[str]) -> list[str]:
    """The trial's value of each setting. One that has no effect in it, or is yet to be tuned, stays empty."""
    hidden = (record.manifest.study.space.keys() | trial.tune.keys()) - trial.params.keys() | trial.untuned.keys()
    own = trial.settings.dotted()
    return ["" if name in hidden else value_text(own.get(name, "")) for name in names]


def arm_settings(record: Record) -> Table:
    study = record.manifest.study
    shown, against, rows = study.set_by_arms(), dict(study.pairs()), []
    for arm in study.arms:
        own = study.arm_settings(arm).dotted()
        rows.append([arm, against.get(arm, ""), *(value_text(own.get(name, "")) for name in shown)])
    return Table("Each arm's settings", ["arm", "compared with", *shown], rows, "All other settings are the same.")


def uneven(record: Record) -> Table:
    rows = [
        [str(trial.number), trial.name, part, score_text(result.score), score_text(result.uneven_score)]
        for trial in record.trials
        for part, result in trial.results.items()
        if result.uneven
    ]
    note = (
        "These heads learn from the queries, and so score higher when every class has equally many. Real data are "
        "seldom that balanced."
    )
    return Table("Transductive trials", ["trial", "name", "images", "balanced", "uneven"], rows, note)


def transfer(record: Record) -> Table:
    rows = [
        [_target_text(each.target), each.name, *map(score_text, (each.score, each.stock, each.best))]
        for each in leave_one_target_out(record)
    ]
    header = ["left out", "the others choose", "its score", "starting model", "best of any trial"]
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
    note = _interval_note(record)
    note += ' "episodes ±" is the customary 95% interval, which covers only the sampling of episodes.'
    header = ["name", "against", "target", *columns, "episodes ±"]
    return Table("Paired differences on the test images", header, rows, note)


def contrasts(record: Record) -> Table:
    shown = [each for each in distinct_comparisons(record) if each.target is None]
    columns, cells = _intervals(shown)
    rows = [[each.name, each.against, *interval] for each, interval in zip(shown, cells, strict=True)]
    title = "Arm against arm, over all targets and shots"
    return Table(title, ["arm", "against", *columns], rows, _interval_note(record))


def _intervals(shown: list[Comparison]) -> tuple[list[str], list[list[str]]]:
    """A header, and each comparison's cells. The level is in the header, unless the rows differ in it."""
    cells = [[*(f"{value:+.2f}" for value in (each.difference, each.low, each.high)), each.verdict] for each in shown]
    levels = [level_text(each) for each in shown]
    if len(set(levels)) == 1:
        return ["difference", f"{levels[0]} low", f"{levels[0]} high", "verdict"], cells
    with_levels = [[*row, level] for row, level in zip(cells, levels, strict=True)]
    return ["difference", "low", "high", "verdict", "level"], with_levels


def _interval_note(record: Record) -> str:
    corrected = (
        ", and is corrected for the number of comparisons (Bonferroni)"
        if kind_of(record).corrects_for_comparisons
        else ""
    )
    return f"The interval covers {coverage_text(kind_of(record).current_verdict())}{corrected}."


def _target_text(target: str | None) -> str:
    """A target's name, in quotes if it is also the name of one of our summaries."""
    return f"“{target}”" if target in ("overall", "average") else target or "overall"


def accuracies(record: Record, first_column: str) -> Table:
    columns, rows = accuracy_columns(record), []
    for name, trials in kind_of(record).tested_groups().items():
        results = [trial.results["test"].accuracies for trial in trials]
        means = [fmean(each[target][shot] for each in results for target in targets) for _, targets, shot in columns]
        rows.append([name, str(len(trials)), *map(score_text, means)])
    header = [first_column, "seeds", *(f"{label} {shot}-shot" for label, _, shot in columns)]
    best = frozenset(
        (place, column)
        for column in range(2, len(header))
        for place, row in enumerate(rows)
        if float(row[column]) == max(float(other[column]) for other in rows)
    )
    over = {column: label for column, (label, _, _) in enumerate(columns, start=2)}
    note = "Means over seeds. The highest in a column need not be detectably better: the paired differences tell."
    return Table("Accuracy on the test images (%)", header, rows, note, best, over)


def accuracy_columns(record: Record) -> list[tuple[str, list[str], int]]:
    """Each column of accuracies: its label, the targets that it averages, and its shot."""
    targets = [name for name, info in record.manifest.targets.items() if "test" in info.parts]
    averaged = {_target_text(name): [name] for name in targets} | ({"average": targets} if len(targets) > 1 else {})
    return [(label, averaged[label], shot) for label in averaged for shot in record.manifest.study.evaluation.shots]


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
    of_arms: dict[str, Axis] = {}
    arms = [study.arm_settings(arm).dotted() for arm in study.arms]
    for name in study.set_by_arms():
        values = (settings[name] for settings in arms if name in settings)
        of_arms[name] = list({repr(value): value for value in values}.values())
    for name, axis in (study.space | study.tune | of_arms).items():
        group, _, key = name.partition(".")
        owner = getattr(study.trial, group)
        field = type(owner).model_fields.get(key) if isinstance(owner, Settings) else None
        tried = f"tuned: {axis_text(axis)}" if name in study.tune else axis_text(axis)
        meaning = " ".join(((field and field.description) or "").replace("`", "").split())
        rows.append([setting_text(name), name, tried, meaning])
    return Table("What is varied", ["name", "setting", "values", "meaning"], rows)


def datasets(record: Record) -> Table:
    manifest, rows = record.manifest, []
    named = [("source", "training", manifest.source)] if manifest.source else []
    named += [(name, manifest.study.targets[name].role, info) for name, info in manifest.targets.items()]
    for name, role, info in named:
        parts = info.parts.get("select"), info.parts.get("test")
        counts = len(info.classes), info.images, *parts, info.groups, info.skipped_images
        rows.append([name, role, *(str(count or "") for count in counts), info.fingerprint])
    header = ["dataset", "role", "classes", "images", "select", "test", "groups", "skipped", "fingerprint"]
    return Table("Data", header, rows, " ".join(f"{name}: {note}" for name, _, info in named for note in info.notes))


def distinct_comparisons(record: Record) -> list[Comparison]:
    """The current comparisons. With one target, those on it are left out, as they repeat the overall ones."""
    found = kind_of(record).comparisons()
    several_targets = len({each.target for each in found if each.target}) > 1
    return [each for each in found if several_targets or each.target is None]


def _whole_rows(rows: list[int], header: list[str]) -> frozenset[tuple[int, int]]:
    return frozenset(product(rows, range(len(header))))
