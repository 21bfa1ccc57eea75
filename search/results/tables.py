"""The tables of a study, as text cells. The terminal, the page, CSV, Markdown and LaTeX all show these."""

from collections.abc import Mapping, Sequence
from itertools import product
from statistics import fmean
from typing import NamedTuple

from cdcls.data.episodes import mean_accuracy
from cdcls.schema import Settings
from search.labels import axis_text, level_text, params_text, score_text, setting_text, value_text
from search.record import Comparison, Record, Trial, ranking
from search.record.entries import UNTUNED_CONTROLS, Accuracy
from search.results.outcome import Outcome, Scored
from search.study import Axis

# Leave-one-target-out: how a winner chosen on the other targets does on each one, from stored selection scores.

CAVEAT = (
    "The sampler, early stopping and tuning saw all the targets, so this flatters what a new domain would get. "
    "Scores are one seed's, on selection images."
)


class LeftOut(NamedTuple):
    target: str
    trial: int  # that the other targets choose
    name: str
    score: float  # of that trial on this target
    stock: float | None  # of the untrained model
    best: float  # of any trial


def leave_one_target_out(record: Record) -> list[LeftOut]:
    targets = [name for name, info in record.manifest.targets.items() if "select" in info.parts]
    trials = ranking.ranked_with_controls(record)
    if len(targets) < 2 or len(trials) < 2:
        return []
    trials.sort(key=lambda trial: trial.number)  # or a tie would go to the better on all targets
    scores = [{target: _score(trial, target) for target in targets} for trial in trials]
    stock = next((each for trial, each in zip(trials, scores, strict=True) if trial.name in UNTUNED_CONTROLS), {})
    rows = []
    for target in targets:
        elsewhere = [fmean(score for name, score in each.items() if name != target) for each in scores]
        index, best = elsewhere.index(max(elsewhere)), max(each[target] for each in scores)
        chosen = trials[index]
        rows.append(LeftOut(target, chosen.number, chosen.name, scores[index][target], stock.get(target), best))
    return rows


def _score(trial: Trial, target: str) -> float:
    return mean_accuracy({target: trial.results["select"].accuracies[target]})


class Table(NamedTuple):
    """A table of text. A cell holds one number or one text, so that a spreadsheet can take it."""

    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""
    best: frozenset[tuple[int, int]] = frozenset()  # (row, column) of the cells to set in bold
    over: dict[int, str] = {}  # column → the start of its header, which neighbours may share as a line above
    intervals: dict[tuple[int, int], tuple[str, str]] = {}  # (row, column) → the ends of the cell's 95% interval

    def rows_with_intervals(self) -> list[list[str]]:
        """The rows for a reader: a cell is followed by its interval."""
        rows = [list(row) for row in self.rows]
        for (row, column), (low, high) in self.intervals.items():
            rows[row][column] += f" ({low} to {high})"
        return rows


def all_tables(outcome: Outcome) -> dict[str, Table]:
    """The study's tables that have rows, the most telling first."""
    record = outcome.record
    tables = {"axes": axes(outcome), "models": models(outcome)}
    if record.manifest.study.arms:
        tables |= {"arm-settings": arm_settings(record), "arms": accuracies(outcome, "arm")}
        tables |= {} if outcome.axes else {"contrasts": contrasts(outcome)}
    else:
        tables["accuracy"] = accuracies(outcome, "name")
    tables |= {
        "published": published(outcome),
        "comparisons": comparisons(outcome),
        "confirmation": confirmation(outcome),
        "transfer": transfer(record),
        "uneven": uneven(record),
        "leaderboard": leaderboard(outcome),
    }
    return {name: table for name, table in tables.items() if table.rows}


