"""Methods that change the model, its labels or its optimiser."""

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F

from cdcls.keys import training_key_fields
from cdcls.model import load_model
from cdcls.training import restore_model
from tests.toys import PROTONET, TRAINING, timm_vit

LORA = {"train.parameters": "lora", "train.lora_rank": 2, "train.backbone_lr_scale": 20}
NORMS = {"train.parameters": "norms"}
GAIN = {"methods.gain.class": "tests.terms:Gain"}
BASELINE = {"cls.init": "pretrained", "domains.count": 0}


def optimizer(name):
    return {"methods.other": {"class": "tests.terms:OtherOptimizer", "options": {"name": name}}}


class SideBranch(torch.nn.Module):
    """LoRA as its paper draws it: two small layers beside the frozen one."""

    def __init__(self, layer, down):
        super().__init__()
        self.layer = layer
        self.a = torch.nn.Linear(layer.in_features, len(down), bias=False)
        self.b = torch.nn.Linear(len(down), layer.out_features, bias=False)
        self.a.weight.data.copy_(down)
        self.b.weight.data.zero_()

    def forward(self, x):
        return self.layer(x) + self.b(self.a(x))


def test_lora_has_the_losses_and_the_folded_weights_of_a_side_branch_on_timm(trainer):
    ours, stock, branches = trainer(LORA | BASELINE), timm_vit()[0].requires_grad_(False), {}
    for number, block in enumerate(stock.blocks):
        for name in ("qkv", "proj"):
            path = f"vit.blocks.{number}.attn.{name}"
            branches[path] = SideBranch(
                getattr(block.attn, name), ours.state()[f"{path}.parametrizations.weight.0.down"]
            )
            setattr(block.attn, name, branches[path])
    head = ours.classifier.detach().clone().requires_grad_()
    learning = [each for each in stock.parameters() if each.requires_grad]
    plain = torch.optim.AdamW([{"params": learning, "lr": 0.02}, {"params": [head], "lr": 1e-3}])
    for batch in [*ours.batches.epoch(1), *ours.batches.epoch(2)]:
        loss = F.cross_entropy(stock((batch.images - 0.5) / 0.5) @ head.T, batch.labels)
        plain.zero_grad()
        loss.backward()
        plain.step()
        assert ours.step(batch)["total"].item() == pytest.approx(loss.item(), rel=1e-4)
    folded = ours.plain_model().state_dict()
    for path, branch in branches.items():
        update = branch.b.weight @ branch.a.weight
        assert update.abs().max() > 0.01
        torch.testing.assert_close(folded[f"{path}.weight"], branch.layer.weight + update, atol=5e-4, rtol=0)


@pytest.mark.parametrize(
    "change",
    [LORA, NORMS, GAIN, LORA | GAIN, NORMS | GAIN, *map(optimizer, ["SGD", "RMSprop", "Adam"])],
    ids=str,
)
def test_it_resumes_exactly_and_its_checkpoint_gives_a_plain_vit(trainer, toys, tmp_path, change):
    first, second, weights = trainer(change), trainer(change), tmp_path / "weights"
    first.run_epoch()
    first.save_weights(weights)
    first.save_optimizer(tmp_path / "optimizer")

    plain, extras = restore_model(load_model(toys.backbone).backbone, first.settings, weights)
    images = torch.randn(4, 3, 16, 16)
    torch.testing.assert_close(plain(images), first.model(images))
    assert plain.vit.state_dict().keys() == timm_vit()[0].state_dict().keys()
    assert not any(name.startswith("vit.") for name in extras)

    second.resume(1, weights, tmp_path / "optimizer")
    assert first.run_epoch() == second.run_epoch()
    torch.testing.assert_close(first.state(), second.state(), rtol=0, atol=0)


