"""A timm ViT whose CLS token can be swapped per image, and can join the sequence at any block."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from cdcls import hardware
from cdcls.methods.base import Hooks
from cdcls.model.backbone import Backbone
from cdcls.model.blocks import Linear, every_token, first_token_only, is_watched
from cdcls.model.features import PATCH_PARTS, Piece, cls_parts, patch_parts, pieces_of, stack_views
from cdcls.settings import VIEWS, FeatureSettings, TrialSettings
from cdcls.tokens import random_tokens

NO_HOOKS = Hooks()


class ClsViT(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, backbone: Backbone, image_size: int, block: int = 1) -> None:
        super().__init__()
        self.architecture, self.image_size, self.block = backbone.architecture, image_size, block
        self.vit, self.run_block = backbone.build(image_size), every_token
        self.features = FeatureSettings()  # training keeps these
        self.halvings = 0  # of the images in a pass, where memory is short
        for layer in self.vit.modules():
            if type(layer) is nn.Linear:
                layer.__class__ = Linear
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(getattr(self.architecture, name)).view(3, 1, 1), False)

    @property
    def token(self) -> nn.Parameter:
        """The CLS token: (1, 1, D)."""
        return self.vit.get_parameter("cls_token")

    @property
    def positions(self) -> Tensor:
        """The position embeddings, the CLS token's first: (1, L, D)."""
        assert self.vit.pos_embed is not None
        return self.vit.pos_embed

    @property
    def device(self) -> torch.device:
        return self.token.device

    @property
    def tokens_per_pass(self) -> int:
        """Enough to fill a GPU; on a CPU, few enough that the activations stay in its cache."""
        return (2_200 if self.device.type == "cpu" else 25_000) // 2**self.halvings

    @property
    def images_per_pass(self) -> int:
        tokens = (self.image_size // self.architecture.patch_size) ** 2 + 1
        return max(1, self.tokens_per_pass // tokens)

    def normalize(self, images: Tensor) -> Tensor:
        """(B, 3, H, W) in [0, 1] → the backbone's input."""
        return (images - self.mean) / self.std

    def prepare(self, pixels: np.ndarray, rows: np.ndarray | None = None) -> Tensor:
        """(B, H, W, 3) uint8, or some rows of it → the backbone's input, on its device."""
        taken = hardware.rows_for(self.device, pixels, np.arange(len(pixels)) if rows is None else rows)
        return self.normalize(hardware.send(taken, self.device).permute(0, 3, 1, 2) / 255)

    @contextmanager
    def compiled_blocks(self, enabled: bool) -> Iterator[None]:
        """All blocks share one compiled function, so a new trial or block position seldom compiles again."""
        if not enabled:
            yield
            return
        self.run_block = torch.compile(every_token, dynamic=False, options={"compile_threads": 1})
        try:
            # By default PyTorch stops compiling a function after eight shapes, and a worker's trials have more.
            with torch._dynamo.config.patch(recompile_limit=10_000, accumulated_recompile_limit=10_000):
                yield
        finally:
            self.run_block = every_token

    def pieces_of(self, features: FeatureSettings) -> list[Piece]:
        return pieces_of(features, self.architecture.depth, self.block)

    def forward(
        self, images: Tensor, tokens: Tensor | None = None, prompts: Tensor | None = None, hooks: Hooks = NO_HOOKS
    ) -> Tensor:
        """(B, 3, H, W) → (B, P · D), for the P pieces of `features`.

        `tokens` (B, D) replace the CLS token; `prompts` (B, D) are extra tokens.
        """
        return self.read(images, self.pieces_of(self.features), self.features.views, tokens, prompts, hooks).flatten(1)

    def read(
        self,
        images: Tensor,
        pieces: Sequence[Piece],
        views: str,
        tokens: Tensor | None = None,
        prompts: Tensor | None = None,
        hooks: Hooks = NO_HOOKS,
    ) -> Tensor:
        """(B, P, D) for pieces that are sorted by block."""
        x, early = self.before_join(stack_views(images, views), pieces, hooks)
        tokens, prompts = (each if each is None else each.repeat(VIEWS[views], 1) for each in (tokens, prompts))
        late = self.after_join(x, tokens, prompts, hooks, pieces=pieces)
        return torch.cat([early, late], dim=1).unflatten(0, (VIEWS[views], -1)).mean(0)

    def before_join(self, images: Tensor, pieces: Sequence[Piece], hooks: Hooks = NO_HOOKS) -> tuple[Tensor, Tensor]:
        """What does not depend on the CLS token: the sequence that it is about to join, and the pieces until then."""
        positions, registers = self.positions[:, 1:], self.architecture.registers
        x = hooks.tokens(self._patch_tokens(images, positions[:, registers:]))
        if self.vit.reg_token is not None:
            x = torch.cat([(self.vit.reg_token + positions[:, :registers]).expand(x.shape[0], -1, -1), x], dim=1)
        x = self.vit.norm_pre(x)
        found = [x.new_zeros(x.shape[0], 0, x.shape[2])]
        for number in range(1, self.block):
            x = self._through(number, x, hooks)
            found += self._summaries(x, [part for block, part in pieces if block == number])
        return x, torch.cat(found, dim=1)

    def _patch_tokens(self, images: Tensor, positions: Tensor) -> Tensor:
        """The patches with their positions. In training, images may be smaller than the model's own."""
        embedding = self.vit.patch_embed
        if not self.training or images.shape[-1] == self.image_size:
            return embedding(images) + positions
        patches, grid = embedding.proj(images), positions.mT.unflatten(2, embedding.grid_size)
        return (patches + F.interpolate(grid, patches.shape[2:], mode="bicubic")).flatten(2).mT

    def after_join(
        self,
        x: Tensor,
        tokens: Tensor | None = None,
        prompts: Tensor | None = None,
        hooks: Hooks = NO_HOOKS,
        *,
        pieces: Sequence[Piece],
    ) -> Tensor:
        first = self.token.expand(x.shape[0], -1, -1) if tokens is None else tokens[:, None]
        joining = first + self.positions[:, :1]
        if prompts is not None:
            joining = torch.cat([joining, prompts[:, None]], dim=1)
        x = torch.cat([self.vit.norm_pre(joining), x], dim=1)
        found = [x[:, :0]]
        for number in range(self.block, pieces[-1].block + 1):
            block, parts = self.vit.blocks[number - 1], [part for block, part in pieces if block == number]
            observed = hooks.overrides("attention") or hooks.overrides("output") or is_watched(block)
            # The last CLS token always takes the short way, so that it rounds alike whatever else is read.
            token = first_token_only(block, x) if number == self.architecture.depth and not observed else None
            if token is None or set(parts) & PATCH_PARTS:
                x = self._through(number, x, hooks)
            found += self._summaries(x, parts, token)
        return torch.cat(found, dim=1)

    def _summaries(self, x: Tensor, parts: list[str], token: Tensor | None = None) -> list[Tensor]:
        """(B, 1, D) for each part of a block's output `x`, whose CLS token may be given apart."""
        summaries: dict[str, Tensor] = {}
        if set(parts) - PATCH_PARTS:
            summaries |= cls_parts(self.vit.norm(x[:, 0] if token is None else token).float())
        if set(parts) & PATCH_PARTS:
            summaries |= patch_parts(self.vit.norm(x[:, -self.vit.patch_embed.num_patches :]).float())
        return [summaries[part][:, None] for part in parts]

    def _through(self, number: int, x: Tensor, hooks: Hooks) -> Tensor:
        block = self.vit.blocks[number - 1]
        if hooks.overrides("attention"):
            x = every_token(block, x, partial(hooks.attention, number))
        elif is_watched(block):
            x = block(x)
        else:
            x = self.run_block(block, x)
        return hooks.output(number, x)

    def as_backbone(self) -> Backbone:
        return Backbone(self.architecture, {key: value.cpu() for key, value in self.vit.state_dict().items()})


def in_chunks(function: Callable[..., Tensor], size: int, *inputs: Tensor | None) -> Tensor:
    """`function(*inputs)`, holding the activations of only `size` rows at a time.

    The backward pass recomputes each chunk and accumulates its gradients. Unlike a loss per chunk, that is
    exact for losses that couple the rows of a batch.
    """
    assert inputs[0] is not None
    rows = len(inputs[0])
    if rows <= size:
        return function(*inputs)
    chunks = ([x if x is None else x[start : start + size] for x in inputs] for start in range(0, rows, size))
    return torch.cat([checkpoint(function, *chunk, use_reentrant=False) for chunk in chunks])


def build_model(backbone: Backbone, settings: TrialSettings) -> ClsViT:
    """The model as it is before training."""
    model = ClsViT(backbone, settings.backbone.image_size, settings.cls.block)
    if settings.cls.init == "random":
        _draw_token(model, settings, "cls")
    return model


def for_evaluation(model: ClsViT, settings: TrialSettings) -> ClsViT:
    """The model as a target meets it. The argument keeps its weights, so that it can train on."""
    if settings.cls.at_test == "random":
        model = copy.deepcopy(model)
        _draw_token(model, settings, "cls at test")
    return model.eval()


def _draw_token(model: ClsViT, settings: TrialSettings, purpose: str) -> None:
    token = random_tokens(1, model.architecture.width, settings.cls.init_std, settings.token_seed, purpose)
    model.token.data.copy_(token)
