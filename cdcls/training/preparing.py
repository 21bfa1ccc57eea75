"""Letting methods change the ViT before training, and turning the trained one back into a plain ViT."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from cdcls import hardware
from cdcls.errors import InputError, WrongReturnError, first_few
from cdcls.methods.base import Hooks, Setup
from cdcls.methods.user import Method, backbone_methods, user_methods
from cdcls.model import Backbone, ClsViT, build_model
from cdcls.model.blocks import is_watched
from cdcls.settings import TrialSettings


class PreparedModel:
    """A model after its methods' `prepare`. It knows who added which parameter, and what a checkpoint has to hold."""

    def __init__(self, model: ClsViT, methods: Sequence[Hooks]) -> None:
        self.model = model
        self.added: dict[str, list[Tensor]] = {}  # by the name of the learning rate
        self._to_fold: set[str] = set()
        preparing = [method for method in methods if method.overrides("prepare")]
        self.pretrained = set(model.parameters())  # also keeps them alive, so that their ids stay theirs
        # A method that has seen the ViT can freeze or change any tensor at any time.
        start = {id(each): each.detach().clone() for each in self.pretrained} if preparing else {}
        for method in preparing:
            self._prepare(method)
        self._start = {name: start.get(id(each)) for name, each in self.tensors().items() if preparing}

    def _prepare(self, method: Hooks) -> None:
        vit = self.model.vit
        structure, parameters, depths = set(_structure(vit)), set(map(id, vit.parameters())), _parametrized(self.model)
        was_watched = is_watched(vit)
        method.prepare(vit)
        if changed := sorted({name for name, _ in structure ^ set(_structure(vit))}):
            raise WrongReturnError(
                f"{method._key}: prepare added, removed or replaced {first_few(changed, 3)}, which a plain ViT cannot "
                "hold. Express the change with torch.nn.utils.parametrize.register_parametrization."
            )
        if parametrize.is_parametrized(vit, "cls_token"):
            raise WrongReturnError(f"{method._key}: prepare parametrized cls_token. Use the `cls.*` settings for it.")
        if is_watched(vit) and not was_watched and not method.training_only:
            raise WrongReturnError(
                f"{method._key}: prepare registered a PyTorch hook, which evaluation would drop. If that is meant, "
                "set `training_only = True` in its class. If not, use a parametrization."
            )
        parts = [module for name, module in vit.named_modules() if ".parametrizations." in f".{name}"]
        owned = [module for module in parts if not isinstance(module, parametrize.ParametrizationList)]
        found = (each for module in owned for each in module.parameters(recurse=False))
        self.added[method._key] = [each for each in found if id(each) not in parameters]
        if isinstance(method, Method):  # evaluation and export must not need the user's code
            self._to_fold |= {name for name, depth in _parametrized(self.model).items() if depth != depths.get(name)}

    def tensors(self) -> dict[str, Tensor]:
        return self.model.state_dict(keep_vars=True)

    def state(self) -> dict[str, Tensor]:
        """The tensors that learn or have changed, and the token. With the backbone, they give the whole model."""
        return {
            name: tensor
            for name, tensor in self.tensors().items()
            if tensor.requires_grad or name == "vit.cls_token" or self._has_changed(name, tensor)
        }

    def _has_changed(self, name: str, tensor: Tensor) -> bool:
        if name not in self._start:
            return False
        start = self._start[name]
        return start is None or not torch.equal(tensor.cpu(), start)

    @torch.no_grad()
    def folded(self) -> dict[str, Tensor]:
        """The values of the tensors that a user's method parametrized, under their plain names."""
        values, was_training = {}, self.model.training
        self.model.eval()  # a parametrization may have dropout
        for name in sorted(self._to_fold):
            path, _, tensor = name.rpartition(".")
            values[name] = getattr(self.model.get_submodule(path), tensor)
        self.model.train(was_training)
        return values


def plain_model(
    backbone: Backbone, settings: TrialSettings, checkpoint: dict[str, Tensor]
) -> tuple[ClsViT, dict[str, Tensor]]:
    """The model in a checkpoint, with every parametrization folded in, and the checkpoint's other tensors."""
    model = build_model(backbone, settings)
    own = {name: tensor for name, tensor in checkpoint.items() if name.startswith("vit.")}
    for method in backbone_methods(settings) if own else ():
        method.prepare(model.vit)
    if parametrized := _parametrized(model):
        model.load_state_dict(own, strict=False)
        for name in parametrized:
            path, _, tensor = name.rpartition(".")
            parametrize.remove_parametrizations(model.get_submodule(path), tensor)
    model.load_state_dict(own, strict=False)
    return model, {name: tensor for name, tensor in checkpoint.items() if name not in own}


def _parametrized(model: nn.Module) -> dict[str, int]:
    """The name of each parametrized tensor, and how many parametrizations it has."""
    return {
        name.replace(".parametrizations.", "."): len(module)
        for name, module in model.named_modules()
        if isinstance(module, parametrize.ParametrizationList)
    }


def _structure(vit: nn.Module) -> Iterator[tuple[str, object]]:
    """All that makes the ViT what it is, by name, but for its tensors' values and their parametrizations."""
    for path, module in vit.named_modules(prefix="vit"):
        if ".parametrizations" in path:
            continue
        yield path, id(module)
        for name, value in vars(module).items():
            if name != "training" and (isinstance(value, int | float | str) or name == "forward"):
                yield f"{path}.{name}", value
        names = [name for name, _ in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))]
        for name in [*names, *getattr(module, "parametrizations", ())]:
            yield f"{path}.{name}", getattr(module, name).shape


# A frozen copy of the pretrained model, for methods that distil from it.


class Pretrained:
    """It is built on first use. It is no `nn.Module`, so a method that keeps it does not put it in checkpoints."""

    def __init__(self, backbone: Backbone, settings: TrialSettings, device: torch.device) -> None:
        self._backbone, self._settings, self._device = backbone, settings, device

    @cached_property
    def module(self) -> ClsViT:
        """It takes normalised images, and has timm's ViT as `vit`."""
        model = ClsViT(self._backbone, self._settings.backbone.image_size)
        return model.requires_grad_(False).eval().to(self._device)

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        """(B, 3, size, size) in [0, 1] → the final CLS outputs, (B, D)."""
        with hardware.autocast(self._device, self._settings.train.precision):
            return self.module(self.module.normalize(images))


# Trying a user's methods on the model before any training, to refuse them or to warn of what they would lose.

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
        PreparedModel(model, [*backbone_methods(settings), *methods])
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
