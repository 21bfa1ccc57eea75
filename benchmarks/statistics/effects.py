"""How often the report's ranking of axes is right, on simulated searches with TPE.

python -m benchmarks.statistics.effects [SEEDS]
"""

import gc
import sys
from collections import Counter
from itertools import product

from search.report.effects import final_scores, fit_effects
from tests.simulated import simulated_search

SIZES = (30, 100)
WORLDS = {  # each axis's effect in points. The noise of a score is 1.1
    "large effects": {"count": 8.5, "block": 6},
    "small effects": {"count": 1.5, "block": 3, "orth_weight": 0.5},
    "no effects": {},
}
AXES = {"domains.count": "count", "cls.block": "block", "domains.orth_weight": "orth_weight"}


def main(seeds=20):
    print("| World | Early stopping | Trials | Ranked | Strongest axis first | An effect claimed where there is none |")
    print("|---|---|---|---|---|---|")
    for (world, effects), stopping in product(WORLDS.items(), ("asha", "none")):
        counts = {size: Counter() for size in SIZES}
        for seed in range(seeds):
            record = simulated_search(max(SIZES), seed, early_stopping=stopping, **effects)
            for size in reversed(SIZES):  # one trial runs at a time, so a shorter search is the start of a longer one
                del record.trials[size:]
                fitted = fit_effects(record.manifest.study.space, final_scores(record))
                claimed = [
                    effects.get(AXES.get(name), 0) for name in fitted.ranked if fitted.of_axes[name].size()[1] > 0
                ]
                if claimed:
                    counts[size].update(ranked=1, strongest=claimed[0] == max(effects.values(), default=None))
                    counts[size].update(false=0 in claimed)
        for size, count in counts.items():
            cells = f"{count['ranked']} of {seeds} | {count['strongest']:d} | {count['false']:d}"
            print(f"| {world} | {stopping} | {size} | {cells} |", flush=True)


if __name__ == "__main__":
    gc.set_threshold(50_000)
    main(*map(int, sys.argv[1:]))
