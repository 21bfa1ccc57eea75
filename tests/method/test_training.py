import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import ks_2samp
from torch.nn import functional as F
from torchvision.transforms import RandomResizedCrop
from torchvision.transforms import functional as TF

from cdcls.keys import training_key_fields
from cdcls.methods.cd_cls import cluster_classes
from cdcls.training.batches import augment_batch, augment_image, coefficients, draw, restyle
from cdcls.training.loop import episode_logits
from tests.toys import PROBE, PROTONET, TRAINING, timm_vit


def weights(trainer, epochs=1):
    for _ in range(epochs):
        trainer.run_epoch()
    return torch.cat([parameter.detach().cpu().flatten() for parameter in trainer.model.parameters()])


def test_the_loss_equals_its_formula(trainer):
    ours = trainer({"domains.count": 2, "domains.orth_weight": 7}, clusters=[0, 1, 1, 0, 1, 0])
    batch, stock = next(ours.batches.epoch(1)), timm_vit()[0]
    token, domain_tokens = ours.model.token.detach().clone(), ours.state()["domain_tokens"].detach().clone()
    logits = []
    for image, label in zip(batch.images, batch.labels, strict=True):
        stock.cls_token.data = token + domain_tokens[[0, 1, 1, 0, 1, 0][label]]
        logits.append(ours.classifier @ stock((image[None] - 0.5) / 0.5)[0])
    cosines = [abs(float(token.flatten() @ each) / float(token.norm() * each.norm())) for each in domain_tokens]
    expected = F.cross_entropy(torch.stack(logits), batch.labels).item() + 7 * np.mean(cosines)
    assert ours.step(batch)["total"].item() == pytest.approx(expected, rel=1e-5)


def test_the_prototypical_loss_equals_its_formula():
    features = torch.randn(3, 5, 4)
    logits = -(torch.cdist(features[:, 2:].reshape(9, 4), features[:, :2].mean(1)) ** 2)
    expected = F.cross_entropy(logits, torch.arange(3).repeat_interleave(3))
    torch.testing.assert_close(F.cross_entropy(*episode_logits(features.flatten(0, 1), 3, 2)), expected)


def test_frozen_tokens_never_move(trainer):
    ours = trainer({"domains.train": False, "train.weight_decay": 0.5})
    before = ours.model.token.clone(), ours.state()["domain_tokens"].clone()
    weights(ours, 2)
    assert torch.equal(ours.model.token, before[0]) and torch.equal(ours.state()["domain_tokens"], before[1])


def test_each_group_moves_at_its_own_rate(trainer):
    """Adam's first step moves a parameter by its rate, whatever the gradient's size."""
    ours = trainer(
        {
            "train.lr": 0.01,
            "train.backbone_lr_scale": 0.1,
            "domains.lr_scale": 0.3,
            "cls.train": True,
            "train.weight_decay": 0,
        }
    )
    groups = [ours.classifier, ours.model.vit.blocks[0].mlp.fc1.weight, ours.model.token, ours.state()["domain_tokens"]]
    before = [parameter.clone() for parameter in groups]
    ours.step(next(ours.batches.epoch(1)))
    moved = [(after - start).abs().max().item() for after, start in zip(groups, before, strict=True)]
    assert moved == pytest.approx([0.01, 0.001, 0.001, 0.003], rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        {"domains.orth_weight": 0},
        {"domains.count": 1},
        {"domains.lr_scale": 1},
        {"cls.block": 2},
        {"cls.redraw": True},
        {"domains.assign": "random"},
        {"domains.combine": "prompt"},
        {"train.styles": "targets"},
        {"train.augment": "exact"},
        {"train.precision": "bf16"},
        {"train.schedule": "cosine"},
        {"train.warmup_epochs": 1},
        {"train.label_smoothing": 0.3},
        {"attention.drop": 0.8},
        {"registers.count": 2},
        {"registers.replace": 0.5},
        PROBE,
        PROTONET,
    ],
    ids=str,
)
def test_a_setting_changes_the_weights_and_their_name(trainer, change):
    assert torch.equal(weights(trainer(change)), weights(trainer(change)))
    assert not torch.equal(weights(trainer(change)), weights(trainer()))
    assert training_key_fields(TRAINING.replace(change), 6) != training_key_fields(TRAINING, 6)


@pytest.mark.parametrize(
    ("common", "inert"),
    [
        ({}, {"domains.count": 6, "cls.at_test": "random", "adapt.method": "finetune", "train.way": 3}),
        ({"domains.count": 0}, {"domains.orth_weight": 3, "domains.lr_scale": 1, "domains.combine": "prompt"}),
        ({"domains.train": False}, {"domains.orth_weight": 3, "domains.lr_scale": 1}),
        ({"cls.init": "pretrained"}, {"cls.init_std": 1}),
        ({"cls.init_std": 0}, {"domains.orth_weight": 3}),
        ({"domains.count": 1}, {"domains.assign": "random"}),
        (PROTONET, {"train.batch_size": 5}),
        ({}, {"attention.redraw": "step", "registers.std": 1, **PROBE, "methods.probe.enabled": False}),
        ({"train.epochs": 1, "train.warmup_epochs": 1}, {"train.schedule": "cosine"}),
    ],
    ids=str,
)
def test_what_the_name_drops_really_is_inert(trainer, common, inert):
    assert training_key_fields(TRAINING.replace(common | inert), 6) == training_key_fields(TRAINING.replace(common), 6)
    assert torch.equal(weights(trainer(common | inert)), weights(trainer(common)))


