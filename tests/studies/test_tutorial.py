"""The commands of docs/tutorial.md, as they stand, with a tiny backbone and toys in place of the downloads."""

import re
import shlex
import shutil

import pytest

from tests.toys import ROOT, cli, without_ray, write_backbone, write_dataset

SAID = {  # what the tutorial shows of each command's output, whoever wins
    "search demo": ["Best model", "against the untrained backbone", "Best settings"],
    "export": ["demo-model"],
    "evaluate": ["builtin:digits: 250 images of 10 classes (--part test)", "Mean accuracy"],
    "--dry-run": ["image passes", "at most, with max_seeds"],
    "--budget": ["Best model", "on the test images"],
}


@pytest.mark.slow
def test_a_newcomer_gets_from_the_demo_to_an_export(toys, tmp_path, monkeypatch):
    page = (ROOT / "docs/tutorial.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    shutil.copytree(toys.source, "data/Caltech101")
    write_dataset(tmp_path / "data/EuroSAT", per_class=40)
    backbone = write_backbone(tmp_path / "backbone", depth=4)
    small = [f"trial.backbone.name={backbone}", "trial.backbone.image_size=16", "trial.train.precision=fp32"]
    small += ["search.trials=2", "evaluation.episodes=20", "confirm={seeds: 2, max_seeds: 3}", "resources.gpus=0"]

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
