"""CD-CLS: cross-domain few-shot learning with Vision Transformers.

The names in `__all__` are the public interface. They load on first use, so importing this package does not
import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cdcls.errors import InputError

if TYPE_CHECKING:
    from cdcls.adapt import Head
    from cdcls.fewshot.classifier import FewShotClassifier
    from cdcls.methods.base import Batch, Setup, Step
    from cdcls.methods.user import Method
    from cdcls.model import Classifier, Encoder, load

__version__ = "0.4.0"
__all__ = [
    "Batch",
    "Classifier",
    "Encoder",
    "FewShotClassifier",
    "Head",
    "InputError",
    "Method",
    "Setup",
    "Step",
    "__version__",
    "load",
]

_HOMES = {
    "Classifier": "model",
    "Encoder": "model",
    "load": "model",
    "FewShotClassifier": "fewshot.classifier",
    "Head": "adapt",
    "Method": "methods.user",
    "Batch": "methods.base",
    "Setup": "methods.base",
    "Step": "methods.base",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'cdcls' has no attribute {name!r}")
    return getattr(import_module(f"cdcls.{_HOMES[name]}"), name)
