"""Cheap scores, under a proxy or at a rung: what they may decide, and what is said when they mislead."""

import pytest
from optuna.trial import TrialState

import search
from search.kinds import kind_of
from search.results.answer import details
from search.results.explanations import proxy_agreement, rung_agreement
from search.results.outcome import outcome_of
from search.schedule.sampler import Sampler
from search.study import load_study
from search.winner_ablation import explaining_study
from tests.stand_in import scoring
from tests.toys import cli, faulty, run_here, write_study

PROXY = {"search.proxy": {"train.epochs": 2, "backbone": {"image_size": 8}}, "confirm.finalists": 2, "confirm.seeds": 1}
BLOCKS = {"cls.block": [2, 3]}
GRID = {"search.sampler": "grid"}


def size(trial):
    return trial.settings.backbone.image_size, trial.settings.train.epochs


def test_a_proxy_searches_and_full_trainings_decide(toys, tmp_path):
    """Under the proxy later blocks are better and everything scores high. At full size block 2 wins."""

    def score(job):
        block, is_small = job.settings.cls.block, job.settings.backbone.image_size == 8
        return 90 + block + job.settings.train.epochs if is_small else {1: 60, 2: 70, 3: 50}[block]

    study, out = write_study(tmp_path / "study.yaml", toys, PROXY | GRID, space=BLOCKS), tmp_path / "out"
    with scoring(score):
        run_here(study, out, reports=12)
        assert "ran under the proxy" in cli("export", out, "--out", tmp_path / "model", status=2).err
        record = run_here(study, out)
    cheap = {trial.name: size(trial) for trial in record.trials if trial.proxy}
    full = {trial.name: size(trial) for trial in record.trials if not trial.proxy}
    assert cheap == dict.fromkeys(["baseline", "paper", "trial-3", "trial-4"], (8, 2)) | {"untrained": (8, 0)}
    assert full == dict.fromkeys(cheap, (16, 3)) | {"untrained": (16, 0)}

    status, best = search.status(out), kind_of(record).best_trial()
    assert (best.settings.cls.block, best.proxy, best.score) == (2, False, 70)
    assert [trial["proxy"] for trial in status["trials"]] == [True] * 5 + [False] * 5
    assert proxy_agreement(record) == (3, 4) and "3 of 7 pairs" in " ".join(details(outcome_of(record)))
    assert any("`search.proxy`" in text for text in status["cautions"])
    assert explaining_study(record, 4).arm_values("trial 4") == {"cls.block": 3}
    changed = cli("search", study, "--out", out, "--set", "search.proxy.train.epochs=1", status=2)
    assert "search.proxy.train.epochs: 2 → 1" in changed.err


@pytest.mark.slow
def test_a_real_proxy_search_exports_a_full_size_model(toys, tmp_path):
    changes = PROXY | {"confirm.finalists": 1, "search.trials": 1}
    record = run_here(
        write_study(tmp_path / "study.yaml", toys, changes, space={"domains.count": [2]}), tmp_path / "out"
    )
    model = search.export(record.folder, tmp_path / "model")
    result = cli("evaluate", model, "--data", toys.near, "--data", toys.far, "--part", "select", "--json").json()
    assert (result["image_size"], result["accuracy"]) == (16, pytest.approx(kind_of(record).best_trial().score))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"confirm.finalists": 0}, "needs confirmation"),
        ({"search.proxy": {"cls.block": 1}}, "the search varies itself"),
        ({"search.proxy": {"backbone.image_size": 10}}, "search.proxy: The image size 10"),
        ({"search.proxy": {"train.epoch": 1}}, "unknown key 'epoch'"),
    ],
)
def test_a_proxy_that_cannot_work_is_refused(toys, tmp_path, change, message):
    study = write_study(tmp_path / "study.yaml", toys, PROXY | change, space=BLOCKS)
    assert message in cli("search", study, "--out", tmp_path / "out", status=2).err


@pytest.mark.parametrize("misleads", [True, False])
def test_rungs_that_run_against_the_final_scores_get_a_caution(toys, tmp_path, misleads):
    def final(job):
        return 50 + job.settings.domains.orth_weight / 50

    def early(job):
        return 120 - final(job) if misleads else final(job)

    space = {"domains.orth_weight": [500, 400, 300, 600, 700, 200]}
    with scoring(final, at_rungs=early):
        record = run_here(write_study(tmp_path / "study.yaml", toys, GRID, space=space), tmp_path / "out")
    assert any(trial.state == "pruned" for trial in record.trials) and 1 in record.trials[0].scores
    cautions = " ".join(search.status(record.folder)["cautions"])
    assert ("search.early_stopping: none" in cautions) == misleads
    right, wrong = rung_agreement(record, 1)
    assert (right == 0, wrong == 0) == (misleads, not misleads)


@pytest.mark.parametrize(
    ("overrides", "rungs"),
    [
        ([], [4, 12, 36]),
        (["search.proxy.train.epochs=25"], [4, 12]),
        (["trial.train.epochs=27"], [3, 9]),
        (["trial.train.epochs=27", "search.proxy.train.epochs=9"], [3]),
        (["trial.train.epochs=4"], []),
        (["trial.train.epochs=4", "search.first_rung=3"], [3]),
        (["trial.train.warmup_epochs=5"], [6, 18, 54]),
        (["space.train.warmup_epochs=[0, 10]"], [11, 33]),
    ],
)
def test_automatic_rungs_follow_the_full_training_and_wait_for_the_first_epochs(overrides, rungs):
    assert load_study("paper", overrides).rungs() == rungs


@pytest.mark.slow
def test_tpe_is_told_of_a_diverged_trial_but_not_of_a_bug(toys, tmp_path):
    changes = faulty("none") | GRID | {"trial.train.epochs": 1}
    space = {"losses.test.options.fault": ["none", "nan", "bug"]}
    record = run_here(write_study(tmp_path / "study.yaml", toys, changes, space=space), tmp_path / "out")
    states = [trial.state for trial in search.optuna_study(record.folder).trials]
    assert states == [TrialState.COMPLETE, TrialState.PRUNED, TrialState.FAIL]


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
def test_gp_models_an_axis_that_had_no_effect_in_some_trials(toys, tmp_path):
    space = {"domains.count": [0, "classes"], "domains.orth_weight": {"low": 1, "high": 1000}}
    changes = {"search.sampler": "gp", "search.first": [{"domains.count": 0}], "search.trials": 3}
    with scoring(lambda job: 50):
        record = run_here(write_study(tmp_path / "study.yaml", toys, changes, space=space), tmp_path / "out")
    assert "domains.orth_weight" not in record.trials[3].params
    study = Sampler(record).optuna_study()
    assert len(study.trials) == 3 and study.sampler.infer_relative_search_space(study, None).keys() == space.keys()
