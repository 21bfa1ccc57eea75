"""From a study's name and its overrides to a `Study`."""

import json
import os
import re
from collections.abc import Iterable
from functools import reduce
from pathlib import Path
from typing import Any

from cdcls.bucket import address_of, is_address
from cdcls.data import BUILTIN_PREFIX
from cdcls.errors import InputError, suggest
from cdcls.schema import flatten, nest
from cdcls.settings import TrialSettings
from cdcls.storage import refuse_address
from search.study.schema import Study
from search.study.yaml_reader import parse_scalar, parse_yaml, read_yaml

# A study is built in layers: what it extends, the file itself, and `--set`. Here they are plain dictionaries.

Layer = dict[str, Any]

_REPLACED_WHOLE = ("targets", "space", "tune", "arms", "published")
_AXES = ("space", "tune")
_LIMITS = ("budget", "time", "trial_time")
_VARIABLE = re.compile(r"\$\{(\w+)(?::-([^}]{0,4096}))?\}")
_NAMES_CODE = re.compile(r"'[\w.]+:[\w.]+'")  # a value such as "module:Class"


def shipped_studies() -> dict[str, Path]:
    """The shipped studies' files, by name."""
    checkout, installed = Path(__file__).parents[2] / "spaces", Path(__file__).parent / "spaces"
    return {path.stem: path for path in sorted((installed if installed.is_dir() else checkout).glob("*.yaml"))}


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
    if layer.get("arms") is not None and not base.get("arms"):  # it becomes an ablation, within the same time
        dropped |= {"space", "confirm"}
        base = base | {"search": {key: value for key, value in _mapping(base, "search").items() if key in _LIMITS}}
    elif layer.get("space") is not None and layer.get("arms") is None:
        dropped |= {"arms", "seeds"}
    if any(base.get(key) for key in dropped & {"space", "arms"}):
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
        if is_address(typed):
            return address_of(typed)
        refuse_address(typed)
        full = os.path.abspath(home / typed)
        if "\\" in typed and not os.path.exists(full):
            full = os.path.abspath(home / typed.replace("\\", "/"))
        return value if maybe_name and not os.path.exists(full) and not typed.startswith(".") else full

    def dataset(spec: Any) -> Any:
        if isinstance(spec, dict):
            return spec | {key: path(spec[key]) for key in ("path", "images", "unlabelled") if key in spec}
        return path(spec)

    def backbones(value: Any, key: str) -> Any:
        """Wherever settings are named: nested or dotted, in a list of choices, a `when`, an arm or the proxy."""
        if isinstance(value, dict):
            return {name: backbones(item, f"{key}.{name}".removesuffix(".choices")) for name, item in value.items()}
        if isinstance(value, list):
            return [backbones(item, key) for item in value]
        if key.endswith((".backbone.name", ".backbone.weights")) and value != "none":
            return path(value, maybe_name=key.endswith(".name"))
        return value

    anchored = {key: backbones(layer.get(key), key) for key in ("trial", "space", "when", "arms", "search")} | {
        "source": dataset(layer.get("source")),
        "model": path(layer.get("model"), maybe_name=True),
        "chosen_by": path(layer.get("chosen_by")),
        "imports": path(layer.get("imports")),
    }
    if isinstance(layer.get("targets"), dict):
        anchored["targets"] = {name: dataset(spec) for name, spec in layer["targets"].items()}
    layer = layer | {key: value for key, value in anchored.items() if key in layer}
    if _NAMES_CODE.search(str([layer.get(key) for key in ("trial", "arms", *_AXES)])):
        layer.setdefault("imports", [str(home)])
    return layer


def _tidy(layer: Layer, origin: str, *, keep_null: bool = False) -> Layer:
    """The layer with `trial` and the proxy nested, and the axes and each arm dotted. Users may write either form."""
    if not keep_null and layer.get("trial", ...) is None:  # a heading whose lines were commented out
        del layer["trial"]
    if isinstance(layer.get("trial"), dict):
        layer["trial"] = nest(_flatten_once(layer["trial"], origin))
    if proxy := _mapping(_mapping(layer, "search"), "proxy"):
        layer["search"]["proxy"] = nest(_flatten_once(proxy, origin))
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
    if isinstance(value, str) and _VARIABLE.search(value):
        return parse_scalar(_VARIABLE.sub(read, value))  # as if it had been typed there: `false` is no text
    return value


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


def load_study(name: str | Layer, overrides: Iterable[str] = (), basis: Study | None = None) -> Study:
    """Read a study.

    `name` is a file, a shipped study, or what a file would hold. `basis` lends its data and fixed settings.
    """
    shipped = shipped_studies()
    if isinstance(name, str):
        origin, (*inherited, own) = name, read_layers(name, Path.cwd(), shipped)
    else:
        origin, (*inherited, own) = "the study", with_parents(name, "the study", Path.cwd(), shipped)
    _refuse_fixed_axes(own, origin)
    for place, layer in enumerate(inherited, start=1):
        layer.pop("description", None)  # it describes the other study
        has_other_targets = any("targets" in later for later in [*inherited[place:], own])
        if "targets" in layer and has_other_targets and isinstance(layer.get("evaluation"), dict):
            layer["evaluation"].pop("disjoint_groups", None)  # the paper's exception is for the paper's data
    if basis:
        inherited.append(_lent(basis))
        own = {key: value for key, value in own.items() if key not in ("source", "model", "targets")}
    return _build(reduce(merge, [*inherited, own], {}), overrides, origin)


def override(study: Study, overrides: Iterable[str], origin: str) -> Study:
    tree = json.loads(study.model_dump_json())
    tree["search"]["proxy"] = nest(tree["search"]["proxy"])
    return _build(tree, overrides, origin)


def _build(tree: Layer, overrides: Iterable[str], origin: str) -> Study:
    tree = reduce(apply_override, overrides, tree)
    space, trial = tree.get("space"), tree.get("trial", {})
    if isinstance(space, dict) and isinstance(trial, dict):
        # Where the backbone is searched, the controls take its first choice and not one that nobody named.
        first = {
            name: axis[0]
            for name, axis in space.items()
            if name.startswith("backbone.") and isinstance(axis, list) and axis
        }
        tree["trial"] = nest(first | flatten(trial))
    if not tree.get("source") and not tree.get("model") and isinstance(tree.get("trial", {}), dict):
        # CD-CLS needs a source, so the backbone keeps its own token. Without the contrastive loss nothing would train.
        start = {"cls.init": "pretrained", "domains.count": 0}
        if "unlabelled.weight" in _mapping(tree, "space"):
            start["unlabelled.weight"] = 1
        tree["trial"] = nest(start | flatten(tree.get("trial", {})))
    return Study.parse(tree, origin)


def _lent(basis: Study) -> Layer:
    keys = {"source", "model", "targets", "trial", "evaluation", "resources", "imports"}
    lucky_token = {"trial": {"cls": {"seed"}}}  # an ablation judges the method, so each seed draws its own
    return basis.model_dump(mode="json", include=keys, exclude=lucky_token)


def _refuse_fixed_axes(layer: Layer, origin: str) -> None:
    defaults = TrialSettings().dotted()
    for key, verb in (("space", "searched"), ("tune", "tuned")):
        if isinstance(layer.get("trial"), dict) and isinstance(layer.get(key), dict):
            for name, value in flatten(layer["trial"]).items():
                if name in layer[key] and not is_declared(name) and value != defaults.get(name):
                    raise InputError(f"{origin}: {name} is both fixed at {value!r} and {verb}. Remove one of the two.")