@pytest.mark.parametrize(
    "change",
    [
        {"domains.assign": "random", "cls.redraw": True},
        {"train.epochs": 3, "train.schedule": "cosine", "train.warmup_epochs": 2, "train.label_smoothing": 0.1},
        {"attention.drop": 0.5, "registers.count": 2, "registers.replace": 0.5},
        PROBE,
    ],
    ids=str,
)
def test_a_resumed_training_ends_with_the_same_weights(trainer, tmp_path, change):
    first, second = trainer(change), trainer(change)
    first.run_epoch()
    first.save_weights(tmp_path / "weights")
    first.save_optimizer(tmp_path / "optimizer")
    second.resume(1, tmp_path / "weights", tmp_path / "optimizer")
    assert torch.equal(weights(second, 2), weights(trainer(change), 3))


@pytest.mark.parametrize("change", [{"cls.train": True}, PROTONET], ids=str)
def test_out_of_memory_goes_on_with_the_same_gradients(trainer, change):
    def small_memory(module, inputs):
        if len(inputs[0]) > 4:
            raise torch.OutOfMemoryError("CUDA out of memory")

    roomy, cramped = trainer(change), trainer(change)
    cramped.model.register_forward_pre_hook(small_memory)
    losses = [each.step(next(each.batches.epoch(1)))["total"] for each in (roomy, cramped)]
    assert cramped.chunk_size <= 4
    torch.testing.assert_close(*losses)
    for whole, chunked in zip(roomy.state().values(), cramped.state().values(), strict=True):
        torch.testing.assert_close(whole.grad, chunked.grad)


@pytest.mark.parametrize(("assign", "count"), [("style", 2), ("style_and_class", 12), ("cluster", 6)])
def test_styles_add_a_copy_of_the_source_and_choose_tokens(trainer, assign, count):
    ours = trainer({"train.styles": "targets", "domains.assign": assign})
    batches = list(ours.batches.epoch(1))
    assert torch.cat([batch.styles for batch in batches]).bincount().tolist() == [48, 48]
    assert (
        len(torch.cat([ours.methods.batch(batch).domains for batch in batches]).unique())
        == len(ours.state()["domain_tokens"])
        == count
    )


def test_restyling_takes_one_images_amplitude_and_the_others_phase():
    content, style = 0.45 + 0.1 * torch.rand(2, 1, 3, 8, 8)
    spectrum = np.abs(np.fft.fft2(style)) * np.exp(1j * np.angle(np.fft.fft2(content)))
    np.testing.assert_allclose(restyle(content, style), np.fft.ifft2(spectrum).real, atol=1e-5)


def test_clusters_follow_the_classifiers_rows():
    rows = np.array([[5, 0], [0, 5], [5.1, 0], [-5, 0], [0, 5.1]])
    assert cluster_classes(rows, 3) == [0, 1, 0, 2, 1]


@pytest.mark.parametrize("size", [(100, 80), (200, 30)])
def test_crops_are_distributed_as_torchvisions(size):
    torch.manual_seed(0)
    theirs = np.array(
        [RandomResizedCrop.get_params(Image.new("L", size), (0.08, 1), (3 / 4, 4 / 3)) for _ in range(3000)]
    )
    ours = draw(np.tile(size, (3000, 1)), np.random.default_rng(0)).boxes[:, [1, 0, 3, 2]]
    assert min(ks_2samp(ours[:, column], theirs[:, column]).pvalue for column in range(4)) > 0.01


def test_both_augmentation_paths_apply_the_draws_as_torchvision_does():
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)).resize(
        (90, 60), Image.BICUBIC
    )
    sizes = np.tile(image.size, (40, 1))
    draws = draw(sizes, np.random.default_rng(1))
    cached = TF.to_tensor(image.resize((48, 48), Image.BILINEAR)).expand(40, -1, -1, -1)
    batched = augment_batch(cached, *map(torch.from_numpy, coefficients(draws, sizes)), 32)
    for row, (left, top, width, height) in enumerate(draws.boxes.tolist()):
        expected = TF.resized_crop(image, top, left, height, width, [32, 32])
        for step in draws.orders[row]:
            expected = (TF.adjust_brightness, TF.adjust_contrast, TF.adjust_saturation)[step](
                expected, draws.factors[row, step]
            )
        expected = TF.hflip(expected) if draws.flips[row] else expected
        np.testing.assert_array_equal(augment_image(image, draws, row, 32), expected)
        assert (batched[row] - TF.to_tensor(expected)).abs().mean() < 0.012