def leaderboard(outcome: Outcome) -> Table:
    record, study = outcome.record, outcome.record.manifest.study
    shown, targets = [*_telling_settings(outcome), *study.tune], _selection_targets(record)
    trials = sorted((trial for trial in record.trials if trial.kind not in ("confirm", "lost")), key=_standing)
    rows = [
        [
            str(trial.number),
            trial.name,
            trial.state,
            str(len(trial.curve)),
            score_text(trial.score),
            *_setting_cells(record, trial, shown),
            *_target_cells(trial, targets),
        ]
        for trial in trials
    ]
    header = ["trial", "name", "state", "epochs", "score", *map(setting_text, shown), *map(_target_title, targets)]
    note = (
        "A score is the accuracy (%) on the selection images, after the number of epochs shown. Only complete trials "
        "are ranked."
    )
    if study.search.proxy:
        note += " All these ran under the proxy, so their scores do not compare with the confirmed ones."
    return Table("Leaderboard", header, rows, note, _whole_rows(_best_rows(outcome, trials), header))


def _telling_settings(outcome: Outcome) -> list[str]:
    """The settings that tell the trials apart, beside their names."""
    return list(outcome.record.manifest.study.space) if outcome.kind.trial_kind == "search" else ["train.seed"]


def _selection_targets(record: Record) -> list[str]:
    """The targets that get a column each. A single one would repeat the score."""
    targets = [name for name, info in record.manifest.targets.items() if "select" in info.parts]
    return targets if len(targets) > 1 else []


def _target_title(target: str) -> str:
    return f"on {target}"


def _target_cells(trial: Trial, targets: list[str]) -> list[str]:
    selected = trial.results.get("select") if trial.state == "complete" else None
    return [score_text(selected.score_on(target) if selected else None) for target in targets]


def _best_rows(outcome: Outcome, trials: list[Trial]) -> list[int]:
    return [row for row, trial in enumerate(trials) if outcome.best_model and trial is outcome.best_model.trial]


def every_trial(outcome: Outcome) -> Table:
    """All trials, confirmations too. Scores that do not compare have separate columns, so any order is fair."""
    record, study = outcome.record, outcome.record.manifest.study
    shown = list(dict.fromkeys([*_telling_settings(outcome), *study.set_by_arms(), *study.tune]))
    trials, targets, rows = sorted(record.trials, key=_standing), _selection_targets(record), []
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
        rows[-1] += _target_cells(trial, targets)
    header = ["trial", "name", "kind", "state", "epochs", "score", "proxy", "early", "test", *map(setting_text, shown)]
    header += map(_target_title, targets)
    filled = [column for column in range(len(header)) if any(row[column] for row in rows)]
    header, rows = [header[column] for column in filled], [[row[column] for column in filled] for row in rows]

    meanings = {
        "score": "“score” is the final accuracy (%) on the selection images.",
        "proxy": "“proxy” is the final accuracy on the selection images under the proxy.",
        "early": "“early” is the last score of a trial that did not finish, and compares only at equal epochs.",
        "test": "“test” is the accuracy on the test images.",
    }
    note = " ".join(meanings[title] for title in header if title in meanings)
    tested = {
        (row, header.index("test")): outcome.trial_accuracies[trial.number]
        for row, trial in enumerate(trials)
        if trial.number in outcome.trial_accuracies
    }
    bold = _whole_rows(_best_rows(outcome, trials), header)
    return Table("Every trial", header, rows, note, bold, intervals=_interval_cells(tested))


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


