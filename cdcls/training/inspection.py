"""Trying a user's methods on the model before any training, to refuse them or to warn of what they would lose."""

import torch

from cdcls.errors import InputError, WrongReturnError
from cdcls.methods.base import Setup
from cdcls.methods.user import Method, backbone_methods, user_methods
from cdcls.model import Backbone, build_model
from cdcls.settings import TrialSettings
from cdcls.training.preparing import PreparedModel
from cdcls.training.pretrained import Pretrained

_FORWARD_HOOKS = ("images", "lead", "tokens", "attention", "output")


def methods_that_lose_parameters(backbone: Backbone, settings: TrialSettings, classes: int) -> list[str]:
    """The user's methods whose own parameters act on the forward pass, though they do not say `training_only`.

    Raises if a method's `prepare` makes a model that cannot be folded into a plain ViT.
    """
    if not settings.train.epochs or not any(method.enabled for method in settings.methods.values()):
        return []
    cpu, shape = torch.device("cpu"), backbone.architecture
    setup = Setup(settings, cpu, shape.width, shape.depth, classes, 1, None, Pretrained(backbone, settings, cpu))
    try:
        methods = [method for method in user_methods(setup) if isinstance(method, Method)]
        model = build_model(backbone, settings)
        PreparedModel(model, [*backbone_methods(settings.train), *methods])
    except WrongReturnError as error:
        raise InputError(str(error)) from None
    except (Exception, SystemExit):  # it may need a GPU, or fail at some settings only: its trials will tell
        return []

    folded = set(model.parameters())
    return [
        method._key
        for method in methods
        if any(map(method.overrides, _FORWARD_HOOKS))
        and any(parameter.requires_grad and parameter not in folded for parameter in method.parameters())
        and not method.training_only
    ]
