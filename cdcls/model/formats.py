"""Writing an export in each format: our own, which MLflow loads too, stock timm's, and ONNX."""

import importlib.util
import json
import logging
import math
import platform
import re
import warnings
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import yaml

from cdcls.errors import InputError, first_few
from cdcls.model.card import EpisodeScores, model_card
from cdcls.model.export import Export
from cdcls.model.tensors import write_tensors
from cdcls.settings import FeatureSettings
from cdcls.storage import write_text

if TYPE_CHECKING:
    from onnx import GraphProto

log = logging.getLogger(__name__)


_TIMM_EPS = 1e-6


def write_export(export: Export, folder: Path) -> None:
    """Write an export, with the files that make it an MLflow model too."""
    export.save(folder)
    write_mlflow_files(export, folder)


def write_timm(export: Export, folder: Path) -> None:
    if export.classes:
        raise InputError("timm's format cannot hold a fitted classifier. Use --format onnx or --format cdcls.")
    if export.block != 1:
        raise InputError(
            f"This model's CLS token joins at block {export.block}, and timm's ViT can only put it before "
            "block 1. Use --format onnx or --format cdcls."
        )
    if export.settings.features.beyond_last_cls():
        export = _with_last_cls_only(export)
    architecture, size = export.backbone.architecture, export.image_size
    tensors = export.model().vit.state_dict()
    # timm's JSON cannot set LayerNorm's epsilon. Scaling the residual stream by c acts like dividing it by c².
    scale = math.sqrt(_TIMM_EPS / architecture.norm_eps)
    writers = r"cls_token|reg_token|pos_embed|patch_embed|norm_pre|blocks\.\d+\.(attn\.proj|mlp\.fc2)"
    tensors = {key: tensor * scale if re.match(writers, key) else tensor for key, tensor in tensors.items()}
    config = {
        # The name only chooses the kind of MLP; the arguments replace everything else.
        "architecture": "vit_giant_patch14_dinov2" if architecture.activation == "swiglu" else "vit_small_patch16_224",
        "num_classes": 0,
        "model_args": architecture.timm_arguments(size) | {"init_values": float(architecture.layer_scale)},
        "pretrained_cfg": {
            "input_size": [3, size, size],
            "fixed_input_size": True,
            "interpolation": "bilinear",
            "crop_mode": "squash",
            "crop_pct": size / (export.preprocessing.resize + 0.01),
            "mean": architecture.mean,
            "std": architecture.std,
            "num_classes": 0,
        },
    }
    write_tensors(folder / "model.safetensors", tensors)
    export.splits.save(folder)
    write_text(folder / "config.json", json.dumps(config, indent=2) + "\n")
    write_text(folder / "README.md", model_card(export, "timm"))


def _with_last_cls_only(export: Export) -> Export:
    """The export as timm can hold it. Its scores give way to a note on what was left out, and what that costs."""
    features, scores = export.settings.features, export.scores
    left_out = ", ".join(f"features.{key}: {value}" for key, value in features.beyond_last_cls().items())
    note = f"timm's ViT gives only the last CLS token of one view, so this backbone lacks the model's {left_out}. "
    if isinstance(scores, EpisodeScores) and scores.last_cls_score:
        note += f"On the selection images it then scores {scores.last_cls_score:.2f} instead of {scores.score:.2f}. "
    else:
        note += "To measure what that costs, run `cdcls evaluate` on this folder and on the whole model. "
    note += "The formats cdcls and onnx keep everything."
    log.warning("%s", note)
    settings = export.settings.model_copy(update={"features": FeatureSettings(crop=features.crop)})
    return replace(export, settings=settings, scores=EpisodeScores(summary=note), pools={})


def write_onnx(export: Export, folder: Path, *, numeric: bool = False) -> None:
    """Write an ONNX model. A `numeric` one suits simpler runtimes, such as OpenCV: no strings, one image at a time."""
    if importlib.util.find_spec("onnxscript") is None:
        raise InputError("ONNX export needs the `onnx` extra. Run: pip install onnx onnxscript")
    import onnx

    if len(export.pools) > 1:
        raise InputError(
            f"This model has unlabelled images of several targets, and an ONNX file can hold those of one. Export it "
            f"from its study with --target, and one of: {first_few(export.pools)}."
        )
    stages = [export.model(), *export.neighbours().values(), *([export.last_layer()] if export.classes else [])]
    folder.mkdir(parents=True, exist_ok=True)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            torch.nn.Sequential(*stages).eval(),
            (torch.zeros(1 if numeric else 2, 3, export.image_size, export.image_size),),
            input_names=["images"],
            output_names=["probabilities" if export.classes else "features"],
            dynamic_shapes=None if numeric else ({0: "batch"},),
            custom_translation_table={torch.ops.aten.flip.default: _flip} if numeric else None,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    _remove_notes(model.graph)
    if export.classes and not numeric:
        _add_labels(model.graph, export.classes)
    onnx.save(model, folder / "model.onnx")
    if export.classes:
        write_text(folder / "classes.json", json.dumps(export.classes, indent=2) + "\n")
    export.splits.save(folder)
    write_text(folder / "preprocessing.json", export.preprocessing.model_dump_json(indent=2) + "\n")
    write_text(folder / "README.md", model_card(export, "onnx-numeric" if numeric else "onnx"))


