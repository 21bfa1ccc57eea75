"""`--dry-run --gpus N`: what a study would cost on GPUs that are not here, and on data that may not be either."""

from pathlib import Path
from typing import Any

from cdcls.data import DataSpec, open_dataset
from cdcls.data.benchmark_sets import benchmark_set
from cdcls.plugins import use_imports
from cdcls.settings import Part
from search.kinds import StudyKind, kind_of
from search.launch.checks import settings_to_check
from search.launch.cost import describe_costs
from search.launch.datasets import is_missing, refuse_missing_data
from search.launch.speed import Speed
from search.record import DatasetInfo, Manifest, Record
from search.record.entries import backbone_key
from search.runner.resources import ResourceBundle
from search.study import Study

H200 = Speed(trained=7_263, embedded=15_110, checkpoint=0)  # measured for ViT-S/16 at 224 px, in bf16


def price(study: Study, kind: type[StudyKind], gpus: int, training_speed: float | None) -> dict[str, Any]:
    """What `describe_plan` gives, from sizes and rates alone. `training_speed` is in images a second, for one GPU."""
    study = kind.prepare(study, None)
    factor = training_speed / H200.trained if training_speed else (224 / study.trial.backbone.image_size) ** 2
    speed = Speed(factor * H200.trained, factor * H200.embedded, 0)
    device = "the GPU of --gpu-speed" if training_speed else "an H200 with ViT-S/16"
    at_a_time = min(gpus, study.resources.max_concurrent or gpus) if kind.needs_ray else 1
    costs = describe_costs(kind_of(sketched_record(study, kind)), speed, ResourceBundle(1, 1), at_a_time)
    assumed = {"node": None, "device": device, "assumed": True, **speed._asdict()}
    return costs | {"share": "1 GPU", "ended": 0, "nodes": [], "speed": assumed, "disk": None}


def sketched_record(study: Study, kind: type[StudyKind]) -> Record:
    """An empty record that knows the data's sizes, and no weights."""
    use_imports(study.imports)
    specs = [spec for spec in (study.source, *study.targets.values()) if spec]
    refuse_missing_data([spec for spec in specs if not benchmark_set(spec.path)])
    targets = {name: _sizes(spec) for name, spec in study.targets.items()}
    for name, info in targets.items():
        role = study.targets[name].role
        parts: list[Part] = [part for part in ("select", "test") if role in (part, "split", "both")]
        info.parts = dict.fromkeys(parts, info.images // 2 if role == "split" else info.images)
    if study.model:
        study = study.updated(trial=study.trial.replace({"train.epochs": 0}))
    backbones = [backbone_key(settings.backbone) for _, settings in settings_to_check(study, kind, {})]
    manifest = Manifest(
        id="",
        name="",
        kind=kind.name,
        study=study,
        source=_sizes(study.source, as_source=True) if study.source else None,
        targets=targets,
        backbones={key: key for key in backbones},
    )
    return Record(Path(), manifest)


def _sizes(spec: DataSpec, *, as_source: bool = False) -> DatasetInfo:
    if is_missing(spec) and (published := benchmark_set(spec.path)):
        layout, images, classes = "not here: published sizes", published.images, [*map(str, range(published.classes))]
    else:
        dataset = open_dataset(spec, as_source=as_source)
        layout, images, classes = dataset.layout, len(dataset), dataset.classes
    return DatasetInfo(
        fingerprint=spec.path, layout=layout, images=images, classes=classes, groups=None, skipped_images=0, notes=[]
    )