def confirmation(outcome: Outcome) -> Table:
    record, rows = outcome.record, []
    if not ranking.trials_of_kind(record, "confirm"):
        return Table("Confirmation", [], [])
    candidates = outcome.kind.candidates()
    if not outcome.is_earlier:  # the seeds that were tested may be those of an earlier release
        candidates |= {name: group.seeds for name, group in outcome.groups.items() if len(group.seeds) > 1}
    groups = [seeds for seeds in candidates.values() if seeds]
    most = max(map(len, groups), default=0)
    for seeds in groups:
        trial = ranking.original(record, seeds[0])
        each = [score_text(seed.score) if seed.state == "complete" else seed.state for seed in seeds]
        scores = map(score_text, (trial.score, ranking.mean_score(seeds)))
        rows.append([trial.name, *scores, *each, *[""] * (most - len(each))])
    searched = "under the proxy" if record.manifest.study.search.proxy else "in the search"
    header = ["name", searched, "confirmed", *(f"seed {index + 1}" for index in range(most))]
    winner = [place for place, row in enumerate(rows) if outcome.best_settings and row[0] == outcome.best_settings.name]
    note = (
        "The best settings have the highest confirmed score, which is the mean of their seeds on the selection images. "
        "A finalist's seeds are all fresh, because its score in the search was picked for being high."
    )
    return Table("Confirmation", header, rows, note, _whole_rows(winner, header))


def comparisons(outcome: Outcome) -> Table:
    """With one target, the comparisons on it are left out, as they repeat the overall ones."""
    several_targets = len({each.target for each in outcome.comparisons if each.target}) > 1
    shown = outcome.comparisons if several_targets else outcome.overall
    columns, cells = _intervals(shown)
    rows = [
        [each.name, each.against, _target_text(each.target), *interval, f"{each.episode_ci95:.2f}"]
        for each, interval in zip(shown, cells, strict=True)
    ]
    note = interval_note(outcome)
    note += ' "episodes ±" is the customary 95% interval, which covers only the sampling of episodes.'
    header = ["name", "against", "target", *columns, "episodes ±"]
    return Table("Paired differences on the test images", header, rows, note)


def contrasts(outcome: Outcome) -> Table:
    columns, cells = _intervals(outcome.overall)
    rows = [[each.name, each.against, *interval] for each, interval in zip(outcome.overall, cells, strict=True)]
    title = "Arm against arm, over all targets and shots"
    return Table(title, ["arm", "against", *columns], rows, interval_note(outcome))


def axes(outcome: Outcome) -> Table:
    columns, cells = _intervals([each.comparison for each in outcome.axes])
    rows = [
        [each.name, value_text(each.best), value_text(each.worst), *interval]
        for each, interval in zip(outcome.axes, cells, strict=True)
    ]
    note = (
        "The best and worst values were picked on the selection images, and their difference is from the test images. "
        "Each interval is corrected for the pairs of values that could have been picked."
    )
    return Table("Which axes matter", ["axis", "best", "worst", *columns], rows, note)


def _intervals(shown: list[Comparison]) -> tuple[list[str], list[list[str]]]:
    """A header, and each comparison's cells. The level is in the header, unless the rows differ in it."""
    cells = [
        [*("" if value is None else f"{value:+.2f}" for value in (each.difference, each.low, each.high)), each.verdict]
        for each in shown
    ]
    levels = [level_text(each) for each in shown]
    if len(set(levels)) == 1:
        return ["difference", f"{levels[0]} low", f"{levels[0]} high", "verdict"], cells
    with_levels = [[*row, level] for row, level in zip(cells, levels, strict=True)]
    return ["difference", "low", "high", "verdict", "level"], with_levels


def interval_note(outcome: Outcome) -> str:
    note = "The interval covers the variation between training seeds and between samples of images"
    note += (
        ", and is corrected for the number of comparisons (Bonferroni)."
        if outcome.kind.corrects_for_comparisons
        else "."
    )
    reasons = dict.fromkeys(each.reason for each in outcome.comparisons if each.reason)
    return " ".join([note, *(f"There is no verdict where {reason}." for reason in reasons)])


def _target_text(target: str | None) -> str:
    """A target's name, in quotes if it is also the name of one of our summaries."""
    return f"“{target}”" if target in ("overall", "average") else target or "overall"


