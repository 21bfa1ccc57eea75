"""A study is built in layers: what it extends, the file itself, and `--set`. Here they are plain dictionaries."""

import os
import re
from pathlib import Path
from typing import Any

from cdcls.data import BUILTIN_PREFIX
from cdcls.errors import InputError, suggest
from cdcls.schema import flatten, nest
from search.study.yaml_reader import parse_scalar, parse_yaml, read_yaml

Layer = dict[str, Any]

_REPLACED_WHOLE = ("targets", "space", "tune", "arms", "published")
_AXES = ("space", "tune")
_NAMES_CODE = re.compile(r"'[\w.]+:[\w.]+'")  # a value such as "module:Class"


def shipped_studies(as_of_format: int | None = None) -> dict[str, Path]:
    """The shipped studies' files, by name.

    `format-N/` keeps those that have changed since the release that wrote study folders of format N.
    """
    checkout, installed = Path(__file__).parents[2] / "spaces", Path(__file__).parent / "spaces"
    folders = [installed if installed.is_dir() else checkout]
    if as_of_format:
        kept = {int(folder.name.partition("-")[2]): folder for folder in folders[0].glob("format-*")}
        folders += [kept[number] for number in sorted(kept, reverse=True) if number >= as_of_format]
    return {path.stem: path for folder in folders for path in sorted(folder.glob("*.yaml"))}


def read_layers(name: str, base: Path, shipped: dict[str, Path], chain: tuple[Path, ...] = ()) -> list[Layer]:
    """The study `name`, a shipped one or a file relative to `base`, after all that it extends."""
    path = (base / os.path.expanduser(name)).absolute()
    if name in shipped and (not path.is_file() or path in chain):
        path = shipped[name]
    elif not path.is_file():
        where = f"{chain[-1]}: extends: " if chain else ""
        raise InputError(f"{where}{name!r} is neither a file nor a shipped study. {suggest(name, shipped)}")
    if path.resolve() in map(Path.resolve, chain):
        raise InputError(f"{path} extends itself, by way of {chain[-1]}. Remove one `extends`.")
    layer = read_yaml(path)
    if not isinstance(layer, dict):
        raise InputError(f"{path} should hold keys such as source and targets. `cdcls spaces paper` prints a study.")
    home = Path.cwd() if path in shipped.values() else path.parent
    return with_parents(layer, str(path), home, shipped, (*chain, path))


def with_parents(
    layer: Layer, origin: str, home: Path, shipped: dict[str, Path], chain: tuple[Path, ...] = ()
) -> list[Layer]:
    """A layer whose paths are relative to `home`, after all that it extends."""
    layer = anchor_paths(_tidy(_with_environment(layer, origin), origin), home)
    parent = layer.pop("extends", None)
    return [*(read_layers(str(parent), home, shipped, chain) if parent else []), layer]


def merge(base: Layer, layer: Layer) -> Layer:
    """One layer over another. It drops the keys of the lower one that cannot go with its own."""
    dropped = set()
    if "arms" in layer:
        dropped |= {"space", "search", "confirm"}
    elif "space" in layer:
        dropped |= {"arms", "seeds"}
    if dropped & base.keys() & {"space", "arms"}:
        dropped.add("kind")
    if layer.get("model"):
        dropped.add("source")
    elif layer.get("source"):
        dropped.add("model")
    base = {key: value for key, value in base.items() if key not in dropped}
    # A setting is fixed, searched or tuned, whichever was said last.
    varied = [name for key in _AXES for name in _mapping(layer, key)]
    said = {*flatten(_mapping(layer, "trial")), *varied}
    for key in base.keys() & _AXES:
        base[key] = {name: axis for name, axis in _mapping(base, key).items() if name not in said}
    base["trial"] = _without(_mapping(base, "trial"), [name for name in varied if not is_declared(name)])
    return _merge_mappings(
        {key: value for key, value in base.items() if key not in layer or key not in _REPLACED_WHOLE}, layer
    )


def is_declared(name: str) -> bool:
    """Whether a setting keeps its value under `trial` while it is searched. The controls need that value."""
    return name.startswith(("losses.", "methods.", "adapt.options.", "backbone."))


def apply_override(tree: Layer, override: str) -> Layer:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not equals or not all(key.split(".")) or key == "extends":
        raise InputError(f"--set {override}: write KEY=VALUE with a key of the study, as in search.trials=80.")
    where = f"--set {key}"
    value = parse_yaml(text, where) if text.startswith(("[", "{", '"', "'")) else parse_scalar(text)
    top = key.partition(".")[0]
    keys = key.split(".", {"space": 1, "tune": 1, "arms": 2}.get(top, -1))
    change: Any = _with_environment(value, where)
    for part in reversed(keys):
        change = {part: change}
    change = _tidy(change, where, keep_null=True)
    if len(keys) > 1 and top in ("source", *_REPLACED_WHOLE):  # one entry changes, and the others stay
        held = {top: tree.get(top) or {}}
        if top == "source":
            held = {top: _as_spec(held[top])}
        elif top == "targets" and len(keys) > 2:
            held = {top: {name: _as_spec(spec) for name, spec in _mapping(tree, top).items()}}
        elif top in _AXES:
            held = {top: {name: axis for name, axis in _mapping(tree, top).items() if name != keys[1]}}
        change = _merge_mappings(held, change)
    if top == "space":  # a stored study keeps each axis's `when` apart
        kept = {name: when for name, when in _mapping(tree, "when").items() if keys[1:] not in ([], [name])}
        tree = tree | {"when": kept}
    return anchor_paths(merge(tree, change), Path.cwd())


