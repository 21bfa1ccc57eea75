"""Faster equivalents of a timm block's forward pass. Tokens are (B, L, D)."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, bfloat16
from torch.nn import functional as F

from cdcls import hardware
from cdcls.model.onednn_linear import linear


def is_watched(block: Any) -> bool:
    """Whether someone has put a PyTorch hook into the block. Only timm's own way calls all of its modules."""
    return any(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
        for module in block.modules()
    )


def every_token(block: Any, x: Tensor, change: Callable[..., tuple[Tensor, ...]] | None = None) -> Tensor:
    """`block(x)`, with its queries, keys and values passed through `change`."""
    qkv = block.attn.qkv(block.norm1(x)).unflatten(-1, (3, block.attn.num_heads, -1)).permute(2, 0, 3, 1, 4).unbind()
    if change:
        qkv = change(*qkv)
    return _finish(block, x, _attend(*qkv))


def first_token_only(block: Any, x: Tensor) -> Tensor:
    """`block(x)[:, 0]` at a sixth of the cost: only the CLS token needs a query, a projection and an MLP."""
    qkv, heads, width, normed = block.attn.qkv, block.attn.num_heads, x.shape[-1], block.norm1(x)
    query_bias, rest_bias = (None, None) if qkv.bias is None else (qkv.bias[:width], qkv.bias[width:])
    query = linear(normed[:, 0], qkv.weight[:width], query_bias).unflatten(-1, (heads, 1, -1))
    rest = linear(normed, qkv.weight[width:], rest_bias).unflatten(-1, (2, heads, -1))
    return _finish(block, x[:, :1], _attend(query, *rest.permute(2, 0, 3, 1, 4).unbind()))[:, 0]


def _attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Attention. Queries, keys and values are each (B, heads, length, D / heads)."""
    if not _fused_is_slow(keys):
        return F.scaled_dot_product_attention(queries, keys, values)
    # Centring the keys leaves the softmax as it is, and keeps the logits small enough for bf16.
    logits = (queries * keys.shape[-1] ** -0.5) @ (keys - keys.mean(-2, keepdim=True)).mT
    return logits.softmax(-1) @ values


def _fused_is_slow(keys: Tensor) -> bool:
    """Whether to avoid fused attention. In bf16 on a CPU it takes up to six times as long; with AMX, only backwards."""
    return keys.is_cpu and keys.dtype == bfloat16 and (keys.requires_grad or not hardware.has_amx())


def _finish(block: Any, x: Tensor, attended: Tensor) -> Tensor:
    x = x + block.ls1(block.attn.proj(attended.transpose(1, 2).flatten(2)))
    return x + block.ls2(block.mlp(block.norm2(x)))