def _flip(tensor: Any, dims: Sequence[int]) -> Any:
    """`torch.flip` in ONNX, by indices. The exporter slices backwards, which OpenCV 4 cannot."""
    import onnxscript

    op: Any = onnxscript.opset18
    for dim in dims:
        backwards = op.Constant(value_ints=list(reversed(range(tensor.shape[dim]))))
        tensor = op.Gather(tensor, backwards, axis=dim % len(tensor.shape))
    return tensor


def _remove_notes(graph: "GraphProto") -> None:
    """Remove the exporter's notes. They hold stack traces, with the paths of this machine."""
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        part.ClearField("metadata_props")
        part.ClearField("doc_string")


def _add_labels(graph: "GraphProto", classes: list[str]) -> None:
    """Add the class names to a finished ONNX graph. PyTorch has no strings to trace."""
    from onnx import TensorProto, helper, numpy_helper

    graph.initializer.append(numpy_helper.from_array(np.array(classes, object), "classes"))
    graph.node.append(helper.make_node("ArgMax", ["probabilities"], ["likeliest"], axis=1, keepdims=0))
    graph.node.append(helper.make_node("Gather", ["classes", "likeliest"], ["labels"]))
    graph.output.insert(0, helper.make_tensor_value_info("labels", TensorProto.STRING, ["batch"]))


# The files that make an export an MLflow model, which `mlflow models serve` can run. None is a pickle.

# What loading a model and reading images import. cdcls itself is on no package index, so it travels as `_CODE`.
REQUIREMENTS = [
    "chardet>=7.8,<8",
    "filelock>=3.16",
    "huggingface-hub>=2.8,<3",
    "imagecodecs>=2025",
    "joblib>=1.4",
    "mlflow>=3",
    "numpy>=2.1",
    "pandas>=2.2",
    "pillow>=11.3",
    "psutil>=6",
    "pydantic>=2.11,<3",
    "pyyaml>=6",
    "rich>=14",
    "safetensors>=0.5",
    "scipy>=1.15",
    "tifffile>=2025",
    "timm>=1.0.32,<1.1",
    "torch>=2.9",
    "torchvision>=0.24",
]
_CODE = "code.zip"  # MLflow puts it on the import path


def write_mlflow_files(export: Export, folder: Path) -> None:
    python, installed = platform.python_version(), ["-r requirements.txt"]
    flavor = {
        "loader_module": "cdcls.model.pyfunc",
        "code": _CODE,
        "python_version": python,
        "env": {"virtualenv": "python_env.yaml", "conda": "conda.yaml"},
    }
    signature = {"inputs": json.dumps([_column("image", "binary")]), "outputs": json.dumps(_outputs(export))}
    documents = {
        # The last key has MLflow pass the input on as it is. It would otherwise refuse lists and arrays of images.
        "MLmodel": {
            "flavors": {"python_function": flavor},
            "signature": signature,
            "is_signature_from_type_hint": True,
        },
        "python_env.yaml": {"python": python, "build_dependencies": ["pip"], "dependencies": installed},
        "conda.yaml": {
            "name": "cdcls-model",
            "channels": ["conda-forge"],
            "dependencies": [f"python={python}", "pip", {"pip": REQUIREMENTS}],
        },
    }
    for name, content in documents.items():
        write_text(folder / name, yaml.safe_dump(content, sort_keys=False))
    write_text(folder / "requirements.txt", "".join(f"{requirement}\n" for requirement in REQUIREMENTS))
    _write_code(folder / _CODE)


def _outputs(export: Export) -> list[dict[str, Any]]:
    if not export.classes:
        return [{"type": "tensor", "tensor-spec": {"dtype": "float32", "shape": [-1, export.width]}}]
    columns = [_column("label", "string"), _column("score", "float")]
    columns += [_column(f"probability_{name}", "float") for name in export.classes]
    if export.familiarity():
        columns.append(_column("familiar", "boolean"))
    return columns


def _column(name: str, kind: str) -> dict[str, Any]:
    return {"type": kind, "name": name, "required": True}


def _write_code(path: Path) -> None:
    """Zip the package's source. It is read as a resource, since this copy may itself run from such a file."""

    def add(source: Traversable, name: str) -> None:
        if source.is_dir():
            for child in sorted(source.iterdir(), key=lambda child: child.name):
                add(child, f"{name}/{child.name}")
        elif name.endswith(".py"):
            archive.writestr(zipfile.ZipInfo(name), source.read_bytes(), zipfile.ZIP_DEFLATED)

    with zipfile.ZipFile(path, "w") as archive:
        add(files("cdcls"), "cdcls")
