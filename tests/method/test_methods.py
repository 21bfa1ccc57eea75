import math

import pytest
import torch
from torch.nn import functional as F

import cdcls
from cdcls.model import for_evaluation
from tests.toys import PROBE, timm_vit

BASELINE = {"cls.init": "pretrained", "cls.train": True, "domains.count": 0}
ATTENTION = {"attention.drop": 0.5, "attention.redraw": "step"}
REGISTERS = {"registers.count": 3, "registers.replace": 0.7}


def first_step(trainer):
    """A batch, and the loss and a gradient that it gave. The weights stay as they are."""
    batch = trainer.methods.batch(next(trainer.batches.epoch(1)))
    torch.manual_seed(0)
    loss = trainer.losses(batch)["total"]
    return batch, loss, torch.autograd.grad(loss, trainer.model.vit.blocks[0].mlp.fc1.weight)[0]


def assert_plain_gives_the_same(trainer, vit, x, step):
    batch, *ours = step
    loss = F.cross_entropy(vit.norm(vit.blocks(x))[:, 0] @ trainer.classifier.T, batch.labels)
    torch.testing.assert_close(ours, [loss, torch.autograd.grad(loss, vit.blocks[0].mlp.fc1.weight)[0]])


@pytest.mark.parametrize("gates", [(0, 1, 1), (1, 0, 0), (0, 0, 0)])
def test_a_closed_gate_gives_every_token_the_mean_of_the_values(trainer, gates):
    ours, vit = trainer(BASELINE | {"attention.drop": 0.5}), timm_vit()[0]
    ours.methods.methods[1].gates.copy_(torch.tensor(gates))
    step = first_step(ours)

    def mean_of_values(attention, inputs, output):
        return attention.proj(attention.qkv(inputs[0]).chunk(3, -1)[2].mean(1, keepdim=True)).expand_as(output)

    for block, gate in zip(vit.blocks, gates, strict=True):
        if not gate:
            block.attn.register_forward_hook(mean_of_values)
    assert_plain_gives_the_same(ours, vit, vit._pos_embed(vit.patch_embed(2 * step[0].images - 1)), step)


@pytest.mark.parametrize("redraw", ["epoch", "step"])
def test_gates_close_as_often_as_asked_and_are_drawn_when_asked(trainer, redraw):
    ours = trainer({"attention.drop": 0.8, "attention.redraw": redraw})
    method, batch, gates = ours.methods.methods[1], next(ours.batches.epoch(1)), torch.zeros(500, 2, 3)
    for epoch in range(500):
        method.begin_epoch(epoch)
        for step in range(2):
            method.batch(batch)
            gates[epoch, step] = method.gates
    assert gates.mean((0, 1)).tolist() == pytest.approx([0.2] * 3, abs=0.06)
    assert torch.equal(gates[:, 0], gates[:, 1]) == (redraw == "epoch")


def test_registers_replace_a_share_of_the_patches_and_append_noise(trainer):
    ours, vit = trainer(BASELINE | REGISTERS | {"registers.std": 0.3}), timm_vit()[0]
    step = first_step(ours)
    stock = vit._pos_embed(vit.patch_embed(2 * step[0].images - 1))
    torch.manual_seed(0)
    noisy = ours.methods.tokens(stock[:, 1:])
    kept = (noisy[:, :16] == stock[:, 1:]).all(-1)
    assert noisy.shape == (16, 16 + 3, 16) and kept.sum(1).tolist() == [5] * 16 and len(kept.unique(dim=0)) > 12
    for noise in (noisy[:, :16][~kept], noisy[:, 16:]):
        assert (noise.mean().item(), noise.std().item()) == pytest.approx((0, 0.3), abs=0.03)
    assert_plain_gives_the_same(ours, vit, torch.cat([stock[:, :1], noisy], dim=1), step)

    kept_share = (ours.methods.tokens(torch.full((4000, 16, 1), 9.0))[:, :16, 0] == 9).float().mean(0)
    assert kept_share.tolist() == pytest.approx([5 / 16] * 16, abs=0.03)


