"""Tiny backbones, datasets and studies, and ways to run them."""

import itertools
import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from functools import partial
from io import StringIO
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch
from urllib.parse import quote

import numpy as np
import pytest
import timm
import torch
import yaml
from PIL import Image
from safetensors.torch import save_file

from cdcls.schema import flatten, nest
from cdcls.settings import TrialSettings
from search.cli import main
from search.launch import driver
from search.launch.driver import drive
from search.launch.requested_study import requested_study
from search.record import Record
from search.runner.stopping import Stop
from search.runner.worker import Worker
from search.schedule.coordinator import Coordinator
from search.schedule.forecast import before_the_start, image_passes, remaining_jobs

ROOT = Path(__file__).parents[1]
COMMAND = [sys.executable, "-m", "search"]
FOUR_AXES = {
    "domains.orth_weight": {"low": 0.1, "high": 1000, "log": True},
    "domains.count": [1, 2, 4, "classes"],
    "domains.lr_scale": {"low": 1e-6, "high": 1, "log": True},
    "cls.block": {"low": 1, "high": 3},
}
TRAINING = TrialSettings().replace(
    {"backbone.image_size": 16, "train.batch_size": 16, "train.backbone_lr_scale": 0.5, "train.precision": "fp32"}
)
PROTONET = {"train.objective": "protonet", "train.way": 3, "train.shot": 2, "train.queries": 2}
TUNE = {
    "features.blocks": ["last", "all"],
    "features.parts": [["cls", "mean"], ["cls", "mean", "std"], ["cls"]],
    "adapt.method": ["prototypes", "ridge"],
    "adapt.penalty": [0.1, 1],
}
PROBE = {"methods.probe.class": "tests.terms:Probe"}

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a cuda device")


def sample(name):
    """A path among the real sample datasets, which are not part of the repository."""
    path = Path(os.environ.get("CDCLS_SAMPLES", ROOT / "data" / "samples")) / name
    if not path.exists():
        pytest.skip(f"needs the sample {name} under $CDCLS_SAMPLES")
    return path


def timm_vit(name="vit_tiny_patch16_224", seed=0, **changes):
    arguments = {
        "img_size": 16,
        "patch_size": 4,
        "embed_dim": 16,
        "depth": 3,
        "num_heads": 2,
        "num_classes": 0,
    } | changes
    torch.manual_seed(seed)
    vit = timm.create_model(name, **arguments).eval()
    for parameter in vit.parameters():  # zero biases and unit gains would hide a tensor in the wrong place
        parameter.data += 0.1 * torch.randn_like(parameter)
    return vit, {"architecture": name, "model_args": arguments}


def write_backbone(folder, name="vit_tiny_patch16_224", **changes):
    vit, config = timm_vit(name, **changes)
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(vit.state_dict(), folder / "model.safetensors")
    return folder


def write_dataset(folder, classes=5, per_class=12, seed=0, side=20, suffix="png"):
    """Each class is a blocky pattern under enough noise that episodes are neither trivial nor hopeless."""
    rng = np.random.default_rng(seed)
    for label in range(classes):
        pattern = np.kron(rng.normal(128, 55, (2, 2, 3)), np.ones((side // 2, side // 2, 1)))
        (folder / f"class{label}").mkdir(parents=True)
        for index in range(per_class):
            pixels = pattern + rng.normal(0, 12, 3) + rng.normal(0, 25, pattern.shape)
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(
                folder / f"class{label}" / f"c{label}_{index:03}.{suffix}"
            )
    return folder


def write_study(path, toys, changes=None, **whole):
    """`changes` are dotted; `whole` replace top-level keys."""
    study = {
        "source": str(toys.source),
        "targets": {"near": str(toys.near), "far": str(toys.far)},
        "trial": {
            "backbone": {"name": str(toys.backbone), "image_size": 16},
            "train": {"epochs": 3, "batch_size": 16, "backbone_lr_scale": 1, "precision": "fp32"},
        },
        "evaluation": {"way": 3, "shots": [1, 2], "queries": 3, "episodes": 60, "finetune_episodes": 4},
        "search": {"trials": 6, "first_rung": 1},
        "confirm": {"finalists": 0},
        "resources": {"gpus": 0, "cpus": 1},
    }
    study = nest(flatten(study) | (changes or {})) | ({} if "arms" in whole else {"space": FOUR_AXES}) | whole
    path.write_text(yaml.safe_dump({key: value for key, value in study.items() if value is not None}, sort_keys=False))
    return path


def faulty(fault, marker="none"):
    return {
        "trial.losses.test": {"function": "tests.terms:faulty", "options": {"fault": fault, "marker": str(marker)}},
        "imports": [str(ROOT)],
    }


class Killed(BaseException):
    pass


def run_here(study, out, *overrides, reports=None, kind=None, **options):
    """The real driver, one trial at a time without Ray or views. It stops dead after so many `reports`."""
    study = requested_study(str(study), out, overrides) if isinstance(study, str | Path) else study
    if kind:
        study = study.updated(kind=kind)
    handle_report, booked = Coordinator.handle_report, itertools.count()

    def book_unless_killed(*arguments):
        if next(booked) == reports:
            raise Killed
        return handle_report(*arguments)

    with patch.object(Coordinator, "handle_report", book_unless_killed), suppress(Killed):
        drive(study, out, **{"ray": False, "views": False} | options)
    return Record.open(out)


@contextmanager
def without_ray():
    """Commands and `search.run` work in this process, and write only the record."""
    with patch.object(driver, "drive", partial(drive, ray=False, views=False)):
        yield


def launch_here(study, out, *overrides):
    """A coordinator and a worker of a study whose time was up before its first job."""
    record = run_here(study, out, *overrides, stop=Stop(1e-9))
    return Coordinator(record), Worker(out, record.manifest.launches[-1].id)


def forecast_passes(record):
    """The image passes that --dry-run expects of the whole study."""
    return sum(sum(image_passes(record.manifest, job)) for job in remaining_jobs(before_the_start(record.manifest)))


def cli(*arguments, status=0):
    """Run a command in this process."""
    out, err = StringIO(), StringIO()
    with (
        patch.object(sys, "argv", ["cdcls", *map(str, arguments)]),
        redirect_stdout(out),
        redirect_stderr(err),
        pytest.raises(SystemExit) as ending,
    ):
        main()
    assert ending.value.code == status, err.getvalue()
    return SimpleNamespace(out=out.getvalue(), err=err.getvalue(), json=lambda: json.loads(out.getvalue()))


def command(*arguments, status=0, prefix=(), **environment):
    """Run a command in a new process."""
    ended = subprocess.run(
        [*prefix, *COMMAND, *map(str, arguments)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert ended.returncode == status, ended.stderr
    assert "Traceback" not in ended.stderr
    return ended


def python_without(blocked, code):
    """Run code in a process that cannot import the blocked packages."""
    guard = f"import sys; sys.modules.update(dict.fromkeys({list(blocked)!r}))\n"
    ended = subprocess.run([sys.executable, "-c", guard + code], capture_output=True, text=True, timeout=300)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


def wait_for(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.1)
    return result


def mlflow_runs(folder=None, uri=None):
    """The parent run, and the trials' runs in order."""
    from mlflow import MlflowClient

    client = MlflowClient(uri or f"sqlite:///{quote(str(folder))}/mlflow/mlflow.db")
    runs = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
    (parent,) = [run for run in runs if "trial" not in run.data.tags]
    return (
        client,
        parent,
        sorted((run for run in runs if run is not parent), key=lambda run: int(run.data.tags["trial"])),
    )
