"""CD-CLS: a frozen random CLS token, and a learnable token for each pseudo-domain of the source."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from cdcls.methods.base import Batch, Hooks, LeadingTokens, MethodSettings, Setup, Step

if TYPE_CHECKING:
    from torch import Tensor

    from cdcls.settings import TrialSettings


def orthogonality(cls_token: Tensor, tokens: Tensor) -> Tensor:
    """The term that λ weighs: the mean absolute cosine of tokens (..., K, D) with the CLS token (D,)."""
    from torch.nn import functional as F

    return F.cosine_similarity(cls_token, tokens, dim=-1).abs().mean(-1)


class CdCls(Hooks):
    replayable = per_image = True
    loss_name = "orthogonality"

    def lead(self, lead: LeadingTokens, batch: Batch) -> LeadingTokens:
        """Each image's CLS token is the frozen one plus its domain's (equation 4)."""
        from torch.nn import functional as F

        cls_token = self.redrawn if self.cls.redraw else lead.cls_token
        tokens, prompts = cls_token.expand_as(lead.tokens), None
        if batch.domains is not None and self.domains.combine == "add":
            tokens = tokens + F.embedding(batch.domains, self.domain_tokens)
        elif batch.domains is not None:
            prompts = F.embedding(batch.domains, self.domain_tokens)
        return LeadingTokens(tokens, prompts, cls_token, self.domain_tokens)

    def loss(self, step: Step) -> Tensor | None:
        """Equation 5. The loop adds it to the cross-entropy with the weight λ, which is equation 6."""
        return orthogonality(step.cls_token, self.domain_tokens) if self.domains.count else None

    def batch(self, batch: Batch) -> Batch:
        if self.domains.count:
            batch = batch._replace(domains=self._assign(batch))
        if self.cls.redraw:
            self.redrawn.normal_().mul_(self.cls.init_std)
        return batch

    def _assign(self, batch: Batch) -> Tensor:
        match self.domains.assign:
            case "cluster":
                return self.token_of_class[batch.labels]
            case "random":
                return batch.labels.clone().random_(len(self.domain_tokens))
            case "style":
                return batch.styles
            case "style_and_class":
                return batch.styles * len(self.token_of_class) + batch.labels

    def __init__(self, setup: Setup) -> None:
        import torch

        from cdcls.tokens import random_tokens

        self.cls, self.domains, classes = setup.settings.cls, setup.settings.domains, setup.classes
        self.loss_weight = self.domains.orth_weight
        count = classes if self.domains.count == "classes" else self.domains.count
        in_turn = [label % max(count, 1) for label in range(classes)]
        self.token_of_class = torch.tensor(setup.clusters or in_turn, device=setup.device)
        if count:
            count = {"style": setup.styles, "style_and_class": setup.styles * classes}.get(self.domains.assign, count)
        start = random_tokens(count, setup.width, self.domains.init_std, setup.settings.train.seed, "domains")
        self.domain_tokens = torch.nn.Parameter(start.to(setup.device))
        self.redrawn = torch.zeros(setup.width, device=setup.device)

    def state(self) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {"domain_tokens": self.domain_tokens}
        if self.domains.count and self.domains.assign == "cluster":
            state["token_of_class"] = self.token_of_class
        return state

    def parameter_groups(self) -> dict[str, list[Tensor]]:
        return {"domains": [self.domain_tokens]}


class ClsSettings(MethodSettings):
    init: Literal["random", "pretrained"] = "random"
    """Where the CLS token comes from. Its pretrained position embedding is added in both cases."""
    init_std: float = Field(0.02, ge=0)
    """Standard deviation of the random token; 0 gives a zero token."""
    seed: Annotated[int, Field(ge=0, lt=2**31)] | None = None
    """Draws the random token, in place of `train.seed`. Once set it can be searched, and a confirmation keeps it."""
    train: bool = False
    """Whether the token learns, at the backbone's rate."""
    block: int = Field(1, ge=1)
    """The token joins the sequence before this block. 1 is the stock ViT."""
    redraw: bool = False
    """Draw a new random token at every training step."""
    at_test: Literal["kept", "random"] = "kept"
    """`random` evaluates with a fresh seeded token: the paper's "not loading CLS"."""

    @model_validator(mode="after")
    def _check_redraw(self) -> Self:
        if self.redraw and self.train:
            raise ValueError("a token that is redrawn at every step cannot learn. Set redraw or train to false.")
        return self

    def inert(self, trial: TrialSettings) -> set[str]:
        inert = set() if trial.train.epochs else {"train", "redraw"}
        if self.init == "pretrained" and not (self.redraw and trial.train.epochs):
            inert.add("init_std")
        if self.init == "pretrained" or self.init_std == 0:
            inert.add("seed")
        return inert


class DomainSettings(MethodSettings):
    count: Annotated[int, Field(ge=0)] | Literal["classes"] = "classes"
    """Number of domain tokens: 0 for none, `classes` for one per source class. From 2 to classes − 1, classes
    are grouped by k-means on the trained baseline's classifier."""
    orth_weight: float = Field(100.0, ge=0)
    """λ, the weight of the mean absolute cosine between the CLS token and the domain tokens."""
    lr_scale: float = Field(0.01, ge=0)
    """The domain tokens' learning rate divided by `train.lr`."""
    init_std: float = Field(0.009, ge=0)
    """Standard deviation of the initial domain tokens."""
    train: bool = True
    """If false, the domain tokens stay random."""
    assign: Literal["cluster", "random", "style", "style_and_class"] = "cluster"
    """Which token an image gets: its class's, a random one at each step, its style's, or its style and
    class's. The last two need `train.styles`, and set the number of tokens themselves."""
    combine: Literal["add", "prompt"] = "add"
    """Add the domain token to the CLS token, or put it in the sequence as a token of its own."""

    def build(self, setup: Setup) -> CdCls:
        return CdCls(setup)

    def learning_rates(self, lr: float) -> dict[str, float]:
        return {"domains": lr * self.lr_scale if self.count and self.train else 0.0}

    def inert(self, trial: TrialSettings) -> set[str]:
        if not self.count:
            return set(type(self).model_fields) - {"count"}
        inert = set() if self.train else {"lr_scale"}
        if self.assign.startswith("style"):
            inert.add("count")
        elif self.count == 1:
            inert.add("assign")
        cls, rates = trial.cls, trial.learning_rates()
        token_stays_zero = cls.init == "random" and cls.init_std == 0
        if not rates["cls"] and (token_stays_zero or not rates["domains"]):
            inert.add("orth_weight")
        return inert


# Pseudo-domains: k-means on the rows of the trained baseline's classifier.


def cluster_classes(classifier: np.ndarray, count: int) -> list[int]:
    """Each class's cluster. Clusters are numbered as they first appear, so equal groupings are equal lists."""
    from sklearn.cluster import KMeans  # here, because it would add two seconds to the start of every worker

    clusters = KMeans(count, n_init=10, random_state=0).fit_predict(classifier.astype(np.float64)).tolist()
    order = list(dict.fromkeys(clusters))
    return [order.index(cluster) for cluster in clusters]
