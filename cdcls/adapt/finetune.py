"""The heads that train on the support set.

The classifier is a matrix without bias on L2-normalised features. It starts at the normalised class means,
so every episode starts from the same state and nothing random enters. The loss is summed over episodes, and
both optimisers act on each number alone, so an episode learns the same in a batch as by itself.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cdcls.adapt.base import Head
from cdcls.adapt.prototypes import SHARPNESS, centred, class_means
from cdcls.methods.cd_cls import DomainSettings, orthogonality
from cdcls.model import Encoder, in_chunks, random_tokens
from cdcls.model.features import stack_views
from cdcls.settings import VIEWS

# Cross-entropy on the support set trains a classifier and, if asked, tokens.

MOMENTUM = 0.9
TOKEN_SETTINGS = ("cls", "cls_lr", "orth_weight")


@dataclass(eq=False)
class Finetune(Head):
    normalize: str
    steps: int
    lr: float
    cls: str
    cls_lr: float
    orth_weight: float
    geometric = True

    def fit(self, support: Tensor, targets: Tensor) -> None:
        """The start and every gradient are combinations of the S support features.

        So SGD runs on the (W, S) coefficients of that combination, which is exact and spares the D-wide products.
        """
        self.support = support
        x, wanted = self._input(support), targets.T
        mix = wanted / wanted.sum(1, keepdim=True) / class_means(x, targets).norm(dim=-1, keepdim=True).clamp_min(1e-12)
        gram = x @ x.mT if x.shape[1] <= x.shape[2] else None  # for a large support it would be the larger matrix
        velocity = torch.zeros_like(mix)
        for _ in range(self.steps):
            cosines = mix @ x @ x.mT if gram is None else mix @ gram  # (E, W, S)
            velocity.mul_(MOMENTUM).add_((SHARPNESS * cosines).softmax(1) - wanted, alpha=SHARPNESS / len(targets))
            mix.sub_(velocity, alpha=self.lr)
        self.weights = mix @ x  # (E, W, D)

    def logits(self, query: Tensor) -> Tensor:
        return self._classify(query)

    def fit_tokens(self, encoder: Encoder, pixels: np.ndarray, targets: Tensor) -> Tensor | None:
        self.targets = targets
        tokens = self._train(encoder, encoder.module.prepare(pixels))
        self.support = self.weights[:, :0]
        if self.reads_support:
            support = encoder.features(pixels, tokens=tokens.repeat_interleave(len(targets), dim=0))
            self.support = support.view(len(tokens), len(targets), -1)
        return None if self.cls == "decouple" else tokens

    @property
    def trains_tokens(self) -> bool:
        return self.cls != "fix" and self.steps > 0 and self.cls_lr > 0

    @property
    def reads_support(self) -> bool:
        """Whether `logits` needs the support's features, and not just the classifier."""
        return self.normalize == "center"

    def inert(self) -> set[str]:
        if self.trains_tokens:
            return set() if self.cls == "decouple" else {"orth_weight"}
        return {*TOKEN_SETTINGS} if self.steps and self.lr else {*TOKEN_SETTINGS, "steps", "lr"}

    def _input(self, features: Tensor) -> Tensor:
        return centred(features, self.support) if self.normalize == "center" else F.normalize(features, dim=-1)

    def _classify(self, features: Tensor) -> Tensor:
        return SHARPNESS * self._input(features) @ self.weights.mT

    @torch.enable_grad()
    def _train(self, encoder: Encoder, images: Tensor) -> Tensor:
        model, targets, (shots, way) = encoder.module, self.targets, self.targets.shape
        episodes, cls_token = len(images) // shots, model.token.detach()[0, 0]
        pieces, views = model.pieces_of(model.features), VIEWS[model.features.views]
        with torch.no_grad(), encoder.autocast():  # what comes before the token joins is the same at every step
            chunks = stack_views(images, model.features.views).split(encoder.batch_size)
            sequences, early = map(torch.cat, zip(*(model.before_join(chunk, pieces) for chunk in chunks), strict=True))

        decouple = self.cls == "decouple"
        start = random_tokens(way, len(cls_token), DomainSettings().init_std, 0, "decouple") if decouple else cls_token
        learned = start.to(cls_token).repeat(episodes, 1, 1).requires_grad_()  # (E, W or 1, D)

        def support_features() -> Tensor:
            tokens = cls_token + targets @ learned if decouple else learned.expand(-1, shots, -1)
            with encoder.autocast():
                read = partial(model.after_join, pieces=pieces)
                late = in_chunks(read, held_images(encoder), sequences, tokens.flatten(0, 1).repeat(views, 1))
            return torch.cat([early, late], dim=1).view(views, episodes, shots, -1).mean(0)

        self.support = support_features()
        self.weights = F.normalize(class_means(self._input(self.support), targets), dim=-1).detach().requires_grad_()
        optimizers = [torch.optim.SGD([self.weights], self.lr, MOMENTUM), torch.optim.Adam([learned], self.cls_lr)]
        for step in range(self.steps):
            if step:
                self.support = support_features()
            loss = -(self._classify(self.support).log_softmax(-1) * targets).sum() / shots
            if decouple:
                loss = loss + self.orth_weight * orthogonality(cls_token, learned).sum()
            self.weights.grad, learned.grad = torch.autograd.grad(loss, [self.weights, learned])  # none of the ViT's
            for optimizer in optimizers:
                optimizer.step()
        self.weights = self.weights.detach()
        return cls_token.expand(episodes, -1) if decouple else learned.detach()[:, 0]


def held_images(encoder: Encoder) -> int:
    """How many images' activations may be kept for a backward pass."""
    return max(encoder.module.images_per_pass, 128 // 2**encoder.module.halvings)


# Prototypes refined with softly labelled queries. The paper does not define its version; this one is ours.

ROUNDS = 10


class Transductive(Finetune):
    """Refined prototypes. If it finetunes, it keeps only the change to the token."""

    transductive, geometric = True, False

    def fit(self, support: Tensor, targets: Tensor) -> None:
        self.support, self.targets = support, targets

    def logits(self, query: Tensor) -> Tensor:
        support, query = centred(self.support, query), centred(query, query)
        labelled = self.targets.T @ support  # (E, W, D) sums; only their directions count
        logits = SHARPNESS * query @ F.normalize(labelled, dim=-1).mT
        for _ in range(ROUNDS):
            prototypes = F.normalize(labelled + logits.softmax(-1).mT @ query, dim=-1)
            logits = SHARPNESS * query @ prototypes.mT
        return logits

    @property
    def reads_support(self) -> bool:
        return True

    def inert(self) -> set[str]:
        return super().inert() if self.trains_tokens else {"normalize", "steps", "lr", *TOKEN_SETTINGS}
