"""A user's method, with a check on what each of its hooks returns."""

from torch import Tensor

from cdcls.errors import WrongReturnError
from cdcls.methods.base import Batch, Hooks, LeadingTokens, Step
from cdcls.output_checks import Shape, check_finite, check_shape, describe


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
