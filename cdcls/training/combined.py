"""A trial's methods, acting one after the other."""

from torch import Tensor

from cdcls.methods.base import Batch, Hooks, Lead, Setup
from cdcls.methods.own import own_methods


class Combined(Hooks):
    """The shipped methods in the order of their settings, then the user's."""

    def __init__(self, setup: Setup) -> None:
        shipped = (group.build(setup) for group in setup.settings.method_groups().values())
        self.methods = [method for method in shipped if method is not None] + own_methods(setup)
        self.replayable = all(method.replayable for method in self.methods)
        self.per_image = all(method.per_image for method in self.methods)
        # Whether the backbone has to take a batch in one piece, as a method may mix its images there.
        self.needs_whole_batch = any(
            method.overrides(hook) and not method.per_image
            for method in self.methods
            for hook in ("tokens", "attention", "output")
        )

    def overrides(self, hook: str) -> bool:
        return any(method.overrides(hook) for method in self.methods)

    def begin_epoch(self, epoch: int) -> None:
        for method in self.methods:
            method.begin_epoch(epoch)

    def batch(self, batch: Batch) -> Batch:
        for method in self.methods:
            batch = method.batch(batch)
        return batch

    def lead(self, lead: Lead, batch: Batch) -> Lead:
        for method in self.methods:
            lead = method.lead(lead, batch)
        return lead

    def tokens(self, x: Tensor) -> Tensor:
        for method in self.methods:
            x = method.tokens(x)
        return x

    def attention(self, block: int, queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        for method in self.methods:
            queries, keys, values = method.attention(block, queries, keys, values)
        return queries, keys, values

    def output(self, block: int, x: Tensor) -> Tensor:
        for method in self.methods:
            x = method.output(block, x)
        return x

    def state(self) -> dict[str, Tensor]:
        return {name: tensor for method in self.methods for name, tensor in method.state().items()}

    def parameter_groups(self) -> dict[str, list[Tensor]]:
        return {name: group for method in self.methods for name, group in method.parameter_groups().items()}
