import numpy as np
import pytest
import torch
from torch.nn import functional as F

import cdcls
from cdcls import hardware
from cdcls.model import blocks
from tests.toys import timm_vit


@pytest.fixture(params=[False, True], ids=["default", "onednn"])
def products(request, monkeypatch):
    """Both kinds of matrix product, whichever this processor prefers."""
    if request.param and not hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        pytest.skip("this PyTorch has no oneDNN")
    monkeypatch.setattr(blocks, "prefers_onednn", lambda: request.param)


def with_gradients(function, *inputs):
    output = function(*inputs).float()
    return [output, *torch.autograd.grad(output.sin().sum(), [each for each in inputs if each.requires_grad])]


@pytest.mark.parametrize("shape", [(1, 8), (5, 8), (3, 7, 8)])
@pytest.mark.parametrize("frozen", [None, 0, 1, 2])
def test_linear_layers_give_torchs_values_and_gradients(products, shape, frozen):
    torch.manual_seed(0)
    inputs = [torch.randn(size).requires_grad_(index != frozen) for index, size in enumerate([shape, (6, 8), (6,)])]
    torch.testing.assert_close(with_gradients(blocks.linear, *inputs), with_gradients(F.linear, *inputs))


def test_linear_layers_take_strided_inputs_and_second_derivatives(products):
    torch.manual_seed(0)
    x, weight = torch.randn(4, 3, 16, requires_grad=True), torch.randn(12, 16, requires_grad=True)

    def penalty(function):
        (gradient,) = torch.autograd.grad(function(x[:, 0, ::2], weight[::2, ::2]).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), [x, weight])

    torch.testing.assert_close(penalty(blocks.linear), penalty(F.linear), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 1e-5), (True, 0.03)])
def test_blocks_give_timms_values_and_gradients(products, bf16, tolerance):
    block, x = timm_vit()[0].blocks[0], torch.randn(4, 9, 16, requires_grad=True)
    for ours, theirs in [(blocks.every_token, block), (blocks.first_token_only, lambda x: block(x)[:, 0])]:
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            given = with_gradients(lambda x, ours=ours: ours(block, x), x)
        torch.testing.assert_close(given, with_gradients(theirs, x), rtol=0, atol=tolerance)


@pytest.mark.parametrize("amx", [False, True])
@torch.no_grad()
def test_blocks_give_timms_values_without_gradients_in_bf16(monkeypatch, amx):
    monkeypatch.setattr(hardware, "has_amx", lambda: amx)
    block, x = timm_vit()[0].blocks[0], torch.randn(4, 9, 16)
    with torch.autocast("cpu", torch.bfloat16):
        every, first = blocks.every_token(block, x), blocks.first_token_only(block, x)
    torch.testing.assert_close([every, first], [block(x), block(x)[:, 0]], rtol=0, atol=0.03)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 0.03)])
def test_packed_weights_give_the_same_features_and_do_not_go_stale(products, toys, precision, tolerance):
    encoder = cdcls.load(toys.backbone, device="cpu", precision=precision)
    size = encoder.image_size
    pixels = np.random.default_rng(0).integers(256, size=(2 * encoder.batch_size, size, size, 3), dtype=np.uint8)
    for _ in range(2):
        packed = encoder.features(pixels)
        single_passes = torch.cat([encoder.features(half) for half in np.split(pixels, 2)])
        torch.testing.assert_close(packed, single_passes, rtol=0, atol=tolerance)
        encoder.module.vit.blocks[0].mlp.fc1.weight.neg_()
        assert not torch.allclose(packed, encoder.features(pixels), atol=2 * tolerance)
