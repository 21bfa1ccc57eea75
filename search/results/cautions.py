"""Cautions: what limits a study's answer, or may have flattered it."""

import os
from collections.abc import Iterator

from cdcls.data.public_sets import seen_in_pretraining
from cdcls.errors import counted, first_few
from search.kinds import kind_of
from search.labels import duration_text, value_text
from search.record import Manifest, Record, ranking
from search.results.explanations import proxy_agreement, rung_agreement
from search.study import Range
from search.study.space import contains, size


def cautions(record: Record) -> list[str]:
    return [
        *_trial_cautions(record),
        *_budget_cautions(record.manifest),
        *_code_cautions(record),
        *dropped_parameter_cautions(record.manifest),
        *used_image_cautions(record.manifest),
        *_data_cautions(record.manifest),
        *_early_score_cautions(record),
        *_test_cautions(record),
        *_space_cautions(record),
    ]


def _trial_cautions(record: Record) -> Iterator[str]:
    if record.manifest.error:
        yield record.manifest.error
    endings: dict[str, list[int]] = {}
    for trial in sorted(record.trials, key=lambda trial: trial.kind != "lost"):
        if trial.error:
            ending = f"dropped {trial.error}." if trial.state == "dropped" else f"failed: {trial.error}"
            endings.setdefault(ending, []).append(trial.number)
    for ending, numbers in list(endings.items())[:5]:
        subject = "Trials" if len(numbers) > 1 else "Trial"
        yield f"{subject} {first_few(numbers)} {ending}"
    if any(trial.error and trial.state == "complete" for trial in record.trials):
        yield (
            "A trial could not be scored on the test images, so the comparisons leave it out. Run the same command "
            "again to retry it."
        )
    for name, seeds in kind_of(record).candidates().items():
        if lost := sum(seed.state in ("failed", "dropped") for seed in seeds):
            yield (
                f"{name} is judged without {lost} of its {counted(len(seeds), 'seed')}, which failed or were dropped. "
                "That may flatter it. Fix the cause, and run the study with a new --out and with --reuse set to this "
                "folder."
            )


def _budget_cautions(manifest: Manifest) -> Iterator[str]:
    cuts, asked, limits = manifest.cuts, manifest.study.confirm, []
    if cuts.finalists and cuts.finalists < asked.finalists:
        limits.append(f"only {counted(cuts.finalists, 'finalist')} of {asked.finalists}")
    if cuts.seeds and cuts.seeds < asked.seeds:
        limits.append(f"only {counted(cuts.seeds, 'seed')} of {asked.seeds} for a finalist")
    if cuts.out_of_time:
        limits.append("only some of its trainings")
    elif cuts.no_added_seeds:
        limits.append("no more seeds for an undecided comparison")
    if limits:
        yield f"The budget left time for {', and '.join(limits)}. Raise search.budget to go on."
    budget, taken = manifest.study.search.budget, sum(launch.seconds for launch in manifest.launches)
    if budget and taken > 1.1 * budget:
        yield f"The study has taken {duration_text(taken)}, which is more than its budget of {duration_text(budget)}."


def _code_cautions(record: Record) -> Iterator[str]:
    if modules := record.manifest.accepted_changes:
        changed = first_few(modules)
        yield (
            f"Your code changed while the study ran ({changed}), so earlier and later trials may not compare. If the "
            "change affects the results, run the study again with a new --out."
        )
    if len({launch.arithmetic for launch in record.manifest.launches if launch.hardware}) > 1:
        yield (
            "cdcls was upgraded during this study to a version that gives different numbers, so earlier and later "
            "trials may not compare. To rule that out, run the study again with a new --out."
        )


def dropped_parameter_cautions(manifest: Manifest) -> Iterator[str]:
    for name in manifest.dropped_at_evaluation:
        yield (
            f"{name} learns parameters of its own, and evaluation and exports leave them out. If they should stay, "
            "register them as a parametrization in `prepare`. If not, set `training_only = True` in its class."
        )


def _early_score_cautions(record: Record) -> Iterator[str]:
    rungs = record.manifest.study.rungs()
    misleading = [rung for rung in rungs if rung_agreement(record, rung).misleads]
    if misleading and any(trial.state == "pruned" for trial in record.trials):
        right, wrong = rung_agreement(record, misleading[-1])
        later = [rung for rung in rungs if rung > misleading[-1]]
        remedy = f"search.first_rung: {later[0]}" if later else "search.early_stopping: none"
        yield (
            f"Scores at epoch {misleading[-1]} put {wrong} of {right + wrong} pairs of complete trials in the wrong "
            f"order, so early stopping may have pruned the best trials. Search again with `{remedy}`."
        )
    if proxy_agreement(record).misleads:
        yield (
            "The proxy ranked most pairs of confirmed trials the wrong way round, so the search may have missed the "
            "best settings. The verdict itself holds. Search again with a `search.proxy` closer to the full training."
        )


