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
