"""Letting methods change the ViT before training, and turning the trained one back into a plain ViT."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from cdcls.errors import WrongReturnError, first_few
from cdcls.methods.base import Hooks
from cdcls.methods.user import Method, backbone_methods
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
        original = list(model.parameters()) if preparing else []  # kept alive, so that their ids stay theirs
        start = {id(each): each.detach().clone() for each in original}
        for method in preparing:
            self._prepare(method)
        # A checkpoint has these even if they do not learn. It always has the token, which may be a random one.
        self._changed = {"vit.cls_token"}
        for name, tensor in model.state_dict(keep_vars=True).items() if preparing else ():
            if id(tensor) not in start or not torch.equal(tensor, start[id(tensor)]):
                self._changed.add(name)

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

    def state(self) -> dict[str, Tensor]:
        """The tensors that learn or that `prepare` changed. With the backbone, they give the whole model."""
        tensors = self.model.state_dict(keep_vars=True)
        return {name: tensor for name, tensor in tensors.items() if tensor.requires_grad or name in self._changed}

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
    for method in backbone_methods(settings.train) if own else ():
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
