"""From a name or a path to a backbone: timm, the hub, local files and exports."""

import json
import logging
import os
import re
from pathlib import Path
from typing import Any

import huggingface_hub
import timm
import torch
from huggingface_hub.errors import GatedRepoError, RemoteEntryNotFoundError

from cdcls.errors import InputError, suggest
from cdcls.model.backbone import AmbiguousModelError, Architecture, Backbone
from cdcls.model.checkpoints import FoundEncoder, find_encoder, read_architecture, read_open_clip_architecture
from cdcls.model.export import Export, Splits, is_export, is_part_of_export
from cdcls.model.tensors import read_checkpoint
from cdcls.settings import DEFAULT_BACKBONE, BackboneSettings, ClsSettings
from cdcls.storage import refuse_address
from cdcls.tokens import random_tokens

log = logging.getLogger(__name__)

_WEIGHT_FILES = (
    "model.safetensors",
    "pytorch_model.bin",
    "model.safetensors.index.json",
    "pytorch_model.bin.index.json",
    "open_clip_model.safetensors",
    "open_clip_pytorch_model.bin",
)
_CONFIG_FILES = ("config.json", "open_clip_config.json")
_HOW_TO_NAME = "with --backbone (in a study, backbone.name beside backbone.weights)"
_SHARD = re.compile(r"-\d{5}-of-\d{5}")
_CHECKPOINT_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".tar", ".ckpt")


