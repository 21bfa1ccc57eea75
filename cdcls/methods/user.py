"""A user's methods and loss terms, and the method of `train.parameters`, made from the settings that name them."""

from dataclasses import replace
from functools import partial

from torch import Tensor, nn

from cdcls.errors import InputError
from cdcls.methods.base import Batch, Hooks, Setup, Step
from cdcls.plugins import check_call, import_named
from cdcls.settings import BACKBONE_METHODS, LossSettings, TrialSettings, UserMethodSettings


class Method(Hooks, nn.Module):
    """The base of a method of your own. Its constructor takes its options, and it overrides the hooks that it needs.

    Its parameters are trained. They and its buffers are checkpointed; any other state is lost at a resume.
    """

    def setup(self, setup: Setup) -> None:
        """Make the parameters whose shapes depend on the backbone or the source. They are moved to the device."""

    def images(self, images: Tensor) -> Tensor:
        """Change the augmented images, (B, 3, size, size) in [0, 1]. Called once a step."""
        return images

    def batch(self, batch: Batch) -> Batch:
        """Change the images and their labels together, as mixup does. Called once a step."""
        return batch._replace(images=self.images(batch.images))

    def overrides(self, hook: str) -> bool:
        return getattr(type(self), hook) is not getattr(Method, hook)

    def state(self) -> dict[str, Tensor]:
        return self.state_dict(prefix=f"{self._key}.", keep_vars=True)

    def parameter_groups(self) -> dict[str, list[Tensor]]:
        return {self._key: list(self.parameters())}


class LossTerm(Hooks):
    def __init__(self, name: str, term: LossSettings) -> None:
        function = import_named(term.function, f"losses.{name}.function")
        check_call(function, f"losses.{name}.options", None, **term.options)
        self.function = partial(function, **term.options)
        self._key, self.loss_name, self.loss_weight = f"losses.{name}", f"own/{name}", term.weight

    def loss(self, step: Step) -> Tensor:
        return self.function(step)


def backbone_methods(settings: TrialSettings) -> list[Hooks]:
    """The method that `train.parameters` names, if the backbone learns only in part."""
    train = settings.train
    if train.parameters == "all" or not settings.learning_rates()["backbone"]:
        return []
    return [import_named(BACKBONE_METHODS[train.parameters], "train.parameters")(train)]


def user_methods(setup: Setup) -> list[Hooks]:
    settings = setup.settings
    methods = [_build(name, method, setup) for name, method in settings.methods.items() if method.enabled]
    return [*methods, *(LossTerm(name, term) for name, term in settings.losses.items() if term.weight)]


def check_user_methods(settings: TrialSettings) -> None:
    """Raises unless each can be imported and takes its options, also those that are switched off."""
    for name, method in settings.methods.items():
        _class_of(name, method)
    for name, term in settings.losses.items():
        LossTerm(name, term)


def _class_of(name: str, settings: UserMethodSettings) -> type[Method]:
    kind = import_named(settings.class_, f"methods.{name}.class", Method)
    if kind.__init__ is Method.__init__ and settings.options:
        raise InputError(f"methods.{name}.options: {settings.class_} has no constructor to take them. Give it one.")
    check_call(kind, f"methods.{name}.options", **settings.options)
    return kind


def _build(name: str, settings: UserMethodSettings, setup: Setup) -> Method:
    method = _class_of(name, settings)(**settings.options)
    method._key, method.loss_name = f"methods.{name}", f"methods/{name}"
    method.setup(setup if settings.unlabelled else replace(setup, unlabelled=None))
    return method
