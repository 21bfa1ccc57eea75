"""The commands of docs/tutorial.md, as they stand, with a tiny backbone and toy images."""

import re
import shlex

import pytest

from tests.toys import ROOT, cli, without_ray, write_backbone, write_dataset

SAID = {  # what the tutorial shows of each command's output, whoever wins
    "search demo": ["Best model", "against the untrained backbone", "Best settings"],
    "export": ["demo-model"],
    "evaluate": ["Mean accuracy"],
    "search unlabelled": ["Best model", "neighbours", "against the untrained backbone"],
    "export runs/mine": [],
    "predict": ["path,label,score"],
}


@pytest.mark.slow
def test_a_newcomer_gets_from_the_demo_to_an_export(tmp_path, monkeypatch):
    page = (ROOT / "docs/tutorial.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    for seed, (name, per_class) in enumerate({"photos": 20, "examples": 2, "new-photos": 1}.items()):
        write_dataset(tmp_path / name, per_class=per_class, seed=seed)
    backbone = write_backbone(tmp_path / "backbone", depth=4)
    small = [f"trial.backbone.name={backbone}", "trial.backbone.image_size=16", "trial.train.precision=fp32"]
    small += ["search.trials=2", "evaluation.episodes=20", "confirm={seeds: 2, max_seeds: 3}", "resources.gpus=0"]
    small += ["trial.unlabelled.steps=1"]

    commands = re.findall(r"(?m)^\$ cdcls (.*)", page)
    for command, (name, phrases) in zip(commands, SAID.items(), strict=True):
        assert name in command
        arguments = shlex.split(command)
        if arguments[0] == "search":
            arguments += [f"--set={setting}" for setting in small]
        with without_ray():
            output = cli(*arguments).out
        for phrase in phrases:
            assert phrase in output
            assert phrase in page
