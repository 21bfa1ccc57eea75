"""The work of the `paper` search as `--dry-run` counts it, against one plain run of the recipe.

The count depends on the datasets' sizes alone. With rates in images a second, it is also given in hours.

python -m benchmarks.speed.paper_cost [--ours TRAINED EMBEDDED --plain TRAINED EMBEDDED] [--checkpoint SECONDS]
"""

import argparse

from search.design.work import Work
from search.kinds import kind_of
from search.kinds.search import Search
from search.launch.pricing import sketched_record
from search.study import load_study


def searches(*overrides):
    """The search's work without confirmation and with its least number of seeds, and that of a plain run."""
    study = load_study("paper", overrides)
    record = sketched_record(study, Search)
    manifest, stages = record.manifest, kind_of(record).forecast()
    confirmation = stages.pop("confirmation")
    unconfirmed = sum(stages.values(), Work())
    # Each plain epoch trains on the source and embeds every target.
    passes = manifest.source.images, sum(each.images for each in manifest.targets.values())
    plain_epoch = Work(0, *passes, *passes)
    return unconfirmed, unconfirmed + confirmation, plain_epoch * study.trial.train.epochs


def hours(work, trained, embedded, checkpoint=0):
    return (
        work.trained_at_full_size / trained + work.embedded_at_full_size / embedded + work.epochs * checkpoint
    ) / 3600


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ours", nargs=2, type=float)
    parser.add_argument("--plain", nargs=2, type=float)
    parser.add_argument("--checkpoint", type=float, default=0, help="our wait for one")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    *ours, plain = searches(*arguments.set)
    for name, work in zip(["without confirmation", "with confirmation"], ours, strict=True):
        print(f"{name}: {work.trained:,.0f} trained and {work.embedded:,.0f} embedded images")
        print(f"  {work.images / plain.images:.1f} times the {plain.images:,.0f} of a plain run")
        if arguments.ours and arguments.plain:
            took, plain_took = hours(work, *arguments.ours, arguments.checkpoint), hours(plain, *arguments.plain)
            print(f"  {took:.1f} hours, {took / plain_took:.2f} times the {plain_took:.1f} of a plain run")
