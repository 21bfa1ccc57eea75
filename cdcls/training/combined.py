"""A trial's methods, acting one after the other."""

import torch
from torch import Tensor

from cdcls.methods.base import Batch, Hooks, LeadingTokens, Setup, Step
from cdcls.methods.user import Method, backbone_methods, user_methods
from cdcls.training.checked import CheckedMethod


class MethodChain(Hooks):
    """The shipped methods in the order of their settings, then the user's."""

    def __init__(self, setup: Setup) -> None:
        built = (group.build(setup) for group in setup.settings.method_groups().values())
        shipped = [*backbone_methods(setup.settings.train), *(method for method in built if method is not None)]
        self.own = own = user_methods(setup)
        self.methods = shipped + own
        self._checked = [CheckedMethod(method) for method in own]
        self._chain = [*shipped, *self._checked]
        self.replayable = all(method.replayable for method in self.methods)
        self.per_image = all(method.per_image for method in self.methods)
        # Whether the backbone has to take a batch in one piece, as a method may mix its images there.
        self.needs_whole_batch = any(
            method.overrides(hook) and not method.per_image
            for method in self.methods
            for hook in ("tokens", "attention", "output")
        )

    def to(self, device: torch.device) -> None:
        for method in self.own:
            if isinstance(method, Method):
                method.to(device)

    def check_values(self, on: bool) -> None:
        """Whether to look for NaN in what the user's hooks return."""
        for method in self._checked:
            method.checks_values = on

    def overrides(self, hook: str) -> bool:
        return any(method.overrides(hook) for method in self.methods)

    def begin_epoch(self, epoch: int) -> None:
        for method in self.methods:
            method.begin_epoch(epoch)

    def batch(self, batch: Batch) -> Batch:
        for method in self._chain:
            batch = method.batch(batch)
        return batch

    def lead(self, lead: LeadingTokens, batch: Batch) -> LeadingTokens:
        for method in self._chain:
            lead = method.lead(lead, batch)
        return lead

    def tokens(self, x: Tensor) -> Tensor:
        for method in self._chain:
            x = method.tokens(x)
        return x

    def attention(self, block: int, queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        for method in self._chain:
            queries, keys, values = method.attention(block, queries, keys, values)
        return queries, keys, values

    def output(self, block: int, x: Tensor) -> Tensor:
        for method in self._chain:
            x = method.output(block, x)
        return x

    def losses(self, step: Step) -> list[tuple[str, float, Tensor]]:
        """The name, weight and value of each term."""
        values = [(method, method.loss(step)) for method in self._chain]
        return [(method.loss_name, method.loss_weight, value) for method, value in values if value is not None]

    def state(self) -> dict[str, Tensor]:
        return {name: tensor for method in self.methods for name, tensor in method.state().items()}

    def parameter_groups(self) -> dict[str, list[Tensor]]:
        return {name: group for method in self.methods for name, group in method.parameter_groups().items()}
