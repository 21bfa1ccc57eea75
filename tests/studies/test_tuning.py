import shutil
from itertools import product

import numpy as np
import pytest

import cdcls
import search
from cdcls import InputError
from cdcls.fewshot import Evaluator, accuracy
from search.exporting import write_best
from search.kinds import kind_of
from search.record import Record, ranking
from search.schedule.forecast import before_the_start, remaining_jobs
from search.study import load_study
from search.tracking.mirror import Mirror
from search.tracking.store import Store
from search.winner_ablation import explaining_study
from tests.toys import ROOT, TUNE, cli, forecast_passes, launch_here, mlflow_runs, run_here, write_study


@pytest.fixture(scope="module")
def tuned(toys, tmp_path_factory):
    root = tmp_path_factory.mktemp("tuned")
    changes = {"search.trials": 4, "confirm.finalists": 1, "confirm.seeds": 2}
    return run_here(write_study(root / "study.yaml", toys, changes, tune=TUNE), root / "out")


def control(record, name):
    return next(trial for trial in ranking.trials_of_kind(record, "control") if trial.name == name)


@pytest.mark.slow
def test_the_forecast_counts_each_tuning(tuned):
    jobs = [job for job in remaining_jobs(before_the_start(tuned.manifest)) if job.tunes]
    searched, rungs = ranking.trials_of_kind(tuned, "search"), tuned.manifest.study.rungs()
    assert rungs == [1] and sum(job.rungs for job in jobs) == len(searched) + len(["baseline", "paper"])
    assert sum(job.scorings for job in jobs) == pytest.approx(
        sum(bool(trial.tune and trial.results) for trial in tuned.trials), abs=1
    )


@pytest.mark.parametrize("tune", [TUNE, {"adapt.method": ["neighbours:SoftNeighbours"]}, {}])
def test_a_dry_run_times_tuning_where_there_is_any(toys, tmp_path, tune):
    study = write_study(tmp_path / "s.yaml", toys, tune=tune, imports=[str(ROOT / "examples")])
    speed = cli("search", study, "--out", tmp_path / "out", "--dry-run", "--json").json()["speed"]
    assert (speed["tuning"] > 0, speed["rung_tuning"] > 0) == (bool(tune), bool(tune))


@pytest.mark.slow
def test_a_trials_score_is_its_best_combinations(toys, tuned, tmp_path):
    pools, scores = launch_here(tuned.manifest.study, tmp_path / "out")[1].pools("select"), {}
    for values in product(*TUNE.values()):
        settings = control(tuned, "untrained").settings.replace(dict(zip(TUNE, values, strict=True)))
        evaluator = Evaluator(cdcls.load(toys.backbone, device="cpu", features=settings.features.dotted()))
        found = [evaluator.outcomes(pool, tuned.manifest.study.evaluation, settings.adapt) for pool in pools.values()]
        scores[str(values)] = np.mean([accuracy(each) for shots in found for each in shots.values()])
    trial = control(tuned, "tuned")
    assert len(set(scores.values())) > 4 and trial.score == pytest.approx(max(scores.values()))
    assert str(tuple(trial.params[name] for name in TUNE)) == max(scores, key=scores.get)
    passes = trial.images + control(tuned, "untrained").images  # the two share one, and one for their tests
    assert passes == sum(info.images for info in tuned.manifest.targets.values())


def test_all_but_the_stock_backbone_are_tuned_and_a_confirmation_keeps_the_choice(tuned):
    for trial in (trial for trial in tuned.trials if trial.state == "complete"):
        assert bool(trial.tune) == (trial.kind != "confirm" and trial.name != "untrained")
        assert trial.tune.keys() <= trial.params.keys()
        if trial.kind == "confirm":
            original = tuned.trials[trial.of].settings
            assert (trial.settings.features, trial.settings.adapt) == (original.features, original.adapt)
    assert control(tuned, "untrained").settings.features.dotted()["parts"] == ["cls"]
    assert sum(trial.images for trial in tuned.trials) == pytest.approx(forecast_passes(tuned), rel=0.2)


@pytest.mark.parametrize("winner", ["tuned", "baseline"])
def test_the_answer_divides_the_gain(tuned, tmp_path, winner):
    record = Record.open(shutil.copytree(tuned.folder, tmp_path / "out"))
    for trial in kind_of(record).candidates()[winner]:
        trial.results["select"].accuracies = {"near": {1: 101}, "far": {1: 101}}
        record.save_trial(trial)
    record.manifest.verdicts = []
    record.save_manifest()
    status = search.status(run_here(record.folder, record.folder).folder)
    gains = {(each["name"], each["against"]): each for each in status["comparisons"] if each["target"] is None}
    tuning = gains["tuned", "untrained"]
    assert f"{tuning['difference']:+.2f} ({tuning['low']:+.2f} to" in status["answer"]
    assert "differs from the baseline in CD-CLS alone" not in status["answer"]
    if winner == "tuned":
        assert "was not trained, so its lead is no evidence" in status["answer"]
    else:
        training = gains[winner, "tuned"]["difference"]
        assert "Features and head alone give" in status["answer"] and f"{training:+.2f}" in status["answer"]
        assert gains[winner, "untrained"]["difference"] == pytest.approx(tuning["difference"] + training)


