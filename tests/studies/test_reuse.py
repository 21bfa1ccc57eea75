"""Nothing is trained twice, across studies too."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

import search
from search.kinds import kind_of
from search.record import Record
from search.results import tables
from search.results.outcome import outcome_of
from tests.stand_in import favouring
from tests.toys import cli, faulty, run_here, without_ray, write_study


def moments(trial):
    """An epoch that was trained again has another."""
    return [point.time for point in trial.curve]


@pytest.mark.slow
def test_an_ablation_takes_its_searchs_trainings_and_stands_alone(searched, tmp_path):
    lender = shutil.copytree(searched.folder, tmp_path / "search")
    toy = ["--set", "evaluation.queries=1", "--set", "seeds=1", "--set", "evaluation.episodes=10"]
    with without_ray():
        cli("ablate", "components", "--from", lender, "--out", tmp_path / "with", *toy)
    shutil.rmtree(lender)
    reusing = Record.open(tmp_path / "with")
    kept = {trial.training: moments(trial) for trial in searched.trials if searched.weights_of(trial)}
    taken = [trial for trial in reusing.trials if trial.training in kept]
    assert {"baseline", "paper"} <= {trial.name for trial in taken}
    assert all(moments(trial) == kept[trial.training] for trial in taken)
    without = run_here(reusing.manifest.study, tmp_path / "without")
    for name in ("arms", "contrasts"):
        assert tables.all_tables(outcome_of(reusing))[name] == tables.all_tables(outcome_of(without))[name]
    search.export(tmp_path / "with", tmp_path / "model", trial=taken[0].number)


@pytest.mark.slow
@pytest.mark.parametrize("schedule", ["constant", "cosine"])
def test_a_winner_trains_on_where_that_gives_the_same_weights(toys, tmp_path, schedule):
    changes = {"search.trials": 1, "trial.train.epochs": 2, "trial.train.schedule": schedule}
    with favouring(count=2):
        found = run_here(
            write_study(tmp_path / "s.yaml", toys, changes, space={"domains.count": [2]}), tmp_path / "search"
        )
    with without_ray():
        longer = ["--set", "trial.train.epochs=3", "--test", "--json"]
        status = cli("train", found.folder, "--trial", 3, "--out", tmp_path / "on", *longer).json()
    record = Record.open(tmp_path / "on")
    (trial,), winner = record.trials, kind_of(found).best_trial()
    assert (winner.number, trial.clusters) == (3, winner.clusters)
    assert (moments(trial)[:2] == moments(winner)) == (schedule == "constant")
    assert status["trials"][0]["test_score"] and "on the test images" in status["answer"]
    fresh = run_here(record.manifest.study, tmp_path / "fresh", kind="train")
    np.testing.assert_equal(*(load_file(each.weights_of(each.trials[0])) for each in (record, fresh)))


@pytest.mark.slow
def test_a_training_that_ran_other_code_or_saw_other_styles_is_not_taken(toys, tmp_path):
    study = write_study(
        tmp_path / "s.yaml", toys, faulty("none") | {"trial.train.epochs": 1, "trial.train.styles": ["near"]}
    )
    lender = run_here(study, tmp_path / "lender", kind="train")

    def takes(name, *overrides):
        record = run_here(study, tmp_path / name, *overrides, kind="train", reuse=[lender.folder])
        assert record.trials[0].training == lender.trials[0].training
        return moments(record.trials[0]) == moments(lender.trials[0])

    assert takes("same") and not takes("styles", f"targets.near={toys.far}")
    lender.manifest.code["tests.terms:faulty"]["tests.terms"] = "another digest"
    lender.save_manifest()
    assert not takes("code")
