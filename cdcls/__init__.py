"""CD-CLS: cross-domain few-shot learning with Vision Transformers.

The names in `__all__` are the public interface. They load on first use, so importing this package does not
import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cdcls.errors import InputError

if TYPE_CHECKING:
    from cdcls.fewshot import FewShotClassifier
    from cdcls.model import Encoder, load
    from cdcls.training import Step

__version__ = "0.1.0"
__all__ = ["Encoder", "FewShotClassifier", "InputError", "Step", "__version__", "load"]

_HOMES = {"Encoder": "model", "load": "model", "FewShotClassifier": "fewshot", "Step": "training"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'cdcls' has no attribute {name!r}")
    return getattr(import_module(f"cdcls.{_HOMES[name]}"), name)