def test_a_users_hooks_see_the_whole_batch_every_block_and_every_token(trainer):
    ours = trainer(PROBE | {"cls.block": 2, "backbone.image_size": 64})  # more than a CPU takes in one pass
    losses = ours.step(next(ours.batches.epoch(1)))
    assert ours.methods.methods[1].seen == [
        ("tokens", 16, 256, 16),
        *[("attention", 1, 16, 2, 256, 8), ("output", 1, 16, 256, 16)],
        *[("attention", 2, 16, 2, 257, 8), ("output", 2, 16, 257, 16)],
        *[("attention", 3, 16, 2, 257, 8), ("output", 3, 16, 257, 16)],
    ]
    expected = losses["cross_entropy"] + 100 * losses["orthogonality"] + losses["methods/probe"]
    torch.testing.assert_close(losses["total"], expected)


def test_a_users_parameters_learn_at_their_rate(trainer):
    ours = trainer(PROBE | {"methods.probe.lr_scale": 3, "train.weight_decay": 0})
    before = (weight := ours.state()["methods.probe.layer.weight"]).clone()
    ours.step(next(ours.batches.epoch(1)))
    assert (weight - before).abs().max().item() == pytest.approx(3e-3, rel=1e-3)


@pytest.mark.parametrize(
    ("change", "replayable"), [({}, True), (ATTENTION, True), (REGISTERS, False), (PROBE, False)], ids=str
)
def test_only_methods_that_say_so_are_replayed(trainer, monkeypatch, change, replayable):
    monkeypatch.setattr("cdcls.training.loop.can_use_cuda_graphs", lambda device: True)
    assert (trainer(change).graph_step is not None) == replayable


def test_methods_act_only_in_training(trainer):
    ours, images = trainer(ATTENTION | REGISTERS | PROBE), torch.rand(4, 3, 16, 16)
    ours.run_epoch()
    model, stock = for_evaluation(ours.model, ours.settings), timm_vit()[0]
    stock.load_state_dict(model.vit.state_dict())
    assert not model.training and torch.equal(model(images), model(images))
    torch.testing.assert_close(model(images), stock(images))
    ours.run_epoch()
    assert ours.model.training


@pytest.mark.parametrize("name", ["blocks.0", "blocks.1.attn", "blocks.2", "blocks.2.attn.qkv", "blocks.2.mlp"])
def test_a_pytorch_hook_sees_what_it_would_in_timm(toys, name):
    model, stock, images = cdcls.load(toys.backbone, device="cpu").module, timm_vit()[0], torch.rand(2, 3, 16, 16)
    for vit in (model.vit, stock):
        vit.get_submodule(name).register_forward_hook(lambda module, inputs, output: output.flip(1))
    torch.testing.assert_close(model(images), stock(images))


@pytest.mark.parametrize(("schedule", "warmup"), [("constant", 2), ("cosine", 0), ("cosine", 1)])
def test_rates_follow_pytorchs_schedulers(trainer, schedule, warmup):
    from torch.optim import lr_scheduler as theirs

    ours = trainer({"train.epochs": 4, "train.schedule": schedule, "train.warmup_epochs": warmup})
    used = []
    ours.optimizer.register_step_pre_hook(lambda each, *_: used.append({g["name"]: g["lr"] for g in each.param_groups}))
    for _ in range(4):
        ours.run_epoch()

    def factors(make, steps):
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
        scheduler = make(optimizer)
        for _ in range(steps):
            yield scheduler.get_last_lr()[0]
            optimizer.step()
            scheduler.step()

    rising, rest = 3 * warmup, 12 - 3 * warmup
    expected = [*factors(lambda each: theirs.LinearLR(each, 1 / rising, 1, rising - 1), rising)] if warmup else []
    expected += factors(lambda each: theirs.CosineAnnealingLR(each, rest if schedule == "cosine" else math.inf), rest)
    for group, rate in ours.settings.learning_rates().items():
        assert [step[group] for step in used] == pytest.approx([rate * factor for factor in expected])


def test_label_smoothing_mixes_in_the_uniform_target(trainer):
    ours = trainer(BASELINE | {"train.label_smoothing": 0.3})
    batch, loss, _ = first_step(ours)
    logs = (timm_vit()[0](2 * batch.images - 1) @ ours.classifier.T).log_softmax(-1)
    torch.testing.assert_close(loss, -((0.7 * F.one_hot(batch.labels, 6) + 0.3 / 6) * logs).sum(1).mean())
