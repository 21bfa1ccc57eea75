"""`notify` runs when a study has finished or failed, and never comes from a study's folder."""

import json

import pytest

import search
from tests.stand_in import scoring
from tests.toys import cli, faulty, run_here, without_ray, write_study


@scoring(lambda job: 50)
def test_it_gets_the_status_at_the_end_and_is_neither_stored_nor_taken_from_a_folder(toys, tmp_path):
    told, out = tmp_path / "told", tmp_path / "out"
    study = write_study(tmp_path / "s.yaml", toys, {"search.trials": 0, "notify": f"cat >{told} # token"}, space={})
    run_here(study, out, "search.time=1e-9")
    run_here(study, out, reports=2)
    assert not told.exists()
    run_here(study, out)
    assert json.loads(told.read_text()) == json.loads(json.dumps(search.status(out)))
    assert "# token" not in (out / "study.json").read_text()

    told.unlink()
    stored = json.loads((out / "study.json").read_text())
    stored["study"]["notify"] = f"touch {told}"
    (out / "study.json").write_text(json.dumps(stored))
    with without_ray():
        cli("train", out, "--trial", 0, "--out", tmp_path / "again")
        failing = cli("search", out, "--out", out, "--notify", "exit 3 # token")
    assert not told.exists() and "ended with status 3" in failing.err and "# token" not in failing.err


@pytest.mark.parametrize(("fault", "error"), [("exit", "SystemExit"), ("ecc", "The GPU failed")])
def test_it_is_told_of_a_failure(toys, tmp_path, fault, error):
    study = write_study(tmp_path / "s.yaml", toys, faulty(fault, tmp_path / "marker"))
    with without_ray():
        cli("train", study, "--out", tmp_path / "out", "--notify", f"cat >{tmp_path}/told", status=1)
    told = json.loads((tmp_path / "told").read_text())
    assert told["state"] == "failed" and error in told["error"]
