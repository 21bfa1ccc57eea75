"""The tables of a study, as text cells. The terminal, the page, CSV, Markdown and LaTeX all show these."""

from statistics import fmean
from typing import NamedTuple

from cdcls.score import mean_accuracy
from search.record import Record, Trial
from search.results.answer import coverage_text, current_comparisons, distinct_comparisons, test_score
from search.results.labels import score_text, setting_text, value_text
from search.schedule import ranking


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""


def all_tables(record: Record) -> dict[str, Table]:
    """The most telling first. Those without rows are left out."""
    tables = {
        "arms": arms(record),
        "published": published(record),
        "comparisons": comparisons(record),
        "confirmation": confirmation(record),
        "uneven": uneven(record),
        "leaderboard": leaderboard(record),
    }
    return {name: table for name, table in tables.items() if table.rows}


def leaderboard(record: Record) -> Table:
    def order(trial: Trial) -> tuple[object, ...]:
        return (
            trial.state != "complete",
            trial.state == "failed",
            -len(trial.curve) * (trial.state == "pruned"),
            -(trial.score or 0),
        )

    def values(trial: Trial) -> list[str]:
        own = trial.settings.dotted()
        return ["" if name in trial.untuned else value_text(own.get(name, "")) for name in shown]

    study = record.head.study
    shown = [*(study.space if record.head.kind == "search" else ["train.seed"]), *study.tune]
    rows = [
        [str(trial.number), trial.name, trial.state, str(len(trial.curve)), score_text(trial.score), *values(trial)]
        for trial in sorted((trial for trial in record.trials if trial.kind != "confirm"), key=order)
    ]
    header = ["trial", "name", "state", "epochs", "score", *map(setting_text, shown)]
    return Table("Leaderboard", header, rows, "Scores are on selection images. Only complete trials rank.")


def uneven(record: Record) -> Table:
    rows = [
        [str(trial.number), trial.name, part, score_text(result.score), score_text(mean_accuracy(result.uneven))]
        for trial in record.trials
        for part, result in trial.results.items()
        if result.uneven
    ]
    note = "These heads learn from the queries, and so gain from balanced ones. Real queries seldom are."
    return Table("Transductive trials", ["trial", "name", "images", "balanced", "uneven"], rows, note)


def confirmation(record: Record) -> Table:
    verdict, rows = ranking.current_verdict(record), []
    for trial in ranking.finalists(record):
        if seeds := ranking.seeds_of(record, trial):
            each = " ".join(score_text(seed.score) if seed.state == "complete" else seed.state for seed in seeds)
            tested = test_score(record, verdict.groups.get(trial.name, [])) if verdict else None
            rows.append(
                [trial.name, score_text(trial.score), score_text(ranking.mean_score(seeds)), each, score_text(tested)]
            )
    note = "The winner is picked by its confirmed score. Only then are it and the controls tested."
    return Table("Confirmation", ["name", "in the search", "confirmed", "per seed", "test"], rows, note)


def comparisons(record: Record) -> Table:
    rows = [
        [
            each.name,
            each.against,
            each.target or "overall",
            f"{each.difference:+.2f}",
            f"{each.low:+.2f} to {each.high:+.2f}",
            each.verdict,
            f"{each.episode_ci95:.2f}",
        ]
        for each in distinct_comparisons(record)
    ]
    note = f"The interval covers {coverage_text(record)}"
    note += ", and is corrected for the number of comparisons (Bonferroni)" * (record.head.kind == "ablation")
    note += '. "episodes ±" is the customary 95% interval, which covers only the sampling of episodes.'
    header = ["name", "against", "target", "difference", "95% interval", "verdict", "episodes ±"]
    return Table("Paired differences on the test images", header, rows, note)


def arms(record: Record) -> Table:
    targets = [name for name, facts in record.head.targets.items() if "test" in facts.parts]
    differences = {(each.name, each.target): each for each in current_comparisons(record)}
    rows = []
    for name, trials in _tested_arms(record).items():
        means = [
            fmean(mean_accuracy({target: trial.results["test"].accuracies[target]}) for trial in trials)
            for target in targets
        ]
        cells = []
        for target, mean in zip([*targets, None], [*means, fmean(means)], strict=True):
            found = differences.get((name, target))
            detected = found and not found.low <= 0 <= found.high
            cells.append(
                f"{mean:.2f}"
                + (
                    f" ({found.difference:+.2f} ± {found.high - found.difference:.2f}){'*' * bool(detected)}"
                    if found
                    else ""
                )
            )
        rows.append(
            [name, str(len(trials)), *cells, differences[name, None].against if (name, None) in differences else ""]
        )
    note = "In brackets: the paired difference and its corrected 95% interval. A star marks one that excludes zero."
    return Table("Accuracy on the test images", ["arm", "seeds", *targets, "average", "against"], rows, note)


def published(record: Record) -> Table:
    study, rows = record.head.study, []
    for name, trials in _tested_arms(record).items():
        by_shot = [shots for trial in trials for shots in trial.results["test"].accuracies.values()]
        for shot, figure in study.published.get(name, {}).items():
            if shot in study.evaluation.shots:
                rows.append([name, str(shot), score_text(fmean(shots[shot] for shots in by_shot)), score_text(figure)])
    note = "Comparable only on the paper's backbone and data: miniImageNet to CropDiseases, EuroSAT, ISIC and ChestX."
    return Table("Beside the paper", ["arm", "shots", "ours", "paper"], rows, note)


def _tested_arms(record: Record) -> dict[str, list[Trial]]:
    groups = ranking.arms(record) if record.head.kind == "ablation" else {}
    tested = {name: [trial for trial in trials if "test" in trial.results] for name, trials in groups.items()}
    return {name: trials for name, trials in tested.items() if trials}
