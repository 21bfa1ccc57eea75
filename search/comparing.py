"""`cdcls compare`: evaluating two models or studies on the same episodes, with a paired interval."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from cdcls.data import Dataset, DataSpec, open_dataset
from cdcls.errors import InputError
from cdcls.fewshot import Evaluator, PairedOutcomes, Pool, accuracy, uneven_evaluation
from cdcls.fewshot.evaluate_model import PartChoice, admit, encoder_for, evaluation_for
from cdcls.model import Encoder, Export, load_model
from cdcls.model.export import Splits
from cdcls.plugins import use_imports
from cdcls.settings import EvaluationSettings
from search.exporting import export_of, winning_seeds
from search.record import Record, is_study
from search.schedule.verdict import compare_pair, seed_cap

log = logging.getLogger(__name__)

Outcomes = dict[str, dict[int, np.ndarray]]  # target → shot → (seeds, episodes, way, queries)


@dataclass
class Side:
    """One of the two things compared: a model, or all seeds of a study's winner."""

    name: str
    seeds: list[Export]
    targets: Mapping[str, DataSpec] = field(default_factory=dict)  # of a study
    seed_cap: int = 0

    @classmethod
    def open(cls, name: str) -> "Side":
        """A model; or a study, as every seed of its winner."""
        if not is_study(Path(name)):
            return cls(name, [load_model(name)])
        record = Record.open(Path(name))
        seeds = winning_seeds(record)
        use_imports(record.manifest.study.imports)
        kept = [seeds[0], *(trial for trial in seeds[1:] if record.has_final_weights(trial))]
        return cls(name, [export_of(record, trial) for trial in kept], record.manifest.study.targets, seed_cap(record))

    @property
    def is_plain_backbone(self) -> bool:
        """Whether it is a plain backbone or checkpoint, which has no image size and no episodes of its own."""
        return not self.seeds[0].origin


def own_targets(a: Side, b: Side) -> dict[str, Dataset]:
    """The targets of whichever sides are studies, each dataset once."""
    found: dict[str, Dataset] = {}
    for side in (a, b):
        for name, spec in side.targets.items():
            dataset = open_dataset(spec)
            if all(dataset.fingerprint != other.fingerprint for other in found.values()):
                found[f"{name} of {side.name}" if name in found else name] = dataset
    if not found:
        raise InputError(f"Neither {a.name} nor {b.name} is a study, so they have no targets. Give --data.")
    return found


def compare(
    a: Side,
    b: Side,
    datasets: Mapping[str, Dataset],
    changes: Mapping[str, Any],
    load: Callable[[Export], Encoder],
    part: PartChoice | None = None,
) -> dict[str, Any]:
    """B minus A. `changes` apply to the episodes of the first that has its own, and `load` puts a model on a device."""
    lead = (b if a.is_plain_backbone else a).seeds[0]
    evaluation, cautions = evaluation_for(lead, datasets.values(), changes), []
    for side in (a, b):
        if side.is_plain_backbone:
            _match(side.seeds[0], lead)
        if side.seeds[0].settings.train.epochs and not side.is_plain_backbone and len(side.seeds) == 1:
            cautions.append(
                f"{side.name} has one seed, so the interval leaves out the variation between trainings. To include "
                "it, compare the folder of a study that kept several seeds of its winner."
            )
        if uneven_evaluation(evaluation, side.seeds[0].settings.adapt):
            cautions.append(
                f"The head of {side.name} learns from the queries, and scores higher when every class has equally "
                "many. Compare with --balance dirichlet too."
            )

    splits = Splits(met=a.seeds[0].splits.marks | b.seeds[0].splits.marks)
    admitted = {name: admit(dataset, splits, part) for name, dataset in datasets.items()}
    pools = {name: each.pool(evaluation) for name, each in admitted.items()}
    cautions += sorted({caution for each in admitted.values() for caution in each.cautions})

    (reference, about_a), (arm, about_b) = (_run(side, pools, evaluation, load) for side in (a, b))
    cells = {
        name: [
            PairedOutcomes(
                pool.episodes(evaluation, shot), pool.labels, pool.units, reference[name][shot], arm[name][shot]
            )
            for shot in evaluation.shots
        ]
        for name, pool in pools.items()
    }
    comparisons = compare_pair(b.name, a.name, cells, max(a.seed_cap, b.seed_cap))
    every = [cell for target in cells.values() for cell in target]
    return {
        "comparisons": [each.model_dump() for each in comparisons],
        "a": about_a | {"accuracy": float(np.mean([accuracy(cell.reference) for cell in every]))},
        "b": about_b | {"accuracy": float(np.mean([accuracy(cell.arm) for cell in every]))},
        "images": {name: len(pool.rows) for name, pool in pools.items()},
        "left_out": {name: each.left_out for name, each in admitted.items()},
        "evaluation": evaluation.dotted() | {"episodes": every[0].arm.shape[1]},
        "cautions": cautions,
    }


def _match(plain: Export, other: Export) -> None:
    """Give a plain backbone the other model's image size and precision, so that neither passes for a difference."""
    plain.settings = plain.settings.replace({"train.precision": other.settings.train.precision})
    if other.image_size % plain.backbone.architecture.patch_size == 0:
        plain.image_size = other.image_size


def _run(
    side: Side, pools: Mapping[str, Pool], evaluation: EvaluationSettings, load: Callable[[Export], Encoder]
) -> tuple[Outcomes, dict[str, Any]]:
    seeds: dict[str, list[dict[int, np.ndarray]]] = {name: [] for name in pools}
    for number, export in enumerate(side.seeds, start=1):
        which = f", seed {number} of {len(side.seeds)}" if len(side.seeds) > 1 else ""
        log.info("Evaluating %s%s", side.name, which)
        encoder = load(export)
        for name, pool in pools.items():
            scaled = replace(pool, dataset=pool.dataset.for_model(encoder.scale))
            own = encoder_for(encoder, export, pool.dataset)
            seeds[name].append(Evaluator(own).outcomes(scaled, evaluation, encoder.adapt))
    outcomes = {
        name: {shot: np.stack([seed[shot] for seed in found]) for shot in evaluation.shots}
        for name, found in seeds.items()
    }
    about = {"seeds": len(side.seeds), "image_size": encoder.image_size, "method": encoder.adapt.method}
    return outcomes, {"name": side.name} | about
