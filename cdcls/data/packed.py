"""Pickles, .npz and parquet files, which hold the images themselves. They are unpacked into the cache once."""

import codecs
import json
import pickle
import zipfile
import zlib
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from cdcls.data.cache import cached
from cdcls.data.spec import DataSpec, Entry, Listing
from cdcls.data.tables import find_columns, key_of
from cdcls.data.tree import choose_rows, choose_split, split_in, words
from cdcls.errors import InputError, first_few
from cdcls.storage import digest

PICKLE_SUFFIXES = {".pkl", ".pickle"}
MAX_ARRAY_BYTES = 8 * 2**30

_CLASS_NAMES = ("classes", "classnames", "labelnames")


class _Packed(NamedTuple):
    image: bytes | np.ndarray
    label: str | None
    group: str | None = None
    name: str | None = None  # of the file that it once was
    split: str | None = None


def read_pickle(file: Path, spec: DataSpec) -> Listing:
    return _unpack(f"pickle {file}", [file], None, lambda: _pickled_images(file), spec)


def read_npz(file: Path, spec: DataSpec) -> Listing:
    """The images are the array of three or four dimensions, and the labels the one of the same split and length."""
    try:
        shapes = _shapes(file)
        described = first_few((f"{name} {shape}" for name, shape in shapes.items()), 8)
        stacks = [Path(name) for name, shape in shapes.items() if len(shape) > 2 and spec.path_column in (None, name)]
        chosen, rest, notes = choose_split(file, stacks, spec) if stacks else ([], spec, [])
        if len(chosen) != 1 or rest.split:
            raise InputError(
                f"{file} has {described}. Name the array of images with --path-column, or its split with --split."
            )
        images = chosen[0].name
        rows = [name for name, shape in shapes.items() if len(shape) < 3 and shape[:1] == shapes[images][:1]]
        rows = [name for name in rows if split_in(name) == split_in(images)]
        called = [name for name in rows if {"label", "labels", "y", "target", "targets"} & set(words(name))]
        labels = [name for name in rows if name == spec.label_column] if spec.label_column else called or rows
        if len(labels) != 1:
            raise InputError(f"{file} has {described}. Name the labels of {images} with --label-column.")
        groups = None if spec.group_column == "none" else spec.group_column
        if groups and groups not in rows:
            raise InputError(f"{file} has {described}. Name the groups of {images} with --group-column.")
        names = [images, labels[0], groups]
        layout = f"{images} and {labels[0]} in {file}"
        listing = _unpack(layout, [file], names, lambda: _npz_images(file, *names), rest)
    except InputError:
        raise
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{file} cannot be read ({error}). Save plain arrays again with numpy.savez.") from None
    listing.notes += notes
    return listing


def read_parquet(files: list[Path], spec: DataSpec) -> Listing:
    columns = [spec.path_column, spec.label_column, spec.group_column]
    layout = f"parquet {first_few(files, 1)}"
    return _unpack(layout, files, columns, lambda: (row for file in files for row in _parquet_images(file, spec)), spec)


def _unpack(
    layout: str, files: list[Path], options: object, images: Callable[[], Iterator[_Packed]], spec: DataSpec
) -> Listing:
    def build(folder: Path) -> None:
        folder.mkdir()
        rows = []
        for number, (image, *described) in enumerate(images()):
            if isinstance(image, bytes):
                (folder / f"row-{number:08}").write_bytes(image)
            elif image.dtype == np.uint8:
                Image.fromarray(image).save(folder / f"row-{number:08}", "BMP")
            else:
                with (folder / f"row-{number:08}").open("wb") as file:
                    np.save(file, image)
            rows.append(described)
        (folder / "rows.json").write_text(json.dumps(rows))

    stamps = [(str(file), file.stat().st_size, file.stat().st_ctime_ns) for file in files]
    folder = cached(f"unpacked/{files[0].stem[:60]}-{digest([_Packed._fields, stamps, options])}", build)
    rows = json.loads((folder / "rows.json").read_bytes())
    wanted, notes = choose_rows(files[0], [split or "" for *_, split in rows], spec)
    listing = Listing(layout, [], notes=notes)
    for number, (label, group, name, _) in compress(enumerate(rows), wanted):
        if label is None:
            listing.problems.append(f"{layout}: row {number} has no label; give it one")
        else:
            listing.entries.append(Entry(f"{folder}/row-{number:08}", label, group, name))
    return listing


def _plain_dtype(*arguments: Any) -> np.dtype:
    dtype = np.dtype(*arguments)
    if dtype.kind not in "biufSU":
        raise pickle.UnpicklingError(f"it holds an array of type {dtype}")
    return dtype


