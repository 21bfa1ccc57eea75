"""The worked example of docs/ablations.md, as it stands, with toys in place of its data."""

import re
import shlex
import sys

import pytest

from search.record import Record, ranking
from tests.toys import ROOT, cli, without_ray, write_study


@pytest.mark.slow
def test_a_researcher_gets_from_a_method_to_a_table(toys, tmp_path, monkeypatch):
    page = (ROOT / "docs/ablations.md").read_text("utf-8").partition("\n## ")[2]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr("search.report.page.as_pdf", lambda chart: b"")  # saves time
    for name, text in re.findall(r"```(?:yaml|python)\n# (\S+)\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(text)
    small = {"trial.train.epochs": 1, "search.trials": 2, "confirm": {"finalists": 1, "seeds": 2, "max_seeds": 3}}
    write_study(tmp_path / "data.yaml", toys, small, extends="paper", max_seeds=4)

    with without_ray():
        said = [cli(*shlex.split(line)) for line in re.findall(r"(?m)^cdcls (.*)", page)]
    dry_run, searched, ablated, _, compared, _ = said
    assert "at most, with max_seeds" in dry_run.out and "Best settings" in searched.out
    assert (
        ranking.trials_of_kind(Record.open(tmp_path / "runs/search"), "search")[0].params[
            "methods.dropout.options.share"
        ]
        == 0.5
    )
    assert "reuses the weights after epoch 1 from trial 1" in ablated.err and "interval" in compared.out
    assert "half dropped" in (tmp_path / "runs/ablation/report/arms.tex").read_text()
