"""How often the report's ranking of axes is right, on simulated searches with TPE and early stopping.

python -m benchmarks.statistics.effects [SEEDS]
"""

import gc
import sys
from collections import Counter

from search.report.effects import comparable_scores, fit_effects
from tests.simulated import simulated_search

SIZES = (8, 30, 100)
WORLDS = {  # each axis's effect in points. The noise of a score is 1.1
    "large effects": {"count": 8.5, "block": 6},
    "small effects": {"count": 1.5, "block": 3, "orth_weight": 0.5},
    "no effects": {},
}
AXES = {"domains.count": "count", "cls.block": "block", "domains.orth_weight": "orth_weight"}


def main(seeds=20):
    print("| World | Trials | Ranked | Strongest axis first | An axis without effect first |\n|---|---|---|---|---|")
    for world, effects in WORLDS.items():
        firsts = {size: Counter() for size in SIZES}
        for seed in range(seeds):
            record = simulated_search(max(SIZES), seed, **effects)
            for size in reversed(SIZES):  # one trial runs at a time, so a shorter search is the start of a longer one
                del record.trials[size:]
                ranked = fit_effects(record.manifest.study.space, comparable_scores(record)).ranked
                firsts[size].update(effects.get(AXES.get(name), 0) for name in ranked[:1])
        for size, first in firsts.items():
            strongest = first[max(effects.values())] if effects else ""
            print(f"| {world} | {size} | {first.total()} of {seeds} | {strongest} | {first[0]} |", flush=True)


if __name__ == "__main__":
    gc.set_threshold(50_000)
    main(*map(int, sys.argv[1:]))
