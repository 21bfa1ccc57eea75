"""The tables of a study. The terminal, the page, CSV, Markdown and LaTeX all show these."""

from collections.abc import Sequence
from typing import Any

from cdcls.data.episodes import Accuracy
from cdcls.markup import Cell, Table, as_cell
from cdcls.schema import Settings
from search.labels import axis_text, level_text, params_text, score_text, setting_text, value_text
from search.record import Comparison, Record, Trial, ranking
from search.results.outcome import Outcome, Scored, columns_of, targets_with

Row = dict[str, Any]


def all_tables(outcome: Outcome) -> dict[str, Table]:
    """The study's tables that have rows, by their files' names, the most telling first."""
    has_arms = bool(outcome.record.manifest.study.arms)
    tables = {
        "axes": axes(outcome),
        "models": models(outcome),
        "arm-settings": arm_settings(outcome),
        "arms" if has_arms else "accuracy": accuracies(outcome, "arm" if has_arms else "name"),
        "contrasts" if has_arms else "comparisons": comparisons(outcome),
        "published": published(outcome),
        "confirmation": confirmation(outcome),
        "transfer": transfer(outcome),
        "leaderboard": leaderboard(outcome),
    }
    return {name: table for name, table in tables.items() if table.rows}


def leaderboard(outcome: Outcome) -> Table:
    rows = []
    for trial in sorted((each for each in outcome.record.trials if each.kind not in ("confirm", "lost")), key=_order):
        row = {"trial": trial.number, "name": trial.name} | columns_of(trial) | {"score": score_text(trial.score)}
        rows.append(_completed(outcome, trial, row))
    note = (
        "A score is the accuracy (%) on the selection images, after the number of epochs shown. Only complete trials "
        "are ranked."
    )
    if outcome.record.manifest.study.search.proxy:
        note += " All these ran under the proxy, so their scores do not compare with the confirmed ones."
    return Table("Leaderboard", rows, note)


def every_trial(outcome: Outcome) -> Table:
    """All trials, confirmations too. Scores that do not compare have separate columns, so any order is fair."""
    meanings = {
        "score": "“score” is the final accuracy (%) on the selection images.",
        "proxy": "“proxy” is the final accuracy on the selection images under the proxy.",
        "early": "“early” is the last score of a trial that did not finish, and compares only at equal epochs.",
        "test": "“test” is the accuracy on the test images.",
    }
    rows, set_by_arms = [], outcome.record.manifest.study.set_by_arms()
    for trial in sorted(outcome.record.trials, key=_order):
        scores: Row = dict.fromkeys(meanings, "")
        scores["early" if trial.state != "complete" else "proxy" if trial.proxy else "score"] = score_text(trial.score)
        if tested := trial.results.get("test"):
            scores["test"] = Cell(score_text(tested.score), _ends(outcome.trial_accuracies.get(trial.number)))
        row = {"trial": trial.number, "name": trial.name, "kind": trial.kind} | columns_of(trial) | scores
        rows.append(_completed(outcome, trial, row, set_by_arms))
    filled = {column for row in rows for column, cell in row.items() if cell.text}
    rows = [{column: cell for column, cell in row.items() if column in filled} for row in rows]
    return Table("Every trial", rows, " ".join(text for column, text in meanings.items() if column in filled))


def _order(trial: Trial) -> tuple[object, ...]:
    """Sorts complete trials first, those at full size before the proxy's, and pruned ones by how far they got."""
    epochs = len(trial.curve) if trial.state == "pruned" else 0
    return trial.state != "complete", trial.proxy, trial.score is None, -epochs, -(trial.score or 0)


def _completed(outcome: Outcome, trial: Trial, row: Row, more_settings: Sequence[str] = ()) -> Row:
    """A trial's row with its settings and its targets. A setting without effect, or yet to be tuned, stays empty."""
    study, own = outcome.record.manifest.study, trial.settings.dotted()
    varied = study.space if outcome.kind.trial_kind == "search" else ["train.seed"]
    hidden = (study.space.keys() | trial.tune.keys()) - trial.params.keys() | trial.untuned.keys()
    for name in [*varied, *more_settings, *study.tune]:
        row[setting_text(name)] = "" if name in hidden else value_text(own.get(name, ""))
    if len(targets := targets_with(outcome.record, "select")) > 1:  # a single one would repeat the score
        selected = trial.results.get("select") if trial.state == "complete" else None
        row |= {f"on {target}": score_text(selected.score_on(target)) if selected else "" for target in targets}
    return _as_cells(row, bold=outcome.best_model is not None and trial is outcome.best_model.trial)


