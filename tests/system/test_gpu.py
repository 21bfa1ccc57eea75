"""Ray on a real GPU."""

import json

import pytest
import torch

from search.record import Record
from tests.toys import cli, command, needs_cuda, write_study

pytestmark = needs_cuda


def test_trials_share_a_real_gpu_and_the_winner_leaves_it(toys, tmp_path):
    changes = {"resources.gpus": 0.5, "trial.train.precision": "auto", "confirm.finalists": 1, "confirm.seeds": 2}
    study, out, model = write_study(tmp_path / "study.yaml", toys, changes), tmp_path / "out", tmp_path / "model"
    status = json.loads(command("search", study, "--out", out, "--json").stdout)
    assert status["state"] == "finished" and {trial["state"] for trial in status["trials"]} <= {"complete", "pruned"}
    assert Record.open(out).manifest.launches[-1].hardware == [torch.cuda.get_device_name()]

    cli("export", out, "--out", model)
    evaluate = ["evaluate", model, "--data", toys.near, "--data", toys.far, "--part", "select", "--json"]
    recorded = status["trials"][status["best"]]["score"]
    assert json.loads(command(*evaluate).stdout)["accuracy"] == pytest.approx(recorded)
    on_a_laptop = command(*evaluate, "--precision", "fp32", CUDA_VISIBLE_DEVICES="")
    assert json.loads(on_a_laptop.stdout)["accuracy"] == pytest.approx(recorded, abs=2)


def test_a_long_training_is_compiled_in_a_worker(toys, tmp_path):
    """24 steps an epoch make 2,160 in all. The compiler's cache shows that it ran."""
    changes = {"resources.gpus": 1, "trial.train.epochs": 90, "trial.train.batch_size": 2}
    study = write_study(tmp_path / "study.yaml", toys, changes, arms={"a": {}, "b": {"cls.block": 2}}, seeds=1)
    ended = command("ablate", study, "--out", tmp_path / "out", TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "compiled"))
    assert [trial.state for trial in Record.open(tmp_path / "out").trials] == ["complete"] * 2
    assert "torch.compile failed" not in ended.stderr and any((tmp_path / "compiled").rglob("*.py"))