@pytest.mark.parametrize("learns_first", [True, False], ids=["freezes", "unfreezes"])
def test_freezing_or_unfreezing_midway_loses_nothing(trainer, toys, tmp_path, learns_first):
    change = {"methods.flip": {"class": "tests.terms:Freezing", "options": {"learns_first": learns_first}}}
    first, second, weights = trainer(change), trainer(change), tmp_path / "weights"
    first.run_epoch()
    first.run_epoch()
    first.save_weights(weights)
    first.save_optimizer(tmp_path / "optimizer")

    plain, extras = restore_model(load_model(toys.backbone).backbone, first.settings, weights)
    torch.testing.assert_close(plain.state_dict(), first.model.state_dict(), rtol=0, atol=0)
    assert [name for name in extras if name.startswith("methods.")] == ["methods.flip.factor"]
    assert extras["methods.flip.factor"] < 1
    moved = (plain.vit.blocks[0].mlp.fc1.weight - timm_vit()[0].blocks[0].mlp.fc1.weight).abs().max()
    assert 0 < moved < 1.2 * len(first.batches) * first.settings.learning_rates()["backbone"]  # Adam's largest steps

    second.resume(2, weights, tmp_path / "optimizer")
    assert first.run_epoch() == second.run_epoch()
    torch.testing.assert_close(first.state(), second.state(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "learns"),
    [
        (LORA, lambda name: name.endswith((".up", ".down"))),
        (NORMS, lambda name: "norm" in name or name.endswith("bias")),
        ({"train.backbone_lr_scale": 0}, lambda name: False),
    ],
    ids=["lora", "norms", "frozen"],
)
def test_what_is_frozen_stays_and_takes_no_room(trainer, tmp_path, change, learns):
    ours = trainer(change)
    before = {name: tensor.clone() for name, tensor in ours.model.state_dict().items()}
    ours.run_epoch()
    moved = {name for name, tensor in ours.model.state_dict().items() if not torch.equal(tensor, before[name])}
    assert moved == set(filter(learns, before))
    ours.save_weights(tmp_path / "weights")
    assert {name for name in load_file(tmp_path / "weights") if name.startswith("vit.")} == moved | {"vit.cls_token"}
    assert {name.partition("/")[0] for name in ours.optimizer_state()} == moved | {"classifier", "domain_tokens"}


def test_a_parametrization_learns_at_its_methods_rate(trainer):
    ours = trainer(GAIN | {"methods.gain.lr_scale": 3})
    (group,) = [group for group in ours.optimizer.param_groups if group["name"] == "methods.gain"]
    assert (len(group["params"]), group["lr"]) == (2, 3e-3)


def test_the_rank_and_the_choice_of_parameters_count_only_where_they_act():
    def key(change):
        return training_key_fields(TRAINING.replace(change), 6)

    assert key({"train.lora_rank": 2}) == key({}) != key(NORMS) == key(NORMS | {"train.lora_rank": 2})
    assert key(LORA) != key(LORA | {"train.lora_rank": 4})
    assert key(LORA | {"train.backbone_lr_scale": 0}) == key({"train.backbone_lr_scale": 0})


def test_mixup_has_the_loss_of_its_paper(trainer, monkeypatch):
    monkeypatch.setattr("numpy.random.beta", lambda a, b: 0.3)
    mixup = BASELINE | {"methods.mixup.class": "examples.mixup:Mixup"}
    ours, stock = trainer(mixup), timm_vit()[0]
    batch = next(ours.batches.epoch(1))
    logits = stock((0.7 * batch.images + 0.3 * batch.images.flip(0) - 0.5) / 0.5) @ ours.classifier.T
    expected = 0.7 * F.cross_entropy(logits, batch.labels) + 0.3 * F.cross_entropy(logits, batch.labels.flip(0))
    assert ours.step(batch)["total"].item() == pytest.approx(expected.item(), rel=1e-5)
    with pytest.raises(Exception, match="soft targets"):
        trainer(mixup | PROTONET).run_epoch()


def test_distillation_keeps_the_features_near_the_pretrained_ones(trainer):
    stock, drift = timm_vit()[0], {}
    for weight in (0, 100):
        method = {"class": "examples.distillation:Distillation", "options": {"weight": weight}}
        ours = trainer(BASELINE | {"methods.distil": method, "train.backbone_lr_scale": 5})
        batch = next(ours.batches.epoch(1))
        assert ours.step(batch)["methods/distil"].item() == pytest.approx(0, abs=1e-4)
        for _ in range(4):
            ours.run_epoch()
        images = (batch.images - 0.5) / 0.5
        torch.testing.assert_close(ours.methods.own[0].teacher(batch.images), stock(images))
        drift[weight] = 1 - F.cosine_similarity(ours.model(images), stock(images)).mean()
    assert drift[100] < drift[0] / 3
    assert not any("teacher" in name for name in ours.state())