def _as_cells(row: Row, *, bold: bool) -> Row:
    return {column: as_cell(value)._replace(bold=bold) for column, value in row.items()}


def arm_settings(outcome: Outcome) -> Table:
    study, rows = outcome.record.manifest.study, []
    shown, against = study.set_by_arms(), dict(study.pairs() if study.arms else ())
    for arm in study.arms:
        row, own = {"arm": arm}, study.arm_settings(arm).dotted()
        if not outcome.kind.axes():  # whose pairs are picked by their scores
            row["compared with"] = against.get(arm, "")
        rows.append(row | {name: value_text(own.get(name, "")) for name in shown})
    return Table("Each arm's settings", rows, "All other settings are the same.")


def transfer(outcome: Outcome) -> Table:
    rows = [
        {
            "left out": _target_text(each.target),
            "the others choose": each.name,
            "its score": score_text(each.score),
            "starting model": score_text(each.stock),
            "best of any trial": score_text(each.best),
        }
        for each in outcome.left_out
    ]
    note = (
        "The sampler, early stopping and tuning saw all the targets, so this flatters what a new domain would get. "
        "Scores are one seed's, on selection images."
    )
    return Table("Leaving one target out", rows, note)


def confirmation(outcome: Outcome) -> Table:
    record, rows = outcome.record, []
    if not ranking.trials_of_kind(record, "confirm"):
        return Table("Confirmation", [])
    candidates = outcome.kind.candidates()
    if not outcome.is_earlier:  # the seeds that were tested may be those of an earlier release
        candidates |= {name: group.seeds for name, group in outcome.groups.items() if len(group.seeds) > 1}
    searched = "under the proxy" if record.manifest.study.search.proxy else "in the search"
    columns = [f"seed {index + 1}" for index in range(max(map(len, candidates.values()), default=0))]
    for seeds in filter(None, candidates.values()):
        trial = ranking.original(record, seeds[0])
        row = {
            "name": trial.name,
            searched: score_text(trial.score),
            "confirmed": score_text(ranking.mean_score(seeds)),
        }
        row |= dict.fromkeys(columns, "")
        for column, seed in zip(columns, seeds, strict=False):
            row[column] = score_text(seed.score) if seed.state == "complete" else seed.state
        rows.append(_as_cells(row, bold=outcome.best_settings is not None and outcome.best_settings.name == trial.name))
    note = (
        "The best settings have the highest confirmed score, which is the mean of their seeds on the selection images. "
        "A finalist's seeds are all fresh, because its score in the search was picked for being high."
    )
    return Table("Confirmation", rows, note)


def comparisons(outcome: Outcome) -> Table:
    """With one target, the comparisons on it are left out, as they repeat the overall ones."""
    several_targets = len({each.target for each in outcome.comparisons if each.target}) > 1
    rows = [
        {"name": each.name, "against": each.against, "target": _target_text(each.target)}
        | _difference(each)
        | {"episodes ±": f"{each.episode_ci95:.2f}"}
        for each in (outcome.comparisons if several_targets else outcome.overall)
    ]
    note = '"episodes ±" is the customary 95% interval, which covers only the sampling of episodes.'
    return Table("Paired differences on the test images", rows, f"{interval_note(outcome)} {note}")


def axes(outcome: Outcome) -> Table:
    rows = [
        {"axis": each.name, "best": value_text(each.best), "worst": value_text(each.worst)}
        | _difference(each.comparison)
        for each in outcome.axes
    ]
    note = (
        "The best and worst values were picked on the selection images, and their difference is from the test images. "
        "Each interval is corrected for the pairs of values that could have been picked."
    )
    return Table("Which axes matter", rows, note)


def _difference(comparison: Comparison) -> Row:
    points = {"difference": comparison.difference, "low": comparison.low, "high": comparison.high}
    row = {column: "" if value is None else f"{value:+.2f}" for column, value in points.items()}
    return row | {"level": level_text(comparison), "verdict": comparison.verdict}


def interval_note(outcome: Outcome) -> str:
    note = "The interval covers the variation between training seeds and between samples of images"
    if outcome.kind.corrects_for_comparisons:
        note += ", and is corrected for the number of comparisons (Bonferroni)"
    reasons = dict.fromkeys(each.reason for each in outcome.comparisons if each.reason)
    return " ".join([f"{note}.", *(f"There is no verdict where {reason}." for reason in reasons)])


def _target_text(target: str | None) -> str:
    """A target's name, in quotes if it is also the name of one of our summaries."""
    return f"“{target}”" if target in ("overall", "average") else target or "overall"


