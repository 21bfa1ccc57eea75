"""A folder that stands alone: weights, preprocessing, settings, scores and origin."""

import json
import tempfile
import zipfile
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError, field_serializer
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.nn import functional as F

from cdcls.data.gate import group_marks
from cdcls.data.images import RESIZE_RATIO
from cdcls.data.scale import IMAGE_BY_IMAGE, Scale
from cdcls.errors import InputError
from cdcls.model.backbone import Architecture, Backbone
from cdcls.model.card import ClassifierScores, EpisodeScores, Origin, Preprocessing, model_card
from cdcls.model.features import pieces_of
from cdcls.model.neighbours import TENSORS, Neighbours
from cdcls.model.tensors import read_tensors, write_tensors
from cdcls.model.vit import ClsViT
from cdcls.settings import EvaluationSettings, TrialSettings
from cdcls.storage import write_text

# What an export knows of images: `splits.json`, which every format has.

NAME = "splits.json"


class Splits(BaseModel):
    met: set[str] = set()  # the marks of the images that trained or chose the model
    fitted_on: set[str] = set()  # those of a classifier's last layer, which the next `fit` replaces
    test_rows: dict[str, list[int]] = {}  # by the fingerprint of a target of its study

    @property
    def marks(self) -> set[str]:
        return self.met | self.fitted_on

    @field_serializer("met", "fitted_on")
    def _in_order(self, marks: set[str]) -> list[str]:
        return sorted(marks)

    def save(self, folder: Path) -> None:
        write_text(folder / NAME, self.model_dump_json())

    @classmethod
    def of_format_2(cls, stored: dict[str, Any]) -> Self:
        """From exports of formats 1 and 2, which list the files' digests, and plain digests of the groups' names."""
        splits = cls()
        for name, split in stored.items():
            marks = splits.fitted_on if name == "(fit)" else splits.met
            marks.update(split.get("select", {}).get("digests", ()), group_marks(split.get("groups", ())))
            if "test" in split:
                splits.test_rows[split["fingerprint"]] = split["test"]["rows"]
        return splits

    @classmethod
    def beside(cls, weights: str) -> Self:
        """Those of an export in timm's format, given its folder or its weights. Any other model has none."""
        path = Path(weights).expanduser()
        file = (path.parent if path.is_file() else path) / NAME
        return cls.model_validate(json.loads(file.read_bytes())) if _is_ours(file) else cls()


def _is_ours(file: Path) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as opened:
        return opened.read(7) == b'{"met":'


# Telling whether an image is like those that a classifier was fitted on, by its distance to the nearest of them.

SKETCH_WIDTH = 1024
_TENSORS = ("signs", "references", "threshold")


def sketch(features: Tensor, signs: Tensor) -> Tensor:
    """(B, F) → (B, at most SKETCH_WIDTH), with nearly the same distances: stretches are added with random signs."""
    width = min(signs.shape[0], SKETCH_WIDTH)
    padded = F.pad(features * signs, (0, -signs.shape[0] % width))
    return padded.unflatten(1, (-1, width)).sum(1)


class Familiarity(nn.Module):
    """Features (B, F) → (B,) whether the nearest of the `references`, which are sketches, is within `threshold`."""

    signs: Tensor
    threshold: Tensor
    centre: Tensor
    centred: Tensor
    squares: Tensor

    def __init__(self, signs: Tensor, references: Tensor, threshold: Tensor) -> None:
        super().__init__()
        self.register_buffer("signs", signs)
        self.register_buffer("threshold", threshold)
        # Measured from the references' middle, the terms of a squared distance are small, and do not cancel in fp32.
        self.register_buffer("centre", references.mean(0))
        self.register_buffer("centred", references - self.centre)
        self.register_buffer("squares", self.centred.square().sum(1))

    def distances(self, features: Tensor) -> Tensor:
        """(B, F) → (B, R), to each reference."""
        x = sketch(features, self.signs) - self.centre
        return (x.square().sum(1, keepdim=True) - 2 * x @ self.centred.T + self.squares).clamp_min(0).sqrt()

    def forward(self, features: Tensor) -> Tensor:
        return self.distances(features).amin(1) <= self.threshold

    def extras(self) -> dict[str, Tensor]:
        """Its tensors, as an export keeps them."""
        tensors = self.signs, self.centred + self.centre, self.threshold
        return {f"familiar.{name}": tensor for name, tensor in zip(_TENSORS, tensors, strict=True)}

    @classmethod
    def of_extras(cls, extras: Mapping[str, Tensor]) -> Self | None:
        if "familiar.threshold" not in extras:
            return None
        return cls(*(extras[f"familiar.{name}"] for name in _TENSORS)).eval()


