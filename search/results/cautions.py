"""Cautions: what limits a study's answer, or may have flattered it."""

from collections import Counter
from collections.abc import Iterator

from cdcls.data.published_counts import seen_in_pretraining
from cdcls.errors import counted, first_few
from search.kinds import kind_of
from search.record import Manifest, Record, ranking
from search.study import Range
from search.study.space import contains, size
from search.wording.labels import value_text


def cautions(record: Record) -> list[str]:
    return [
        *_trial_cautions(record),
        *_seed_cautions(record),
        *_budget_cautions(record.manifest),
        *_code_cautions(record),
        *dropped_parameter_cautions(record.manifest),
        *used_image_cautions(record.manifest),
        *_data_cautions(record),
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


def _seed_cautions(record: Record) -> Iterator[str]:
    verdict = kind_of(record).current_verdict()
    if record.manifest.source and verdict and verdict.comparisons and not verdict.varies_seeds:
        yield (
            "Seeds were not varied, so the intervals leave out how much a score changes from one training to the "
            "next. In an ablation, set `seeds: 3`. In a search, set `confirm.seeds: 3`, and `confirm.finalists` to 1 "
            "or more."
        )


def _budget_cautions(manifest: Manifest) -> Iterator[str]:
    cuts, asked, limits = manifest.cuts, manifest.study.confirm, []
    if cuts.finalists and cuts.finalists < asked.finalists:
        limits.append(f"only {counted(cuts.finalists, 'finalist')} of {asked.finalists}")
    if cuts.seeds and cuts.seeds < asked.seeds:
        limits.append(f"only {counted(cuts.seeds, 'seed')} of {asked.seeds} for a finalist")
    if cuts.no_added_seeds:
        limits.append("no more seeds for an undecided comparison")
    if limits:
        yield f"The budget left time for {', and '.join(limits)}. Raise search.budget to go on."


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


def used_image_cautions(manifest: Manifest) -> Iterator[str]:
    """Cautions on images that a model has met before it is scored on them."""
    for part, count in manifest.source_in_targets.items():
        if count:
            images = counted(count, "test image" if part == "test" else "selection image")
            yield (
                f"The source holds {images} of the targets, which flatters every trained model. Leave them out of the "
                "source with `exclude`, and run the study with a new --out."
            )
    if manifest.inherited_in_test:
        images = counted(manifest.inherited_in_test, "test image")
        yield (
            f"{images} trained or chose the model that this study starts from, "
            "which flatters it. Test on images that are new to it."
        )
    for name in manifest.unread_origins:
        yield (
            f"chosen_by: {name} was not found, so the images that chose these settings may be among the test images. "
            "Correct that path, and run the study with a new --out."
        )


def _data_cautions(record: Record) -> Iterator[str]:
    manifest = record.manifest
    if both := [name for name, target in manifest.study.targets.items() if target.role == "both"]:
        yield (
            f"With `role: both`, the selection images of {first_few(both)} are also the test images, which flatters "
            "the winner. For a fair test, set `role: split`, and run the study with a new --out."
        )
    elif manifest.shared_images:
        yield (
            f"The selection and test images have {counted(manifest.shared_images, 'image')} in common, which flatters "
            "the winner. Remove the files that are in more than one target, and run the study with a new --out."
        )
    yield from kind_of(record).cautions()
    if len(manifest.verdicts) > 1 and manifest.has("test"):
        uses = len(manifest.verdicts)
        yield (
            f"The study was extended, so its test images have given {uses} verdicts. Each further one makes a lucky "
            "result more likely. Check the final winner on new images with `cdcls evaluate`."
        )
    for name, info in manifest.targets.items():
        yield from (f"{name}: {caution}" for caution in seen_in_pretraining(info.classes))
        if info.fewest_groups is not None and info.fewest_groups < 6:
            groups = counted(info.fewest_groups, "group")
            yield (
                f"{name} has a class with only {groups} among its test images. With fewer than six, the intervals are "
                "too narrow. Add images of other groups, or do not trust a narrow lead."
            )
    for name, described in [("source", manifest.source), *manifest.targets.items()]:
        if described and (described.skipped_images or described.skipped_classes):
            classes = counted(len(described.skipped_classes), "class")
            yield (
                f"{name}: left out {counted(described.skipped_images, 'image')} as unusable and {classes} as too "
                "small, so the results do not cover them. Run `cdcls data check` on that dataset to see which."
            )


def _space_cautions(record: Record) -> Iterator[str]:
    best, searched = kind_of(record).best_trial(), ranking.trials_of_kind(record, "search")
    if best is None or record.manifest.state != "finished":
        return
    winner, study = ranking.original(record, best), record.manifest.study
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
            tried = Counter(map(value_text, values))
            untried = [text for text in map(value_text, axis) if not tried[text]]
            if not exhausted and 3 * len(untried) >= len(axis):
                yield (
                    f"{name} was hardly explored: no trial has {first_few(untried)}. Raise search.trials, or add "
                    "these values to search.first."
                )
