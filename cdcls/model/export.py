"""A folder that stands alone: weights, preprocessing, settings, scores and origin."""

import json
import tempfile
import zipfile
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from cdcls.data.images import RESIZE_RATIO
from cdcls.data.scale import IMAGE_BY_IMAGE, Scale
from cdcls.errors import InputError
from cdcls.model.architecture import Architecture
from cdcls.model.backbone import Backbone
from cdcls.model.card import model_card
from cdcls.model.familiarity import Familiarity
from cdcls.model.features import pieces_of
from cdcls.model.tensors import read_tensors, write_tensors
from cdcls.model.vit import ClsViT
from cdcls.settings import EvaluationSettings, TrialSettings
from cdcls.storage import write_text

FORMAT = 2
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


@dataclass(eq=False)
class Export:
    backbone: Backbone  # with the CLS token that evaluation uses
    image_size: int
    block: int = 1
    settings: TrialSettings = field(default_factory=TrialSettings)
    evaluation: EvaluationSettings = field(default_factory=EvaluationSettings)
    extras: dict[str, Tensor] = field(default_factory=dict)  # domain_tokens, token_of_class, classifier
    scores: dict[str, Any] = field(default_factory=dict)
    origin: dict[str, Any] = field(default_factory=dict)
    splits: dict[str, Any] = field(default_factory=dict)  # target → role, and each part's image digests
    scale: Scale = field(default_factory=Scale)  # of 16-bit and float pixels
    classes: list[str] = field(default_factory=list, kw_only=True)  # of a classifier, with fit.weight and fit.bias

    def model(self, image_size: int | None = None) -> ClsViT:
        model = ClsViT(self.backbone, self.image_size if image_size is None else image_size, self.block)
        model.features = self.settings.features
        return model.eval()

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
        return {
            "format": FORMAT,
            "architecture": architecture.model_dump(mode="json"),
            "block": self.block,
            "classes": self.classes,
            "features": [piece._asdict() for piece in pieces_of(features, architecture.depth, self.block)],
            "preprocessing": {
                "orientation": "turned upright by the EXIF tag",
                "transparency": "composited onto white",
                "resize": int(RESIZE_RATIO * self.image_size) if features.crop == "center" else self.image_size,
                "interpolation": "bilinear",
                "image_size": self.image_size,
                "mean": architecture.mean,
                "std": architecture.std,
                "sixteen_bit_grey": str(self.scale),
                "scale": self.scale.model_dump(mode="json"),
            },
            "settings": self.settings.model_dump(mode="json"),
            "evaluation": self.evaluation.model_dump(mode="json"),
            "scores": self.scores,
            "origin": self.origin,
        }

    def save(self, folder: Path) -> None:
        encoder = {f"vit.{key}": tensor for key, tensor in self.backbone.tensors.items()}
        write_tensors(folder / "model.safetensors", encoder | self.extras, {"cdcls": "export"})
        write_text(folder / "splits.json", json.dumps(self.splits))
        write_text(folder / "README.md", model_card(self.description(), "cdcls"))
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
            tensors = read_tensors(folder / "model.safetensors")
            encoder = {key[4:]: tensors.pop(key) for key in list(tensors) if key.startswith("vit.")}
            return cls(
                Backbone.checked(Architecture.parse(described["architecture"], origin), encoder, str(folder)),
                described["preprocessing"]["image_size"],
                described["block"],
                TrialSettings.parse(described["settings"], origin),
                EvaluationSettings.parse(described["evaluation"], origin),
                tensors,
                described["scores"],
                described["origin"],
                splits,
                Scale.parse(described["preprocessing"].get("scale", IMAGE_BY_IMAGE), origin),
                classes=described.get("classes", []),
            )
        except (json.JSONDecodeError, UnicodeError, KeyError, TypeError) as error:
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
