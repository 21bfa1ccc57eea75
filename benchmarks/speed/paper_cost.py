"""The work of the `paper` search as `--dry-run` counts it, against one plain run of the recipe.

The count depends on the datasets' sizes alone. With rates in images a second, it is also given in hours.

python -m benchmarks.speed.paper_cost [--ours TRAINED EMBEDDED --plain TRAINED EMBEDDED] [--checkpoint SECONDS]
"""

import argparse
from typing import NamedTuple

import numpy as np

from search.kinds.search import Search
from search.launch.cost import sketched_manifest
from search.schedule.forecast import before_the_start, image_passes, remaining_jobs
from search.study import load_study


class Work(NamedTuple):
    trained: float
    embedded: float
    epochs: float = 0

    @property
    def images(self):
        return self.trained + self.embedded


def searches(*overrides):
    """The search's work without confirmation and with its least number of seeds, and that of a plain run."""
    manifest = sketched_manifest(load_study("paper", overrides), Search)
    jobs, epochs = remaining_jobs(before_the_start(manifest)), manifest.study.trial.train.epochs

    def work(jobs):
        return Work(*np.sum([(*image_passes(manifest, job), job.epochs) for job in jobs], axis=0))

    # Each plain epoch trains on the source and embeds every target.
    plain = Work(epochs * manifest.source.images, epochs * sum(each.images for each in manifest.targets.values()))
    return work(job for job in jobs if job.stage != "confirmation"), work(jobs), plain


def hours(work, trained, embedded, checkpoint=0):
    return (work.trained / trained + work.embedded / embedded + work.epochs * checkpoint) / 3600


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