def load_model(
    model: str | os.PathLike[str], *, architecture: str | None = None, seed: int = 0, stored: Architecture | None = None
) -> Export:
    """An export; or a checkpoint file or a backbone's name, as an export that was never trained."""
    model = os.path.expanduser(model)
    if export := find_export(model):
        return export
    if architecture:
        backbone = _load(architecture, model, seed)
    else:
        backbone = load_backbone(BackboneSettings(name=model), seed=seed, stored=stored)
    patch = backbone.architecture.patch_size
    return Export(backbone, image_size=min(backbone.native_size, 224 // patch * patch), splits=Splits.beside(model))


def find_export(name: str) -> Export | None:
    """The export that a path names, or whose weights it names."""
    path = Path(os.path.expanduser(name))
    if is_export(path):
        return Export.open(path)
    for weights in (path, path / "model.safetensors"):
        if weights.is_file() and is_part_of_export(weights):
            return Export.open(weights.parent)
    return None


def load_backbone(settings: BackboneSettings, *, seed: int = 0, stored: Architecture | None = None) -> Backbone:
    """Load the named backbone. `seed` draws the CLS token of a checkpoint by the paper's authors, which has none.

    `stored` is its architecture when a study began. It settles what the files leave open, so that the study goes on.
    """
    name, weights = os.path.expanduser(settings.name), settings.weights and os.path.expanduser(settings.weights)
    if not weights and _is_path(name):
        return _load(None, name, seed, stored)
    if weights and name == DEFAULT_BACKBONE:  # a study has that name also where its author gave only weights
        return _load(None, weights, seed, stored, by_default=True)
    return _load(name, weights, seed, stored)


def _load(
    name: str | None, weights: str | None, seed: int, stored: Architecture | None = None, *, by_default: bool = False
) -> Backbone:
    """Load weights. The architecture is the one described beside them, or the named one, or that of their shapes."""
    origin = str(weights or name)
    for given in filter(None, (name, weights)):
        refuse_address(given)
    if weights and is_export(Path(weights)):
        return Export.open(Path(weights)).backbone
    if weights:
        file = _local_weights(Path(weights))
        if file.name in _WEIGHT_FILES and any(file.with_name(each).exists() for each in _CONFIG_FILES):
            name = str(file.parent)
    try:
        architecture = _architecture(os.path.expanduser(name)) if name else None
    except AmbiguousModelError:
        if (architecture := stored) is None:
            raise
    found = find_encoder(_read_all(_shards(file) if weights else _download_weights(origin)), origin)
    architecture = architecture or stored or _guess(found, origin, by_default=by_default)
    if stored:
        architecture = architecture.replace({"antialias": stored.antialias})
    if "cls_token" not in found.tensors and "domain_token" in found.dropped:
        found.remarks.append(
            f"{origin} does not store its CLS token. Drawing a random one from seed {seed}. To draw another, change "
            "--seed where the command has it (in a study, `train.seed`)."
        )
        found.tensors["cls_token"] = random_tokens(1, architecture.width, ClsSettings().init_std, seed, "cls")[None]
    backbone = Backbone.checked(architecture, found.tensors, origin)
    log.info("%s", found.summary)
    for remark in found.remarks:
        log.warning("%s", remark)
    return backbone


def _guess(found: FoundEncoder, origin: str, *, by_default: bool) -> Architecture:
    """The architecture of a bare file, unless published models that differ could have written it."""
    guess = Architecture.of_tensors(found.tensors, origin)
    if not guess.is_ambiguous:
        if not guess.layer_scale:
            found.remarks.append(
                f"{origin} does not say its architecture. Assumed {guess.heads} heads, {guess.activation}, and "
                f"ImageNet's mean and deviation. If that is wrong, name a timm model {_HOW_TO_NAME}."
            )
        return guess
    # A supervised ViT has a classifier, and MoCo v3 gives its CLS token no position.
    is_another = "head.weight" in found.dropped or not found.tensors.get("pos_embed", torch.ones(1, 1))[:, 0].any()
    is_default = by_default and not is_another and guess == Architecture.of_timm(DEFAULT_BACKBONE)
    if is_default or (found.is_like_dino and not guess.pre_norm and not guess.registers):
        return guess
    raise AmbiguousModelError(
        f"{origin} could be several models, which differ in their heads, activation or normalisation. Say which "
        f"{_HOW_TO_NAME}: a folder with its config.json, or a timm name such as {DEFAULT_BACKBONE}. Its width is "
        f"{guess.width}, and timm.list_pretrained('*it*_patch{guess.patch_size}_*') lists the names for its patch size."
    )


def _read_all(files: list[Path]) -> Any:
    if len(files) == 1:
        return read_checkpoint(files[0])
    return {key: tensor for file in files for key, tensor in read_checkpoint(file).items()}


def _shards(file: Path) -> list[Path]:
    """The files that an index lists; or any other file itself."""
    if not file.name.endswith(".index.json"):
        return [file]
    names = dict((_read_json(str(file.parent), file.name) or {}).get("weight_map", {})).values()
    return [file.with_name(Path(name).name) for name in sorted(set(map(str, names)))]


def _is_path(name: str) -> bool:
    return os.path.exists(name) or name.startswith((".", "/")) or name.endswith(_CHECKPOINT_SUFFIXES)


def _local_weights(path: Path) -> Path:
    if not path.exists():
        raise InputError(f"{path} does not exist. Give an export, a weights file or folder, or a model's name.")
    if (path / "study.json").exists():
        raise InputError(f"{path} is a study, not a model. Run: cdcls export {path} --out MODEL")
    files = [path] if path.is_file() else [path / name for name in _WEIGHT_FILES if (path / name).exists()][:1]
    files = files or [file for file in path.glob("[!.]*") if file.suffix in _CHECKPOINT_SUFFIXES]
    if any(_SHARD.search(file.name) for file in files):
        raise InputError(f"{path} is only a part of the weights. Give the folder with all shards and their index.json.")
    if len(files) != 1:
        raise InputError(f"{path} has {len(files)} weights files. Give the path of one, such as model.safetensors.")
    return files[0]


def _architecture(name: str) -> Architecture:
    if not _is_path(name) and "/" not in name:
        if not timm.is_model(name):
            hint = suggest(name, timm.list_models(["vit_*", "deit3_*"], pretrained=True))
            if not hint.startswith("Did"):
                hint = "Give a timm name, a hub name such as facebook/dinov2-small, or a path."
            raise InputError(f"{name!r} is neither a path nor a model that timm knows. {hint}")
        return Architecture.of_timm(name)
    config = _read_json(name, "config.json")
    if config is None and (config := _read_json(name, "open_clip_config.json")):
        return read_open_clip_architecture(config, name)
    if config is None:
        raise InputError(f"{name} has no config.json. Give a model in the format of timm, Transformers or OpenCLIP.")
    if "architecture" not in config:
        return read_architecture(config, _read_json(name, "preprocessor_config.json") or {}, name)
    preprocessing = config.get("pretrained_cfg", {})
    architecture = Architecture.of_timm(config["architecture"], **config.get("model_args", {}))
    return architecture.replace({key: preprocessing[key] for key in ("mean", "std") if key in preprocessing})


def _read_json(name: str, filename: str) -> dict[str, Any] | None:
    path = Path(name, filename) if _is_path(name) else _from_hub(name, filename)
    if path is None or not path.exists():
        return None
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is not a JSON object ({error}). Copy or download it again.") from None


def _download_weights(name: str) -> list[Path]:
    repository: str | None = name
    if "/" not in name:
        published = timm.models.get_pretrained_cfg(name)
        repository = published.hf_hub_id if published else None
    if not repository:
        raise InputError(
            f"timm has no pretrained weights for {name}. Give a weights file as the model, with --backbone {name} (in "
            "a study, set backbone.weights)."
        )
    failure = _out_of_reach(name, "weights")
    for filename in _WEIGHT_FILES:
        try:
            if path := _from_hub(repository, filename):
                shards = [_from_hub(repository, shard.name) for shard in _shards(path)]
                return [shard for shard in shards if shard]
        except InputError as error:  # the next file may be in the cache
            if isinstance(error.__cause__, GatedRepoError):
                failure = error
    raise failure


def _from_hub(repository: str, filename: str) -> Path | None:
    """A file of the hub, or None if it has none. An earlier download is used as it is, so the weights never change."""
    repository = repository.removeprefix("hf-hub:").removeprefix("hf_hub:")
    try:
        known = huggingface_hub.try_to_load_from_cache(repository, filename)
        if known is not None:
            return Path(known) if isinstance(known, str) else None  # else known to be absent
        return Path(huggingface_hub.hf_hub_download(repository, filename))
    except RemoteEntryNotFoundError:
        return None
    except GatedRepoError as error:
        raise InputError(
            f"{repository} is a gated model: its makers must grant you access. Ask for it at "
            f"https://huggingface.co/{repository}, and then log in with `hf auth login`, or set HF_TOKEN."
        ) from error
    except Exception as error:  # the hub's client passes on its HTTP library's errors
        if isinstance(error, OSError) and error.errno is not None and not isinstance(error, ConnectionError):
            raise
        log.debug("%s/%s: %s", repository, filename, error)
        raise _out_of_reach(repository, filename) from None


def _out_of_reach(name: str, what: str) -> InputError:
    return InputError(
        f"{name} is not a local path, and its {what} could not be downloaded from the model hub. Check the name. "
        "Without network, download the model elsewhere (`hf download NAME --local-dir DIR`) and give that folder or "
        "its weights file: as backbone.weights in a study, or as MODEL on the command line."
    )