def test_a_tuned_export_reproduces_its_scores_and_predicts_with_its_choice(toys, tuned, tmp_path):
    best = kind_of(tuned).best_trial()
    search.export(tuned.folder, model := tmp_path / "model")
    for part, result in best.results.items():
        evaluated = cli("evaluate", model, "--data", toys.near, "--data", toys.far, "--part", part, "--json").json()
        assert evaluated["accuracy"] == pytest.approx(result.score, abs=1e-9)
    paths = sorted(toys.near.glob("*/*"))
    classifier = cdcls.FewShotClassifier(model).fit(paths, [path.parent.name for path in paths])
    assert (classifier.encoder_.adapt, classifier.encoder_.module.features) == (
        best.settings.adapt,
        best.settings.features,
    )
    labels = [line.split(",")[1] for line in cli("predict", model, toys.near, "--support", toys.near).out.split()[1:]]
    assert labels == list(classifier.predict(paths))


@pytest.mark.slow
def test_mlflow_gets_a_tuned_setting_once_it_is_chosen(tuned, tmp_path):
    early = run_here(tuned.manifest.study, out := tmp_path / "out", reports=1)
    for record in (early, run_here(tuned.manifest.study, out)):
        mirror = Mirror(Store(out), record)
        for trial in record.trials[:4]:
            mirror.write_trial(trial)
    assert [run.data.params["adapt.method"] for run in mlflow_runs(out)[2][:4]] == [
        trial.settings.adapt.method for trial in record.trials[:4]
    ]


def test_each_arm_is_tuned_in_what_it_does_not_set(toys, tmp_path):
    arms = {"free": {}, "transductive": {"adapt.method": "transductive", "adapt.cls": "fix"}}
    arms["token"] = {"adapt.method": "finetune", "adapt.steps": 1}
    record = run_here(write_study(tmp_path / "s.yaml", toys, arms=arms, tune=TUNE, seeds=1), tmp_path / "out")
    free, transductive, token = (trial.results["select"] for trial in record.trials)
    assert (free.chosen.keys(), transductive.chosen.keys(), token.chosen) == (
        TUNE.keys(),
        TUNE.keys() - {"adapt.method"},
        {},
    )
    status = search.status(record.folder)
    assert [bool(trial["uneven_scores"]) for trial in status["trials"]] == [False, True, False]
    assert f"{status['trials'][1]['uneven_scores']['test']:.2f} when they are uneven" in status["answer"]
    search.export(record.folder, tmp_path / "model", trial=1)
    assert "test, uneven queries" in (tmp_path / "model" / "README.md").read_text()


def test_a_study_with_uneven_queries_is_compared_on_them(toys, tmp_path):
    arms = {"a": {}, "b": {"cls.block": 3}}
    study = write_study(
        tmp_path / "s.yaml",
        toys,
        {"evaluation.balance": "dirichlet", "trial.train.epochs": 0, "trial.cls.seed": 0},
        arms=arms,
        seeds=1,
    )
    status = search.status(run_here(study, tmp_path / "out").folder)
    overall, (a, b) = status["comparisons"][0], (trial["test_score"] for trial in status["trials"])
    assert overall["low"] < overall["difference"] == pytest.approx(b - a) and a > 60


def test_a_winner_is_explained_and_trained_again_with_its_choice(tuned, tmp_path):
    best = kind_of(tuned).best_trial()
    explaining = explaining_study(tuned)
    winner = kind_of(tuned).best_seeds()[0]
    assert not explaining.tune and explaining.arm_settings("winner").features == winner.settings.features
    write_best(tuned, best, tmp_path)
    again = load_study(str(tmp_path / "best.yaml"))
    assert (again.trial, again.tune) == (best.settings, {})


def test_a_setting_is_fixed_searched_or_tuned_whichever_was_said_last():
    study = load_study(
        "quick", ["trial.adapt.method=ridge", "space.features.blocks=[last, all]", "tune.adapt.penalty=null"]
    )
    assert list(study.tune) == ["features.parts", "features.neighbours"] and "features.blocks" in study.space
    assert "features.views" not in load_study("adapt", ["tune.features.views=[one, flip]"]).space
    assert load_study("quick", ["tune=null"]).tune == {}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("tune.cls.block=[1, 2]", "only features.* and adapt.* need no training"),
        ("tune.adapt.penalty={low: 0.1, high: 1}", "Give a list"),
        ("tune.features.blocks=[last, [7]]", "^tune.features.blocks: .*the backbone has 3 blocks"),
        ("trial.backbone.image_size=7", "^trial: "),
        ("tune.adapt.method=[ridge, finetune]", "Set trial.adapt.cls: fix"),
        ("tune.adapt.method=[ridge]", r"tune.adapt.method: \['prototypes', 'ridge'\] → \['ridge'\]"),
    ],
)
def test_a_mistake_or_a_change_is_refused(tuned, tmp_path, override, message):
    with pytest.raises(InputError, match=message):
        run_here(tuned.folder, shutil.copytree(tuned.folder, tmp_path / "out"), override)