FORMAT = 3
_FILES = ("cdcls.json", "splits.json", "model.safetensors")


def is_export(folder: Path) -> bool:
    """Whether a path is an export, also a zipped one, or one that has lost its description."""
    zipped = folder.suffix == ".zip" and folder.is_file() and not _is_torch_archive(folder)
    undescribed = all((folder / name).is_file() for name in ("splits.json", "MLmodel"))
    return zipped or undescribed or (folder / "cdcls.json").is_file()


def is_part_of_export(path: Path) -> bool:
    """Whether a weights file needs an export's other files to be read right."""
    with suppress(SafetensorError), safe_open(path, "np") as weights:
        return weights.metadata() == {"cdcls": "export"}
    return False


def _is_torch_archive(path: Path) -> bool:
    with path.open("rb") as file:
        return b"/data.pkl" in file.read(300)


def _without_paths(value: Any) -> Any:
    """A value of JSON, with each local path cut to its last name."""
    if isinstance(value, dict):
        return {key: _without_paths(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_without_paths(each) for each in value]
    return Path(value).name if isinstance(value, str) and value.startswith(("/", "~/")) else value


@dataclass(eq=False)
class StoredPool:
    """What an export keeps of a pool of unlabelled images."""

    tensors: dict[str, Tensor]  # those of `Neighbours`
    fingerprint: str = ""  # of the target that it was chosen on


@dataclass(eq=False)
class Export:
    backbone: Backbone  # with the CLS token that evaluation uses
    image_size: int
    block: int = 1
    settings: TrialSettings = field(default_factory=TrialSettings)
    evaluation: EvaluationSettings = field(default_factory=EvaluationSettings)
    extras: dict[str, Tensor] = field(default_factory=dict)  # domain_tokens, token_of_class, classifier
    scores: EpisodeScores | ClassifierScores = field(default_factory=EpisodeScores)
    origin: Origin = field(default_factory=Origin)
    splits: Splits = field(default_factory=Splits)
    scale: Scale = field(default_factory=Scale)  # of 16-bit and float pixels
    classes: list[str] = field(default_factory=list, kw_only=True)  # of a classifier, with fit.weight and fit.bias
    pools: dict[str, StoredPool] = field(default_factory=dict, kw_only=True)  # by target

    @property
    def width(self) -> int:
        """The length of an image's features. Of several pools, none is used until one is chosen."""
        if len(self.pools) == 1:
            return next(iter(self.pools.values())).tensors["pool"].shape[1]
        architecture = self.backbone.architecture
        return len(pieces_of(self.settings.features, architecture.depth, self.block)) * architecture.width

    @property
    def preprocessing(self) -> Preprocessing:
        cropped = self.settings.features.crop == "center"
        return Preprocessing(
            orientation="turned upright by the EXIF tag",
            transparency="composited onto white",
            resize=int(RESIZE_RATIO * self.image_size) if cropped else self.image_size,
            interpolation="bilinear",
            image_size=self.image_size,
            mean=self.backbone.architecture.mean,
            std=self.backbone.architecture.std,
            sixteen_bit_grey=str(self.scale),
            scale=self.scale,
        )

    def model(self, image_size: int | None = None) -> ClsViT:
        model = ClsViT(self.backbone, self.image_size if image_size is None else image_size, self.block)
        model.features = self.settings.features
        return model.eval()

    def neighbours(self) -> dict[str, Neighbours]:
        return {name: Neighbours(pool.tensors, self.settings.features.neighbours) for name, pool in self.pools.items()}

    def last_layer(self) -> nn.Module:
        """A classifier's last layer: features → calibrated probabilities."""
        weight, bias = self.extras["fit.weight"], self.extras["fit.bias"]
        linear = nn.Linear(weight.shape[1], len(self.classes), device="meta")
        linear.load_state_dict({"weight": weight, "bias": bias}, assign=True)
        return nn.Sequential(linear, nn.Softmax(-1)).requires_grad_(False).eval()

    def familiarity(self) -> Familiarity | None:
        """A classifier's test of features for being familiar. One from an earlier release has none."""
        return Familiarity.of_extras(self.extras)

    def description(self) -> dict[str, Any]:
        architecture, features = self.backbone.architecture, self.settings.features
        settings = self.settings.model_dump(mode="json")
        return {
            "format": FORMAT,
            "architecture": architecture.model_dump(mode="json"),
            "block": self.block,
            "classes": self.classes,
            "features": [piece._asdict() for piece in pieces_of(features, architecture.depth, self.block)],
            "width": self.width,
            "pools": [
                {"target": name, "images": len(pool.tensors["pool"]), "fingerprint": pool.fingerprint}
                for name, pool in self.pools.items()
            ],
            "preprocessing": self.preprocessing.model_dump(mode="json"),
            "settings": _without_paths(settings) | {"adapt": settings["adapt"]},  # a head needs its options
            "evaluation": self.evaluation.model_dump(mode="json"),
            "scores": self.scores.as_json(),
            "origin": _without_paths(self.origin.as_json()),
        }

    def save(self, folder: Path) -> None:
        encoder = {f"vit.{key}": tensor for key, tensor in self.backbone.tensors.items()}
        pools = {
            f"pools.{number}.{name}": pool.tensors[name]
            for number, pool in enumerate(self.pools.values())
            for name in TENSORS
        }
        write_tensors(folder / "model.safetensors", encoder | self.extras | pools, {"cdcls": "export"})
        self.splits.save(folder)
        write_text(folder / "README.md", model_card(self, "cdcls"))
        write_text(folder / "cdcls.json", json.dumps(self.description(), indent=2) + "\n")

    @classmethod
    def open(cls, folder: Path) -> Self:
        if folder.is_file():
            return cls._unzip(folder)
        if lacking := [name for name in _FILES if not (folder / name).is_file()]:
            raise InputError(f"{folder} is not a whole export: it lacks {lacking[0]}. Copy or export it again.")
        origin = str(folder / "cdcls.json")
        try:
            described, splits = (json.loads((folder / name).read_bytes()) for name in ("cdcls.json", "splits.json"))
            if described["format"] > FORMAT:
                raise InputError(f"{origin} has format {described['format']}, from a newer cdcls. Upgrade cdcls.")
            if described["format"] < 3 and described["evaluation"]["disjoint_groups"]:
                described["evaluation"]["disjoint_groups"] = "format 3"
            tensors = read_tensors(folder / "model.safetensors")
            encoder = {key[4:]: tensors.pop(key) for key in list(tensors) if key.startswith("vit.")}
            pools = {
                pool["target"]: StoredPool(
                    {name: tensors.pop(f"pools.{number}.{name}") for name in TENSORS}, pool["fingerprint"]
                )
                for number, pool in enumerate(described.get("pools", []))
            }
            return cls(
                Backbone.checked(Architecture.parse(described["architecture"], origin), encoder, str(folder)),
                described["preprocessing"]["image_size"],
                described["block"],
                TrialSettings.parse(described["settings"], origin),
                EvaluationSettings.parse(described["evaluation"], origin),
                tensors,
                (ClassifierScores if described.get("classes") else EpisodeScores).model_validate(described["scores"]),
                Origin.model_validate(described["origin"]),
                Splits.model_validate(splits) if described["format"] > 2 else Splits.of_format_2(splits),
                Scale.parse(described["preprocessing"].get("scale", IMAGE_BY_IMAGE), origin),
                classes=described.get("classes", []),
                pools=pools,
            )
        except (json.JSONDecodeError, UnicodeError, KeyError, TypeError, AttributeError, ValidationError) as error:
            raise InputError(f"{folder} is not a whole export ({error!r}). Copy or export it again.") from None

    @classmethod
    def _unzip(cls, path: Path) -> Self:
        """Unpack a zipped export. Its files may lie in a folder of the archive."""
        with tempfile.TemporaryDirectory() as scratch:
            try:
                with zipfile.ZipFile(path) as archive:
                    members = [name for name in archive.namelist() if Path(name).name in _FILES]
                    if len({Path(name).parent for name in members}) > 1:
                        raise InputError(f"{path} holds several models. Unzip it, and give the folder of one.")
                    for name in members:
                        Path(scratch, Path(name).name).write_bytes(archive.read(name))
                return cls.open(Path(scratch))
            except (zipfile.BadZipFile, zlib.error) as error:
                raise InputError(f"{path} is not a whole zip file ({error}). Copy or download it again.") from None
            except InputError as error:
                raise InputError(str(error).replace(scratch, str(path))) from None
