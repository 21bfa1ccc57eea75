"""Code of a user: loss terms that misbehave, for the tests of faults, and a method that does everything."""

import errno
import os
import random
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from torch.nn.utils.parametrize import register_parametrization

import cdcls


def counting_workers(step, folder):
    """Each worker leaves a file in the folder, and the second one dies."""
    if not (mine := Path(folder, str(os.getpid()))).exists():
        mine.touch()
        if len(os.listdir(folder)) == 2:
            os.kill(os.getpid(), 9)
    time.sleep(0.1)
    return step.features.sum() * 0


def injected(step, file):
    """The first worker to find the file takes it away, and has the fault that it names."""
    try:
        taken = Path(file).rename(f"{file} taken")
    except FileNotFoundError:
        return step.features.sum() * 0
    return faulty(SimpleNamespace(features=step.features, epoch=2), taken.read_text(), f"{file} {time.time()}")


def faulty(step, fault="none", marker=""):
    if fault == "bug":
        raise KeyError("a bug in the term")
    if fault == "full" and not Path(marker).exists():
        raise OSError(errno.ENOSPC, "No space left on device")
    if fault == "until fixed" and not Path(marker).exists():
        raise RuntimeError("not fixed yet")
    if fault == "die once" and step.epoch == 2 and not Path(marker).exists():
        Path(marker).touch()
        os.kill(os.getpid(), 9)
    if fault == "no file":
        Path("no such file").read_text()
    if fault == "exit":
        sys.exit(0)
    if fault == "memory":
        raise MemoryError
    if fault == "assert":
        raise RuntimeError("CUDA error: device-side assert triggered")
    if fault == "ecc" and step.epoch == 2 and not Path(f"{marker} ecc").exists():
        Path(f"{marker} ecc").touch()
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
    while fault == "hang" and step.epoch == 2:
        time.sleep(60)
    while fault == "hold" and step.epoch == 2 and not Path(marker).exists():
        time.sleep(0.05)
    return step.features.sum() * (float("nan") if fault == "nan" else 0)


class Probe(cdcls.Method):
    """Uses every hook, owns parameters and a buffer, and draws from every global generator."""

    def __init__(self, strength=0.1):
        super().__init__()
        self.strength, self.seen = strength, []
        self.register_buffer("history", torch.zeros(0))

    def setup(self, setup):
        self.layer, self.dropout = torch.nn.Linear(setup.width, setup.width), torch.nn.Dropout()

    def images(self, images):
        return images * (1 - self.strength * random.random() * np.random.rand())

    def tokens(self, x):
        self.seen.append(("tokens", *x.shape))
        return x + self.strength * self.dropout(self.layer(x - x.mean(0)))

    def attention(self, block, queries, keys, values):
        self.seen.append(("attention", block, *queries.shape))
        return queries, keys, values * (1 + self.strength)

    def output(self, block, x):
        self.seen.append(("output", block, *x.shape))
        return x

    def loss(self, step):
        self.history = torch.cat([self.history, step.logits.detach().std()[None]])
        return self.history.mean() * step.logits.square().mean()


class Scaled(torch.nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.gain = torch.nn.Parameter(1 + 0.1 * torch.randn(outputs, 1))

    def forward(self, weight):
        return self.gain * weight


class Gain(cdcls.Method):
    """Parametrizes a weight that LoRA leaves alone, and one that it parametrizes too. Sets a frozen one."""

    replayable = per_image = True

    def prepare(self, vit):
        self.kept = Scaled(vit.embed_dim)
        register_parametrization(vit.blocks[0].mlp.fc2, "weight", self.kept)
        register_parametrization(vit.blocks[1].attn.proj, "weight", Scaled(vit.embed_dim))
        vit.patch_embed.proj.weight.requires_grad_(False).mul_(1.1)


class Freezing(cdcls.Method):
    """Flips, at epoch 2, whether the blocks and a parameter of its own learn."""

    def __init__(self, learns_first):
        super().__init__()
        self.learns_first = learns_first
        self.factor = torch.nn.Parameter(torch.ones(()))

    def prepare(self, vit):
        self.blocks = vit.blocks
        self.requires_grad_(self.learns_first)

    def begin_epoch(self, epoch):
        if epoch == 2:
            self.requires_grad_(not self.learns_first)

    def loss(self, step):
        return self.factor * step.features.square().mean()


class Surgery(cdcls.Method):
    """Changes the ViT in a way that no plain one can hold."""

    def __init__(self, change):
        super().__init__()
        self.change = change

    def prepare(self, vit):
        block = vit.blocks[0]
        if self.change == "adapter":
            block.mlp = torch.nn.Sequential(block.mlp, torch.nn.Linear(vit.embed_dim, vit.embed_dim))
        elif self.change == "activation":
            block.mlp.act = torch.nn.ReLU()
        elif self.change == "epsilon":
            block.norm1.eps = 0.1
        elif self.change == "forward":
            block.mlp.forward = torch.relu
        else:
            block.register_forward_hook(lambda module, given, output: 2 * output)


class Dropped(cdcls.Method):
    def setup(self, setup):
        self.shift = torch.nn.Parameter(torch.zeros(setup.width))

    def output(self, block, x):
        return x + self.shift


class DroppedOnPurpose(Dropped):
    training_only = True


class OtherOptimizer(cdcls.Method):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def optimizer(self, groups):
        return torch.optim.SGD(groups, momentum=0.9) if self.name == "SGD" else getattr(torch.optim, self.name)(groups)


class Clock(cdcls.Method):
    replayable = True

    def setup(self, setup):
        self.register_buffer("steps", torch.zeros(()))

    def loss(self, step):
        self.steps += 1
        return step.features.sum() * 0 + step.epoch


class Brightness(cdcls.Method):
    """An `images` hook that learns."""

    replayable = per_image = training_only = True

    def setup(self, setup):
        self.gain = torch.nn.Parameter(torch.ones(1))

    def images(self, images):
        return self.gain * images


class ReplayableNan(cdcls.Method):
    replayable = True

    def tokens(self, x):
        return x * torch.nan


class Consistency(cdcls.Method):
    """Two views of an unlabelled image should have the same features."""

    def setup(self, setup):
        self.pool = setup.unlabelled

    def loss(self, step):
        first, second = map(step.embed, self.pool.draw(4, views=2))
        return (first - second).square().mean()


class Branching(cdcls.Method):
    replayable = True

    def loss(self, step):
        return step.features.mean().square() if step.features.mean() > 0 else None


class Wrong(cdcls.Method):
    """One hook returns what it must not."""

    def __init__(self, hook, fault):
        super().__init__()
        self.hook, self.fault = hook, fault

    def spoil(self, hook, x):
        return spoiled(x, self.fault) if hook == self.hook else x

    def images(self, images):
        return self.spoil("images", images)

    def tokens(self, x):
        return self.spoil("tokens", x)

    def attention(self, block, queries, keys, values):
        return queries, keys, self.spoil("attention", values)

    def output(self, block, x):
        return self.spoil("output", x)

    def loss(self, step):
        return (
            step.features.mean(1)
            if (self.hook, self.fault) == ("loss", "narrow")
            else self.spoil("loss", step.features.mean())
        )


class WrongHead(cdcls.Head):
    def __init__(self, fault):
        self.fault = fault

    def logits(self, query):
        return spoiled(query @ self.support.mT @ self.targets, self.fault)


def spoiled(x, fault):
    if fault == "narrow":
        return x[..., 1:]
    return x * float("nan") if fault == "nan" else x.detach().numpy()
