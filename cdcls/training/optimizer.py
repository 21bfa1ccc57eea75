"""The optimiser, its state and its schedule."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from cdcls.errors import WrongReturnError
from cdcls.methods.base import Hooks
from cdcls.output_checks import describe
from cdcls.settings import TrainSettings

# Building the optimiser, and putting its state into named tensors and back.

_NUMBER = "#"  # ends the name of a Python number, which is stored as a tensor too


def build_optimizer(groups: list[dict[str, Any]], methods: Sequence[Hooks]) -> Optimizer:
    """AdamW, unless one of the methods has another."""
    offers = {method._key: method.optimizer([dict(group) for group in groups]) for method in methods}
    chosen = {key: optimizer for key, optimizer in offers.items() if optimizer is not None}
    if not chosen:
        return torch.optim.AdamW(groups, fused=True)
    if len(chosen) > 1:
        raise WrongReturnError(
            f"{' and '.join(chosen)} each return an optimizer, and a trial can use only one. Set `enabled: false` on "
            "all but one."
        )
    ((key, optimizer),) = chosen.items()
    if not isinstance(optimizer, Optimizer):
        raise WrongReturnError(f"{key}: optimizer returned {describe(optimizer)}. Return a torch.optim.Optimizer.")
    return optimizer


def optimizer_tensors(optimizer: Optimizer, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The state of each parameter that has one, as `PARAMETER/KEY`."""
    tensors = {}
    for name, parameter in parameters.items():
        for key, value in optimizer.state.get(parameter, {}).items():
            if isinstance(value, Tensor):
                tensors[f"{name}/{key}"] = value
            elif isinstance(value, int | float):
                dtype = torch.float64 if isinstance(value, float) else torch.int64
                tensors[f"{name}/{key}{_NUMBER}"] = torch.tensor(value, dtype=dtype)
            elif value is not None:
                raise WrongReturnError(
                    f"The optimizer keeps {describe(value)} as {key!r}, which no checkpoint can hold. "
                    "Use one whose state is tensors and numbers."
                )
    return tensors


def load_optimizer(optimizer: Optimizer, parameters: Mapping[str, Tensor], tensors: Mapping[str, Tensor]) -> None:
    ordered = (parameter for group in optimizer.param_groups for parameter in group["params"])
    position = {id(parameter): index for index, parameter in enumerate(ordered)}
    state: dict[int, dict[str, Any]] = {}
    for path, value in tensors.items():
        name, _, key = path.rpartition("/")
        own = state.setdefault(position[id(parameters[name])], {})
        own[key.removesuffix(_NUMBER)] = value.item() if key.endswith(_NUMBER) else value
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})  # it knows each tensor's device


# The factor on every learning rate. It depends on the step's number alone, so a resumed run meets the same.


def rate_factor(train: TrainSettings, step: int, steps_per_epoch: int) -> float:
    """The factor on every learning rate. `step` is counted from 0, over the whole training."""
    warmup, total = train.warmup_epochs * steps_per_epoch, train.epochs * steps_per_epoch
    if step < warmup:
        return (step + 1) / warmup
    if train.schedule == "cosine":
        return (1 + math.cos(math.pi * (step - warmup) / (total - warmup))) / 2
    return 1.0