def models(outcome: Outcome) -> Table:
    named = [("all targets", outcome.best_model), *(outcome.by_target.items() if len(outcome.by_target) > 1 else ())]
    rows = [
        ({"best for": target, "trial": model.trial.number, "with": params_text(model.chosen)}, model)
        for target, model in named
        if model and model.accuracies
    ]
    note = "Each is one checkpoint, chosen on the selection images. Its 95% interval covers the sample of images."
    return _by_target_and_shot(outcome.record, "The best models on the test images (%)", rows, note)


def accuracies(outcome: Outcome, first_column: str) -> Table:
    rows = [({first_column: group.name, "seeds": len(group.seeds)}, group) for group in outcome.tested_groups]
    note = (
        "Means over seeds, with 95% intervals that cover seeds and images. The rows share their images, so judge a "
        "lead by the paired differences."
    )
    table = _by_target_and_shot(outcome.record, "Each setting's accuracy on the test images (%)", rows, note)
    for column in table.over:
        highest = max((float(row[column].text) for row in table.rows if row[column].text), default=None)
        for row in table.rows:
            row[column] = row[column]._replace(bold=row[column].text == score_text(highest))
    return table


def _by_target_and_shot(record: Record, title: str, rows: Sequence[tuple[Row, Scored]], note: str) -> Table:
    """The rows, each with a further column for every target and shot."""
    names, over = targets_with(record, "test"), {}
    for target in [*names, None] if len(names) > 1 else names:
        for shot in record.manifest.study.evaluation.shots:
            heading = _target_text(target) if target else "average"
            over[column := f"{heading} {shot}-shot"] = heading
            for row, scored in rows:
                has_it = target or all(map(scored.accuracy, names))  # a target's own model has no average
                row[column] = _accuracy_cell(scored.accuracy(target, shot) if has_it else None)
    return Table(title, [row for row, _ in rows], note, over)


def _accuracy_cell(tested: Accuracy | None) -> Cell:
    return Cell(score_text(tested.accuracy if tested else None), _ends(tested))


def _ends(tested: Accuracy | None) -> tuple[str, ...]:
    return (f"{tested.low:.1f}", f"{tested.high:.1f}") if tested and tested.low is not None else ()


def group_means(outcome: Outcome) -> Table:
    """One figure for each arm, control or finalist, the best first."""
    rows = [
        {"name": each.name, "seeds": len(each.seeds), "selection": score_text(each.score), "test": _accuracy_cell(mean)}
        for each in sorted(outcome.groups.values(), key=lambda group: -(group.score or 0))
        if (mean := each.accuracy())
    ]
    return Table("Means over seeds", rows)


def published(outcome: Outcome) -> Table:
    rows = [
        {"arm": group.name, "shots": shot, "ours": _accuracy_cell(tested), "paper": score_text(figure)}
        for group in outcome.tested_groups
        for shot, figure in outcome.record.manifest.study.published.get(group.name, {}).items()
        if (tested := group.accuracy(shot=shot)) and not any(seed.settings.uses_unlabelled for seed in group.seeds)
    ]
    note = "Comparable only on the paper's backbone and data: miniImageNet to CropDiseases, EuroSAT, ISIC and ChestX."
    return Table("Beside the paper", rows, note)


def varied_settings(record: Record) -> Table:
    """What the short names in tables and figures stand for. Each arm's values are in `arm_settings`."""
    study, rows = record.manifest.study, []
    values = {name: axis_text(axis) for name, axis in study.space.items()}
    values |= {name: f"tuned: {axis_text(axis)}" for name, axis in study.tune.items()}
    for name, tried in (dict.fromkeys(study.set_by_arms(), "by arm") | values).items():
        group, _, key = name.partition(".")
        owner = getattr(study.trial, group)
        field = type(owner).model_fields.get(key) if isinstance(owner, Settings) else None
        meaning = " ".join(((field and field.description) or "").replace("`", "").split())
        rows.append({"name": setting_text(name), "setting": name, "values": tried, "meaning": meaning})
    return Table("What is varied", rows)


def datasets(record: Record) -> Table:
    manifest, rows = record.manifest, []
    named = [("source", "training", manifest.source)] if manifest.source else []
    named += [(name, manifest.study.targets[name].role, info) for name, info in manifest.targets.items()]
    for name, role, info in named:
        row: Row = {"dataset": name, "role": role, "classes": len(info.classes), "images": info.images}
        row |= {part: info.parts.get(part, "") for part in ("select", "test")}
        row |= {"groups": info.groups or "", "skipped": info.skipped_images or "", "fingerprint": info.fingerprint}
        rows.append(row)
    return Table("Data", rows, "`cdcls data check` has the notes on each dataset, which may name its images.")
