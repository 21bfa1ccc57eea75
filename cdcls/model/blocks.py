"""Faster equivalents of what timm computes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, bfloat16, nn
from torch.nn import functional as F

from cdcls import hardware

# Linear layers through oneDNN, on the processors where that is faster than PyTorch's default product.


class Linear(nn.Linear):
    packed: tuple[Tensor, Tensor | None] | None = None  # weight and bias

    def forward(self, x: Tensor) -> Tensor:
        if packed := self.packed:
            return torch.ops.mkldnn._linear_pointwise(x.to(packed[0].dtype), *packed, "none", [], "")
        return linear(x, self.weight, self.bias)


@contextmanager
def packed_weights(model: nn.Module, tokens: int) -> Iterator[None]:
    """Cast and lay out each weight for oneDNN once, for passes of so many tokens without gradients."""
    layers = [layer for layer in model.modules() if isinstance(layer, Linear) and layer.weight.is_cpu]
    bf16 = torch.is_autocast_enabled("cpu")
    dtype = torch.bfloat16 if bf16 else torch.float32
    try:
        if _gains_from_packing(bf16):
            for layer in layers:
                weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.to(dtype), tokens)
                layer.packed = weight, None if layer.bias is None else layer.bias.to(dtype)
        yield
    finally:
        for layer in layers:
            layer.packed = None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, by the fastest way. Graphs that are traced for export get the standard operator."""
    traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    fp32_on_cpu = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if not traced and fp32_on_cpu and x.numel() and prefers_onednn():
        return _OneDnnLinear.apply(x, weight, bias)
    return F.linear(x, weight, bias)


@cache
def prefers_onednn() -> bool:
    """Whether to multiply with oneDNN. On AMD's processors the default fp32 product can be half as fast.

    This goes by the make and not by timing, so that a machine always rounds the same way.
    """
    return hardware.is_amd_cpu() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def _gains_from_packing(bf16: bool) -> bool:
    if bf16:
        return hardware.has_amx() or (prefers_onednn() and hardware.has_bf16(torch.device("cpu")))
    return prefers_onednn()


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        needs_x, needs_weight, _ = context.needs_input_grad
        context.save_for_backward(x if needs_weight else None, weight if needs_x else None)
        dense = weight.is_contiguous() or weight.T.is_contiguous()  # other strides get a very slow kernel
        return torch.ops.mkldnn._linear_pointwise(x, weight if dense else weight.contiguous(), bias, "none", [], "")

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,), (x, weight) = gradients, context.saved_tensors
        rows = gradient.flatten(0, -2)
        return (
            None if weight is None else linear(gradient, weight.T),
            None if x is None else linear(rows.T, x.flatten(0, -2).T),
            rows.sum(0) if context.needs_input_grad[2] else None,
        )


# Faster equivalents of a timm block's forward pass. Tokens are (B, L, D).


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
    # Before PyTorch 2.14.1, cuDNN's fused attention can be wrong on Blackwell GPUs for a single query.
    if not _fused_is_slow(keys) and not (keys.is_cuda and queries.shape[2] == 1):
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
