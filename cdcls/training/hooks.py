"""Calling a trial's methods."""

import torch
from torch import Tensor

from cdcls.errors import WrongReturnError
from cdcls.methods.base import Batch, Hooks, LeadingTokens, Setup, Step
from cdcls.methods.user import Method, backbone_methods, user_methods
from cdcls.output_checks import Shape, check_finite, check_shape, describe

# A user's method, with a check on what each of its hooks returns.


class CheckedMethod(Hooks):
    """A method whose results are checked: shapes always, and values while `checks_values` holds, as that is slow."""

    def __init__(self, method: Hooks) -> None:
        self.method, self.checks_values = method, False
        self.loss_name, self.loss_weight = method.loss_name, method.loss_weight

    def batch(self, batch: Batch) -> Batch:
        returned = self.method.batch(batch)
        self._check_type("batch", returned, Batch)
        self._check("images", batch.images, returned.images, (len(returned.labels), *batch.images.shape[1:]))
        if returned.targets is not None:
            self._check("batch (targets)", batch.images, returned.targets, (len(returned.labels), None))
        return returned

    def lead(self, lead: LeadingTokens, batch: Batch) -> LeadingTokens:
        returned = self.method.lead(lead, batch)
        self._check_type("lead", returned, LeadingTokens)
        self._check("lead", lead.tokens, returned.tokens, tuple(lead.tokens.shape))
        if returned.prompts is not None:
            self._check("lead", lead.tokens, returned.prompts, tuple(lead.tokens.shape))
        return returned

    def tokens(self, x: Tensor) -> Tensor:
        return self._check("tokens", x, self.method.tokens(x), (len(x), None, x.shape[2]))

    def attention(self, block: int, queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        images, heads, length, width = queries.shape
        returned = self.method.attention(block, queries, keys, values)
        if not isinstance(returned, tuple | list) or len(returned) != 3:
            culprit = self._culprit("attention")
            raise WrongReturnError(f"{culprit} returned {describe(returned)}. Return queries, keys and values.")
        queries = self._check("attention (queries)", queries, returned[0], (images, heads, length, None))
        keys = self._check("attention (keys)", keys, returned[1], (images, heads, None, queries.shape[3]))
        values = self._check("attention (values)", values, returned[2], (images, heads, keys.shape[2], width))
        return queries, keys, values

    def output(self, block: int, x: Tensor) -> Tensor:
        return self._check("output", x, self.method.output(block, x), (len(x), None, x.shape[2]))

    def loss(self, step: Step) -> Tensor | None:
        returned = self.method.loss(step)
        if returned is None:
            return None
        if isinstance(returned, Tensor) and returned.numel() == 1:
            returned = returned.reshape(())
        return self._check("loss", step.features, returned, ())

    def _check(self, hook: str, given: Tensor, returned: Tensor, shape: Shape) -> Tensor:
        check_shape(self._culprit(hook), returned, shape)
        if self.checks_values and given.isfinite().all():  # a NaN that it was handed is not its fault
            check_finite(self._culprit(hook), returned)
        return returned

    def _check_type(self, hook: str, returned: object, kind: type) -> None:
        if not isinstance(returned, kind):
            raise WrongReturnError(f"{self._culprit(hook)} returned {describe(returned)}. Return a {kind.__name__}.")

    def _culprit(self, hook: str) -> str:
        return f"{self.method._key}: {hook}"


# A trial's methods, acting one after the other.


class MethodChain(Hooks):
    """The shipped methods in the order of their settings, then the user's."""

    def __init__(self, setup: Setup) -> None:
        built = (group.build(setup) for group in setup.settings.method_groups().values())
        shipped = [*backbone_methods(setup.settings), *(method for method in built if method is not None)]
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

    @property
    def checks_values(self) -> bool:
        return any(method.checks_values for method in self._checked)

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