class _PlainUnpickler(pickle.Unpickler):
    """Builds numeric arrays and plain containers, and can call nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        allowed: dict[str, Any] = {
            "numpy.ndarray": object(),  # only ever an argument of _reconstruct, so it need not be callable
            "numpy.dtype": _plain_dtype,
            "numpy.core.multiarray._reconstruct": lambda *_: np.empty(0, np.uint8),
            "numpy.core.multiarray.scalar": lambda dtype, raw: np.frombuffer(_bytes(raw), dtype)[0],
            "numpy.core.numeric._frombuffer": _from_buffer,
            "_codecs.encode": lambda text, _: codecs.encode(text, "latin-1"),
            "collections.OrderedDict": OrderedDict,
            "collections.defaultdict": defaultdict,
            "builtins.list": list,
            "__builtin__.list": list,
        }
        key = f"{module.replace('numpy._core', 'numpy.core')}.{name}"
        if key not in allowed:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which could run code")
        return allowed[key]


def _bytes(raw: bytes | str) -> bytes:
    return raw.encode("latin-1") if isinstance(raw, str) else raw


def _from_buffer(raw: bytes, dtype: np.dtype, shape: tuple[int, ...], order: Any, axes: Any = None) -> np.ndarray:
    flat = np.frombuffer(raw, dtype)
    return flat.reshape(shape, order=order) if axes is None else flat.reshape(shape).transpose(axes)


def _text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _pickled_images(file: Path) -> Iterator[_Packed]:
    if file.stat().st_size > MAX_ARRAY_BYTES:
        raise InputError(f"{file} is larger than 8 GiB. Save its images in class folders.")
    try:
        with file.open("rb") as stream:
            content = _PlainUnpickler(stream, encoding="latin-1").load()
        fields = {_text(key): value for key, value in content.items()}
        if "class_dict" in fields:
            images = fields["image_data"]
            labels = {int(row): _text(name) for name, rows in fields["class_dict"].items() for row in rows}
        else:
            images = fields["data"]
            names = {number: name for name, number in fields.get("catname2label", {}).items()}
            labels = {row: _text(names.get(label, label)) for row, label in enumerate(fields["labels"])}
        images = np.asarray(images)
    except Exception as error:  # a damaged pickle can raise anything
        reason = f"it has no key {error}" if isinstance(error, KeyError) else error
        raise InputError(
            f"{file} cannot be read: {reason}. A pickle may hold only arrays and plain containers, under the "
            "keys image_data and class_dict, or data and labels. Save it so, or save its images in class folders."
        ) from None
    images = _channels_last(images, file)
    if not all(0 <= row < len(images) for row in labels):
        raise InputError(f"{file} has labels for more than its {len(images):,} images. Write it again.")
    for row, image in enumerate(images):
        yield _Packed(image, labels.get(row))


def _channels_last(images: np.ndarray, file: Path) -> np.ndarray:
    if images.ndim == 4 and images.shape[1] in (1, 3) and images.shape[3] not in (1, 3):
        images = images.transpose(0, 2, 3, 1)
    if images.dtype.kind not in "iuf" or images.ndim < 3 or images.shape[3:] not in ((), (1,), (3,)):
        raise InputError(f"{file} holds {images.dtype} of shape {images.shape}. Save uint8 (N, height, width, 3).")
    return images[..., 0] if images.shape[3:] == (1,) else images


def _shapes(file: Path) -> dict[str, tuple[int, ...]]:
    """The arrays' shapes, from their headers alone."""
    shapes = {}
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            if member.file_size > MAX_ARRAY_BYTES:
                raise InputError(f"{file}: {member.filename} is larger than 8 GiB. Save its images in class folders.")
            with archive.open(member) as stream:
                first = np.lib.format.read_magic(stream) == (1, 0)
                read = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
                shapes[member.filename.removesuffix(".npy")] = read(stream)[0]
    return shapes


def _npz_images(file: Path, images_name: Any, labels_name: Any, groups_name: Any) -> Iterator[_Packed]:
    with np.load(file, allow_pickle=False) as arrays:
        images, labels = _channels_last(arrays[images_name], file), arrays[labels_name]
        groups = arrays[groups_name].ravel().tolist() if groups_name else [None] * len(images)
        lists = [arrays[key] for key in arrays if key_of(key) in _CLASS_NAMES and key != labels_name]
    names = {str(number): _text(name) for names in lists[:1] for number, name in enumerate(names.ravel())}
    for image, row, group in zip(images, labels.reshape(len(labels), -1), groups, strict=True):
        values = row if len(row) == 1 else np.flatnonzero(row)  # one-hot
        label = _text(values[0]) if len(values) == 1 else None
        if label and values.dtype.kind == "f":
            label = None if label == "nan" else label.removesuffix(".0")
        yield _Packed(image, label and names.get(label, label), None if group is None else _text(group))


def _parquet_images(file: Path, spec: DataSpec) -> Iterator[_Packed]:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        header = table.schema_arrow.names
        columns = {role: header[position] for role, position in find_columns(file, header, spec).items()}
        if "label" not in columns:
            raise InputError(
                f"{file} has the columns {first_few(header)}, not image and label. "
                "Name them with --path-column and --label-column."
            )
        described = json.loads((table.schema_arrow.metadata or {}).get(b"huggingface", b"{}"))
        names = described.get("info", {}).get("features", {}).get(columns["label"], {}).get("names", [])
        for batch in table.iter_batches(64, columns=list(columns.values())):
            for row in batch.to_pylist():
                image, label, group, split = (
                    row.get(columns.get(role)) for role in ("path", "label", "group", "split")
                )
                raw, name = (image.get("bytes"), image.get("path")) if isinstance(image, dict) else (image, None)
                if not isinstance(raw, bytes):
                    raise InputError(
                        f"{file}: the column {columns['path']!r} holds no image bytes. Name the column that does with "
                        "--path-column. If it holds paths, save the table as CSV."
                    )
                if names and isinstance(label, int):
                    label = names[label] if 0 <= label < len(names) else None
                label, group, split = (None if value is None else str(value) for value in (label, group, split))
                yield _Packed(raw, label, group, name and Path(name).name, split)
    except pyarrow.ArrowException as error:
        raise InputError(f"{file} is not a whole parquet file ({error}). Download it again.") from None
