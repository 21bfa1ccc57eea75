"""The files that make an export an MLflow model, which `mlflow models serve` can run. None is a pickle."""

import json
import platform
import zipfile
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

import yaml

from cdcls.model.export import Export
from cdcls.storage import write_text

# What loading a model and reading images import. cdcls itself is on no package index, so it travels as `_CODE`.
REQUIREMENTS = [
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
    "safetensors>=0.5",
    "scipy>=1.14",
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
        width = len(export.description()["features"]) * export.backbone.architecture.width
        return [{"type": "tensor", "tensor-spec": {"dtype": "float32", "shape": [-1, width]}}]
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
