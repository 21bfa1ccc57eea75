"""Cross-entropy on the support set trains a classifier and, if asked, tokens.

The classifier is a matrix without bias on L2-normalised features. It starts at the normalised class means,
so every episode starts from the same state and nothing random enters. The loss is summed over episodes, and
both optimisers act on each number alone, so an episode learns the same in a batch as by itself.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from cdcls.fewshot.prototypes import SHARPNESS, centred, class_means
from cdcls.model import Encoder, in_chunks, random_tokens
from cdcls.settings import AdaptSettings, DomainSettings

MOMENTUM = 0.9


def orthogonality(cls_token: Tensor, tokens: Tensor) -> Tensor:
    """The term that λ weighs: the mean absolute cosine of tokens (..., K, D) with the CLS token (D,)."""
    return F.cosine_similarity(cls_token, tokens, dim=-1).abs().mean(-1)


def head_input(features: Tensor, support: Tensor, adapt: AdaptSettings) -> Tensor:
    return centred(features, support) if adapt.normalize == "center" else F.normalize(features, dim=-1)


def head_logits(head: Tensor, support: Tensor, query: Tensor, adapt: AdaptSettings) -> Tensor:
    return SHARPNESS * head_input(query, support, adapt) @ head.mT


def fit_head(support: Tensor, targets: Tensor, adapt: AdaptSettings) -> Tensor:
    """The classifiers (E, W, D) for fixed features.

    The start and every gradient are combinations of the S support features. So SGD runs on the (W, S)
    coefficients of that combination, which is exact and spares the D-wide products.
    """
    x = head_input(support, support, adapt)
    wanted = targets.T
    mix = wanted / wanted.sum(1, keepdim=True) / class_means(x, targets).norm(dim=-1, keepdim=True).clamp_min(1e-12)
    gram = x @ x.mT if x.shape[1] <= x.shape[2] else None  # for a large support it would be the larger matrix
    velocity = torch.zeros_like(mix)
    for _ in range(adapt.steps):
        cosines = mix @ x @ x.mT if gram is None else mix @ gram  # (E, W, S)
        velocity.mul_(MOMENTUM).add_((SHARPNESS * cosines).softmax(1) - wanted, alpha=SHARPNESS / len(targets))
        mix.sub_(velocity, alpha=adapt.lr)
    return mix @ x


@torch.enable_grad()
def fit_tokens(encoder: Encoder, images: Tensor, targets: Tensor, adapt: AdaptSettings) -> tuple[Tensor, Tensor]:
    """The classifiers (E, W, D) and CLS tokens (E, D) for the support images (E · S, 3, size, size)."""
    model, (shots, way) = encoder.module, targets.shape
    episodes, cls_token = len(images) // shots, model.token.detach()[0, 0]
    with torch.no_grad(), encoder.autocast():  # what comes before the token joins is the same at every step
        sequences = torch.cat([model.before_join(chunk) for chunk in images.split(encoder.batch_size)])

    decouple = adapt.cls == "decouple"
    start = random_tokens(way, len(cls_token), DomainSettings().init_std, 0, "decouple") if decouple else cls_token
    learned = start.to(cls_token).repeat(episodes, 1, 1).requires_grad_()  # (E, W or 1, D)

    def support_features() -> Tensor:
        tokens = cls_token + targets @ learned if decouple else learned.expand(-1, shots, -1)
        with encoder.autocast():
            features = in_chunks(model.after_join, held_images(encoder), sequences, tokens.flatten(0, 1))
        return features.view(episodes, shots, -1)

    support = support_features()
    head = F.normalize(class_means(head_input(support, support, adapt), targets), dim=-1).detach().requires_grad_()
    optimizers = [torch.optim.SGD([head], adapt.lr, MOMENTUM), torch.optim.Adam([learned], adapt.cls_lr)]
    for step in range(adapt.steps):
        support = support_features() if step else support
        loss = -(head_logits(head, support, support, adapt).log_softmax(-1) * targets).sum() / shots
        if decouple:
            loss = loss + adapt.orth_weight * orthogonality(cls_token, learned).sum()
        head.grad, learned.grad = torch.autograd.grad(loss, [head, learned])  # and no weight's gradient
        for optimizer in optimizers:
            optimizer.step()
    return head.detach(), cls_token.expand(episodes, -1) if decouple else learned.detach()[:, 0]


def held_images(encoder: Encoder) -> int:
    """How many images' activations may be kept for a backward pass."""
    return max(encoder.module.images_per_pass, 128)