def anchor_paths(layer: Layer, home: Path) -> Layer:
    """Make every path absolute. A backbone's name is a path if it exists, or is written like one."""

    def path(value: Any, *, maybe_name: bool = False) -> Any:
        if isinstance(value, list):
            return [path(item, maybe_name=maybe_name) for item in value]
        if (
            not isinstance(value, str | int)
            or isinstance(value, bool)
            or value == ""
            or str(value).startswith(BUILTIN_PREFIX)
        ):
            return value
        typed = os.path.expanduser(str(value))
        full = os.path.abspath(home / typed)
        if "\\" in typed and not os.path.exists(full):
            full = os.path.abspath(home / typed.replace("\\", "/"))
        return value if maybe_name and not os.path.exists(full) and not typed.startswith(".") else full

    def dataset(spec: Any) -> Any:
        if isinstance(spec, dict):
            return spec | {key: path(spec[key]) for key in ("path", "images") if key in spec}
        return path(spec)

    def dotted(settings: Any) -> Any:
        if not isinstance(settings, dict):
            return settings
        keys = [key for key in ("backbone.name", "backbone.weights") if settings.get(key) not in (None, "none")]
        return settings | {key: path(settings[key], maybe_name=key == "backbone.name") for key in keys}

    anchored = {
        "source": dataset(layer.get("source")),
        "model": path(layer.get("model"), maybe_name=True),
        "chosen_by": path(layer.get("chosen_by")),
        "imports": path(layer.get("imports")),
        "space": dotted(layer.get("space")),
    }
    if isinstance(layer.get("trial"), dict):
        anchored["trial"] = nest(dotted(flatten(layer["trial"])))
    for key, anchor in (("targets", dataset), ("arms", dotted)):
        if isinstance(layer.get(key), dict):
            anchored[key] = {name: anchor(value) for name, value in layer[key].items()}
    layer = layer | {key: value for key, value in anchored.items() if key in layer}
    if _NAMES_CODE.search(str([layer.get(key) for key in ("trial", "arms", *_AXES)])):
        layer.setdefault("imports", [str(home)])
    return layer


def _tidy(layer: Layer, origin: str, *, keep_null: bool = False) -> Layer:
    """The layer with `trial` nested, and with the axes and each arm dotted. Users may write either form anywhere."""
    if not keep_null and layer.get("trial", ...) is None:  # a heading whose lines were commented out
        del layer["trial"]
    if isinstance(layer.get("trial"), dict):
        layer["trial"] = nest(_flatten_once(layer["trial"], origin))
    for key in _AXES:
        if isinstance(layer.get(key), dict):
            layer[key] = _flatten_once(layer[key], origin, ranges=True)
    for name, arm in _mapping(layer, "arms").items():
        if isinstance(arm, dict) or (arm is None and not keep_null):
            layer["arms"][name] = _flatten_once(arm or {}, origin)
    return layer


def _flatten_once(tree: Layer, origin: str, prefix: str = "", *, ranges: bool = False) -> Layer:
    flat: Layer = {}
    for key, value in tree.items():
        is_group = isinstance(value, dict) and not (ranges and "." in prefix + key)
        leaves = _flatten_once(value, origin, f"{prefix}{key}.", ranges=ranges) if is_group else {prefix + key: value}
        for name in leaves.keys() & flat.keys():
            raise InputError(f"{origin}: duplicate key {name!r}, once nested and once dotted. Keep one of the two.")
        flat |= leaves
    return flat


def _with_environment(value: Any, origin: str) -> Any:
    def read(match: re.Match[str]) -> str:
        if not os.environ.get(match[1]) and match[2] is None:
            raise InputError(f"{origin}: {match[0]} is not set. Set it, or write ${{{match[1]}:-default}}.")
        return os.environ.get(match[1]) or match[2]

    if isinstance(value, dict):
        return {key: _with_environment(item, origin) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_environment(item, origin) for item in value]
    return re.sub(r"\$\{(\w+)(?::-([^}]{0,4096}))?\}", read, value) if isinstance(value, str) else value


def _merge_mappings(base: Layer, layer: Layer) -> Layer:
    """One mapping laid over another. `null` removes a key."""
    merged = dict(base)
    for key, value in layer.items():
        if value is None:
            merged.pop(key, None)
        else:
            merged[key] = _merge_mappings(_mapping(merged, key), value) if isinstance(value, dict) else value
    return merged


def _mapping(layer: Layer, key: str) -> Layer:
    return layer[key] if isinstance(layer.get(key), dict) else {}


def _without(tree: Layer, names: list[str]) -> Layer:
    return nest({name: value for name, value in flatten(tree).items() if name not in names})


def _as_spec(spec: Any) -> Any:
    return {"path": spec} if isinstance(spec, str) else spec
