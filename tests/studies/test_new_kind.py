"""A new kind of study takes one file."""

import pytest

from search import kinds
from tests.toys import cli, python_without, without_ray, write_study

LENGTHS = '''
from search.kinds.requests import TrialRequest
from search.kinds.base import StudyKind


class Lengths(StudyKind):
    """Is the whole training better than its first epoch?"""

    name, command = "lengths", "ablate"

    def opening_trials(self):
        whole = self.study.trial
        return [TrialRequest("short", "arm", whole.replace({"train.epochs": 1})), TrialRequest("whole", "arm", whole)]

    def candidates(self):
        return {trial.name: [trial] for trial in self.record.trials}

    def pairs_to_compare(self, groups, winner):
        return [("whole", "short")]
'''


def test_every_file_in_the_folder_of_kinds_is_loaded():
    listed = python_without(["torch"], "from search.kinds import KINDS; print(*sorted(KINDS))")
    assert {"ablation", "search", "train"} <= set(listed.split())


@pytest.mark.slow
def test_a_new_kind_runs_resumes_and_is_reported(toys, tmp_path, monkeypatch):
    monkeypatch.setitem(kinds.KINDS, "lengths", None)  # so that it is removed afterwards
    exec(LENGTHS, {})
    study, out = write_study(tmp_path / "study.yaml", toys, kind="lengths", space={}), tmp_path / "out"
    assert "Run it with `cdcls ablate`" in cli("search", study, "--out", out, status=2).err
    with without_ray():
        status = cli("ablate", study, "--out", out, "--json").json()
        assert cli("ablate", out, "--out", out, "--json").json() == status
    assert (status["kind"], status["state"]) == ("lengths", "finished")
    assert [(trial["name"], trial["epochs"]) for trial in status["trials"]] == [("short", 1), ("whole", 3)]
    short, whole = (trial["test_score"] for trial in status["trials"])
    assert status["comparisons"][0]["difference"] == pytest.approx(whole - short)
    cli("report", out)
    assert f"whole: {whole - short:+.2f} against short" in (out / "report.html").read_text()
    cli("export", out, "--out", tmp_path / "model")


@pytest.mark.parametrize(
    ("command", "keys", "message"),
    [
        ("search", {"kind": "serch"}, "'serch' is no kind of study"),
        ("search", {"kind": "search", "arms": {"a": {}}}, "kind is search, but the study has `arms`"),
        ("ablate", {"kind": "ablation"}, "kind is ablation, but the study has no `arms`"),
    ],
)
def test_a_kind_that_does_not_fit_its_study_is_refused(toys, tmp_path, command, keys, message):
    study = write_study(tmp_path / "study.yaml", toys, **keys)
    assert message in cli(command, study, "--out", tmp_path / "out", status=2).err
    assert not (tmp_path / "out").exists()