def _test_cautions(record: Record) -> Iterator[str]:
    manifest = record.manifest
    if kind_of(record).trial_kind == "search" and not manifest.has("test"):
        yield (
            "No target has test images, so the best model is scored only on the images that chose it, which "
            "flatters it. Give a target `role: split` or `role: test`, and run the study with a new --out."
        )
    if len(manifest.verdicts) > 1 and manifest.has("test"):
        uses = len(manifest.verdicts)
        yield (
            f"The study was extended, so its test images have given {uses} verdicts. Each further one makes a lucky "
            "result more likely. Check the final model on new images with `cdcls evaluate`."
        )


def _space_cautions(record: Record) -> Iterator[str]:
    seeds, searched = kind_of(record).best_seeds(), ranking.trials_of_kind(record, "search")
    if not seeds or not record.manifest.study.space or record.manifest.state != "finished":
        return
    winner, study = ranking.original(record, seeds[0]), record.manifest.study
    exhausted, points = record.manifest.exhausted == ranking.space_digest(record), size(study.space)
    if study.search.sampler == "grid" and not exhausted and len(searched) < points:
        yield (
            f"The grid was cut short: it has up to {points:,} points, and search.trials is {study.search.trials}. The "
            f"last values of {next(iter(study.space))} may not have been tried. Raise search.trials to go on."
        )
    for name, axis in study.space.items():
        values = [trial.settings.dotted().get(name) for trial in searched if trial.score is not None]
        value = winner.params.get(name) if winner.kind == "search" else None
        if value is not None and not contains(axis, value):
            yield (
                f"The winner's {name}, {value_text(value)}, is no longer in `space`, which changed after that trial "
                "ran. To rule that value out, run the study with a new --out."
            )
        if isinstance(axis, Range) and axis.low < axis.high:
            natural_end = name in ("cls.block", "cls.seed")  # no block lies beyond the last, and no seed is better
            if contains(axis, value) and not natural_end and not 0.05 < axis.position(value) < 0.95:
                yield f"The winner's {name}, {value_text(value)}, is at the edge of its range. Try a wider one."
            places = [axis.position(value) for value in values]
            if places and max(places) - min(places) < 0.5:
                yield (
                    f"{name} was hardly explored: the trials cover less than half of its range. Raise search.trials, "
                    "or add values to search.first."
                )
        elif isinstance(axis, list):
            tried = set(map(value_text, values))
            untried = [text for text in map(value_text, axis) if text not in tried]
            if not exhausted and 3 * len(untried) >= len(axis):
                yield (
                    f"{name} was hardly explored: no trial has {first_few(untried)}. Raise search.trials, or add "
                    "these values to search.first."
                )


def used_image_cautions(manifest: Manifest) -> Iterator[str]:
    """Where a model may have met its test images."""
    if manifest.met_in_test:
        yield (
            f"This study is from an earlier release, which let {counted(manifest.met_in_test, 'test image')} train or "
            "choose its models. That flatters them. For a fair test, run it with a new --out."
        )
    for name in manifest.unread_origins:
        yield (
            f"chosen_by: {os.path.basename(name)} was not found, so the images that chose these settings may be among "
            "the test images. Correct that path, and run the study with a new --out."
        )


def _data_cautions(manifest: Manifest) -> Iterator[str]:
    if both := [name for name, target in manifest.study.targets.items() if target.role == "both"]:
        yield (
            f"With `role: both`, the selection images of {first_few(both)} are also the test images, which flatters "
            "the winner. For a fair test, set `role: split`, and run the study with a new --out."
        )
    for name, info in manifest.targets.items():
        yield from (f"{name}: {caution}" for caution in seen_in_pretraining(info.classes))
    for name, described in [("source", manifest.source), *manifest.targets.items()]:
        if described and (described.skipped_images or described.skipped_classes):
            classes = counted(len(described.skipped_classes), "class")
            yield (
                f"{name}: left out {counted(described.skipped_images, 'image')} as unusable and {classes} as too "
                "small, so the results do not cover them. Run `cdcls data check` on that dataset to see which."
            )
