import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F

import cdcls
from cdcls.adapt import make_head
from cdcls.data import evaluation_pixels
from cdcls.model import ClsViT, load_model
from cdcls.settings import AdaptSettings, FeatureSettings
from tests.toys import cli

EVERYTHING = {"blocks": "all", "parts": ["cls", "mean", "std"]}


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    """A Transformers model with registers, and its folder."""
    from transformers import Dinov2WithRegistersConfig, Dinov2WithRegistersModel

    torch.manual_seed(0)
    shape = {"hidden_size": 16, "num_hidden_layers": 8, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
    model = Dinov2WithRegistersModel(Dinov2WithRegistersConfig(**shape, num_register_tokens=2)).eval()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder := tmp_path_factory.mktemp("theirs"))
    return model.requires_grad_(False), folder


def plain_features(model, pixels, blocks, parts):
    images = (torch.tensor(pixels.copy()) / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor(
        [0.229, 0.224, 0.225]
    )
    states = model(images.permute(0, 3, 1, 2), output_hidden_states=True).hidden_states
    features = []
    for block in blocks:
        x = model.layernorm(states[block])
        read = {"cls": x[:, 0], "mean": x[:, 3:].mean(1), "std": x[:, 3:].std(1)}
        features += [F.normalize(read[part]) for part in parts]
    return torch.cat(features, 1).numpy()


@pytest.mark.parametrize(
    ("blocks", "numbers", "parts"),
    [
        ("last", [8], ["cls", "mean"]),
        ("last4", [5, 6, 7, 8], ["cls"]),
        ("spread", [2, 4, 6, 8], ["mean", "std"]),
        ("all", range(1, 9), ["cls", "mean", "std"]),
        ([3, 1], [1, 3], ["cls", "std"]),
    ],
)
def test_features_are_read_from_transformers_hidden_states(theirs, near, blocks, numbers, parts):
    ours = cdcls.load(theirs[1], features={"blocks": blocks, "parts": parts[::-1]}).embed(near.paths[:5])
    np.testing.assert_allclose(
        ours, plain_features(theirs[0], evaluation_pixels(near, 16)[:5], numbers, parts), atol=1e-5
    )


@pytest.mark.parametrize(("views", "turns"), [("flip", 1), ("dihedral", 4)])
def test_views_average_over_flips_and_turns_of_the_whole_image(theirs, near, views, turns):
    pixels = np.stack([Image.open(path).resize((16, 16), Image.BILINEAR) for path in near.paths[:5]])
    seen = [np.rot90(each, turn, (1, 2)) for each in (pixels, pixels[:, :, ::-1]) for turn in range(turns)]
    expected = np.mean([plain_features(theirs[0], each, range(1, 9), EVERYTHING["parts"]) for each in seen], axis=0)
    encoder = cdcls.load(theirs[1], features=EVERYTHING | {"views": views, "crop": "whole"})
    np.testing.assert_allclose(encoder.embed(near.paths[:5]), expected, atol=1e-5)
    np.testing.assert_allclose(encoder.module(encoder.module.prepare(pixels)).cpu(), expected, atol=1e-5)


def test_a_block_before_the_token_has_no_cls_part(toys):
    model, images = ClsViT(load_model(toys.backbone).backbone, 16, block=2), torch.rand(2, 3, 16, 16)
    model.features = FeatureSettings(blocks=[1, 2], parts=["cls", "mean"])
    assert model.pieces_of(model.features) == [(1, "mean"), (2, "cls"), (2, "mean")]
    patches = model.vit.blocks[0](model.vit.patch_embed(images) + model.vit.pos_embed[:, 1:])
    torch.testing.assert_close(model(images)[:, :16], F.normalize(model.vit.norm(patches).mean(1)))
    with pytest.raises(cdcls.InputError, match="joins only at block 2"):
        model.pieces_of(FeatureSettings(blocks=[1]))


def test_token_finetuning_follows_the_gradient_of_the_chosen_features(toys, near):
    encoder = cdcls.load(toys.backbone, device="cpu", features=EVERYTHING | {"views": "flip"})
    encoder.module.block = 2
    pixels, targets = evaluation_pixels(near, 16)[[0, 1, 14, 15]], torch.eye(2).repeat_interleave(2, 0)
    token = encoder.module.token[0].clone().requires_grad_()
    x = F.normalize(encoder.module(encoder.module.prepare(pixels), token.expand(4, -1)))
    F.cross_entropy(10 * x @ F.normalize(targets.T @ x).detach().T, targets).backward()
    learned = make_head(AdaptSettings(method="finetune", steps=1, cls_lr=0.01)).fit_tokens(encoder, pixels, targets)
    torch.testing.assert_close(learned, token - 0.01 * token.grad.sign(), atol=1e-4, rtol=0)


def test_the_command_line_names_features_and_their_mistakes(toys):
    evaluate = ["evaluate", toys.backbone, "--data", toys.near, "--queries", 3, "--episodes", 9, "--json"]
    result = cli(*evaluate, "--blocks", "3,1", "--parts", "mean, cls", "--method", "ridge", "--penalty", 2).json()
    assert result["features"] == {
        "blocks": [1, 3],
        "parts": ["cls", "mean"],
        "views": "one",
        "crop": "center",
        "neighbours": 0,
    }
    assert "the backbone has 3 blocks" in cli(*evaluate, "--blocks", 4, status=2).err
    assert "'cls', 'mean' or 'std'" in cli(*evaluate, "--parts", "max", status=2).err