def models(outcome: Outcome) -> Table:
    named = [("all targets", outcome.best_model), *(outcome.by_target.items() if len(outcome.by_target) > 1 else ())]
    tested = [(target, model) for target, model in named if model and model.accuracies]
    labels = [[target, str(model.trial.number), params_text(model.chosen)] for target, model in tested]
    table = _accuracy_table(outcome.record, ["best for", "trial", "with"], labels, [model for _, model in tested])
    note = "Each is one checkpoint, chosen on the selection images. Its 95% interval covers the sample of images."
    return table._replace(title="The best models on the test images (%)", note=note, best=frozenset())


def accuracies(outcome: Outcome, first_column: str) -> Table:
    groups = outcome.tested_groups
    labels = [[group.name, str(len(group.seeds))] for group in groups]
    note = (
        "Means over seeds, with 95% intervals that cover seeds and images. The rows share their images, so judge a "
        "lead by the paired differences."
    )
    table = _accuracy_table(outcome.record, [first_column, "seeds"], labels, groups)
    return table._replace(title="Each setting's accuracy on the test images (%)", note=note)


def _accuracy_table(record: Record, titles: list[str], labels: list[list[str]], scored: Sequence[Scored]) -> Table:
    """A row for each of the `scored`, after its `labels`, and a column for each target and shot."""
    names = [name for name, info in record.manifest.targets.items() if "test" in info.parts]
    targets: list[str | None] = [*names, None] if len(names) > 1 else [*names]
    columns = dict(enumerate(product(targets, record.manifest.study.evaluation.shots), start=len(titles)))
    found = {
        (row, column): each.accuracy(target, shot) if target or all(map(each.accuracy, names)) else None
        for row, each in enumerate(scored)
        for column, (target, shot) in columns.items()
    }
    values = {at: each.accuracy for at, each in found.items() if each}
    rows = [
        [*label, *(score_text(values.get((row, column))) for column in columns)] for row, label in enumerate(labels)
    ]
    over = {column: _target_text(target) if target else "average" for column, (target, _) in columns.items()}
    header = [*titles, *(f"{over[column]} {shot}-shot" for column, (_, shot) in columns.items())]
    highest = {column: max((values[at] for at in values if at[1] == column), default=None) for column in columns}
    best = frozenset(at for at, value in values.items() if value == highest[at[1]])
    return Table("", header, rows, "", best, over, _interval_cells(found))


def _interval_cells(cells: Mapping[tuple[int, int], Accuracy | None]) -> dict[tuple[int, int], tuple[str, str]]:
    return {at: (f"{each.low:.1f}", f"{each.high:.1f}") for at, each in cells.items() if each and each.low is not None}


def group_means(outcome: Outcome) -> Table:
    """One figure for each arm, control or finalist, the best first."""
    tested = [(group, overall) for group in outcome.groups.values() if (overall := group.accuracy())]
    tested.sort(key=lambda pair: -(pair[0].score or 0))
    rows = [
        [group.name, str(len(group.seeds)), score_text(group.score), score_text(each.accuracy)]
        for group, each in tested
    ]
    intervals = _interval_cells({(row, 3): each for row, (_, each) in enumerate(tested)})
    return Table("Means over seeds", ["name", "seeds", "selection", "test"], rows, intervals=intervals)


def published(outcome: Outcome) -> Table:
    study, ours = outcome.record.manifest.study, {}
    rows: list[list[str]] = []
    for group in outcome.tested_groups:
        for shot, figure in study.published.get(group.name, {}).items():
            if tested := group.accuracy(shot=shot):
                ours[len(rows), 2] = tested
                rows.append([group.name, str(shot), score_text(tested.accuracy), score_text(figure)])
    note = "Comparable only on the paper's backbone and data: miniImageNet to CropDiseases, EuroSAT, ISIC and ChestX."
    return Table("Beside the paper", ["arm", "shots", "ours", "paper"], rows, note, intervals=_interval_cells(ours))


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
    return Table("Data", header, rows, "`cdcls data check` has the notes on each dataset, which may name its images.")


def _whole_rows(rows: list[int], header: list[str]) -> frozenset[tuple[int, int]]:
    return frozenset(product(rows, range(len(header))))
