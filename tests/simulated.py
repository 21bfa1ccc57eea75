"""Searches without training: the real sampler and rungs, on scores whose causes are known."""

import math
from pathlib import Path

import numpy as np

from search.kinds.requests import TrialRequest
from search.record import EpochResult, EvalResult, Launch, Manifest, Record
from search.schedule.sampler import Sampler, should_prune
from search.study import Study

SPACE = {
    "domains.orth_weight": {"low": 0.1, "high": 1000, "log": True},
    "domains.count": [1, 2, 4, 8, "classes"],
    "domains.lr_scale": {"low": 1e-6, "high": 1, "log": True},
    "cls.block": {"low": 1, "high": 12},
}
COUNT = {1: 0, 2: 0.35, 4: 0.65, 8: 0.9, "classes": 1}  # the share of its effect that each count has


def true_score(params, count, block, orth_weight):
    """The arguments are the axes' effects in points. `domains.lr_scale` has none, and two of the others interact."""
    of_count, of_block = COUNT[params["domains.count"]], 1 - math.log(params["cls.block"], 12)
    of_weight = 1 - ((math.log10(params["domains.orth_weight"]) - 1) / 2) ** 2
    return 50 + count * of_count * (0.8 + 0.4 * of_block) + block * of_block + orth_weight * of_weight


def simulated_search(trials, seed, *, count=0, block=0, orth_weight=0, noise=1, sampler="tpe", early_stopping="asha"):
    """Scores fall by six points over nine epochs, as a pretrained backbone's can, so epochs cannot be mixed."""
    search = {"trials": trials, "seed": seed, "sampler": sampler, "early_stopping": early_stopping, "first_rung": 1}
    data = {"source": {"path": "none"}, "targets": {"target": {"path": "none"}}}
    study = Study.parse(data | {"trial": {"train": {"epochs": 9}}, "search": search, "space": SPACE})
    facts = {"fingerprint": "", "layout": "", "images": 0, "groups": None, "skipped_images": 0, "notes": []}
    facts["classes"] = [str(number) for number in range(64)]
    manifest = Manifest(
        id="0",
        name="simulated",
        kind="search",
        state="finished",
        study=study,
        source=facts,
        targets={"target": facts},
        backbones={study.trial.backbone.name: ""},
        launches=[Launch(id="0", started=0, versions={})],
    )
    record, rng = Record(Path(), manifest), np.random.default_rng(seed)
    suggestions = Sampler(record)
    for number in range(trials):
        trial = TrialRequest(f"trial-{number}", "search", suggestions.suggest()).as_trial(manifest, number, None)
        record.trials.append(trial)
        level = true_score(trial.settings.dotted(), count, block, orth_weight) + rng.normal(0, noise)
        trial.state, trial.ended = "complete", 1 + number
        for epoch in range(1, 10):
            score = level - 6 * math.log(epoch, 9) + rng.normal(0, noise / 2)
            rung_score = score if epoch in study.rungs() else None
            trial.curve.append(EpochResult(losses={"cross_entropy": 100 / level / epoch}, time=0, score=rung_score))
            trial.seconds += 60
            if should_prune(trial, score, record.trials, study.rungs(), study.search.reduction):
                trial.state = "pruned"
                break
        else:
            trial.results["select"] = EvalResult(accuracies={"target": {5: score}}, outcomes="", time=0)
    return record
