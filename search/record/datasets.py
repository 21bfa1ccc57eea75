"""A study's source and targets, as its record lists them. A reader that changes cannot change these."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cdcls.data import Dataset, DataSpec, Scale, open_dataset
from cdcls.data.cache import local_copy
from cdcls.data.dataset import PER_IMAGE
from cdcls.data.scan import scan_files
from cdcls.errors import InputError
from cdcls.fewshot import Pool, Target
from cdcls.model.export import Splits
from search.record.copies import fetched
from search.record.folder import Record, read_arrays, target_path, write_arrays
from search.record.manifest import DatasetInfo, Manifest

_SOURCE = "source.npz"


def write_data(folder: Path, manifest: Manifest, source: Dataset | None, targets: Mapping[str, Target]) -> None:
    if source:
        write_arrays(folder / _SOURCE, _arrays(source))
    for name, target in targets.items():
        rows = {part: pool.rows for part, pool in target.pools.items()}
        write_arrays(target_path(folder, manifest, name), _arrays(target.dataset) | rows)
        if target.unlabelled and manifest.targets[name].unlabelled:
            write_arrays(_unlabelled_path(folder, manifest, name), _arrays(target.unlabelled.dataset))


def stored_data(folder: Path, manifest: Manifest, moved: bool = False) -> tuple[Dataset | None, dict[str, Target]]:
    """The source and the targets. If the data may have `moved`, the files are looked for anew."""
    study, source, targets = manifest.study, None, {}
    if study.source and manifest.source:
        arrays = read_arrays(folder / _SOURCE) if fetched(folder / _SOURCE).exists() else {}
        source = _dataset(study.source, manifest.source, arrays, moved, as_source=True)
    for name, spec in study.targets.items():
        info, arrays = manifest.targets[name], read_arrays(target_path(folder, manifest, name))
        dataset = _dataset(spec, info, arrays, moved, as_source=False)
        dataset.units = arrays["units"]
        pools = {part: Pool(dataset, arrays[part]) for part in info.parts}
        targets[name] = Target(dataset, spec.role, pools, info.skipped_classes)
        images = None
        if spec.unlabelled_spec and info.unlabelled:
            arrays = read_arrays(_unlabelled_path(folder, manifest, name))
            images = _dataset(spec.unlabelled_spec, info.unlabelled, arrays, moved, as_source=False)
        targets[name].use_unlabelled(images)
    return source, targets


def _unlabelled_path(folder: Path, manifest: Manifest, name: str) -> Path:
    return target_path(folder, manifest, name).with_suffix(".unlabelled.npz")


def same_dataset(spec: DataSpec, info: DatasetInfo, *, as_source: bool = False) -> Dataset:
    dataset = open_dataset(spec, as_source=as_source)
    if dataset.fingerprint != (info.as_read or info.fingerprint):
        raise _other_images(spec)
    return dataset


def _arrays(dataset: Dataset) -> dict[str, Any]:
    lists = {name: _encoded(getattr(dataset, name)) for name in PER_IMAGE}
    numbers = {"labels": dataset.labels, "units": dataset.units, "sizes": dataset.sizes}
    return lists | numbers | {"deep": _encoded(dataset.deep.elements())}


def _dataset(spec: DataSpec, info: DatasetInfo, arrays: dict[str, Any], moved: bool, as_source: bool) -> Dataset:
    if "paths" not in arrays:  # up to format 3, a study kept only the fingerprint of what it read
        return same_dataset(spec, info.model_copy(update={"as_read": None}), as_source=as_source)
    lists: dict[str, Any] = {name: _decoded(arrays[name]) for name in PER_IMAGE}
    if moved or [scan.digest for scan in scan_files(lists["paths"], str(local_copy(spec.path)))] != lists["digests"]:
        found = open_dataset(spec, as_source=as_source)  # which also downloads or unpacks it on this node
        path_of = dict(zip(found.digests, found.paths, strict=True))
        if not path_of.keys() >= set(lists["digests"]):
            raise _other_images(spec)
        lists["paths"] = [path_of[each] for each in lists["digests"]]
    lists |= {name: arrays[name] for name in ("labels", "units", "sizes")}
    deep = Counter(kind for kind in _decoded(arrays["deep"]) if kind)
    return Dataset(spec=spec, layout=info.layout, classes=info.classes, scale=info.scale, deep=deep, **lists)


def _other_images(spec: DataSpec) -> InputError:
    return InputError(f"{spec.path} has other images than the study started with. Give every node the same data.")


def _encoded(texts: Iterable[str | None]) -> np.ndarray:
    return np.array([os.fsencode(text or "") for text in texts], "S")


def _decoded(array: np.ndarray) -> list[str | None]:
    return [os.fsdecode(each) or None for each in array.tolist()]


# What a study's models have met, as the marks of `cdcls.data.gate`.

_NAME = "images.npz"


class UsedImages(NamedTuple):
    source: set[str]
    selection: set[str]
    inherited: set[str]  # they trained or chose the model, or the settings, that the study starts from


def write_used_images(folder: Path, images: UsedImages) -> None:
    write_arrays(folder / _NAME, {name: np.array(sorted(each), "S") for name, each in images._asdict().items()})


def read_used_images(folder: Path, manifest: Manifest) -> UsedImages:
    """Formats 1 and 2 have no such file, and format 3 has no `selection` in it."""
    arrays = read_arrays(folder / _NAME) if manifest.format >= 3 else {}
    marks = {name: set(map(bytes.decode, arrays.get(name, ()))) for name in UsedImages._fields}
    if "selection" not in arrays:
        for name in (name for name, info in manifest.targets.items() if "select" in info.parts):
            target = read_arrays(target_path(folder, manifest, name))
            marks["selection"].update(map(bytes.decode, target["digests"][target["select"]]))
    return UsedImages(**marks)


def exported_scale(record: Record) -> Scale:
    """The export's pixel scale: the targets', or else the source's. It has none if the targets differ."""
    manifest = record.manifest
    scales = [info.scale for info in manifest.targets.values() if info.scale != Scale()]
    first, *others = scales or [manifest.source.scale if manifest.source else Scale()]
    return first if all(other == first for other in others) else Scale()


def exported_splits(record: Record, *, trained: bool) -> Splits:
    used = read_used_images(record.folder, record.manifest)
    test_rows = {
        info.fingerprint: read_arrays(target_path(record.folder, record.manifest, name))["test"].tolist()
        for name, info in record.manifest.targets.items()
        if "test" in info.parts
    }
    return Splits(met=used.selection | used.inherited | (used.source if trained else set()), test_rows=test_rows)
