"""The best model, each target's best model, and which axes matter."""

import csv
import json
import shutil

import numpy as np
import pytest

import search
from cdcls.model import Export
from search.record import Record
from search.report.figures import all_plots
from search.results.outcome import outcome_of
from search.runner.stopping import Stop
from search.winner_ablation import axes_study
from tests.stand_in import scoring
from tests.toys import TUNE, cli, run_here, without_ray, write_dataset, write_study

CONFIRMED = {"confirm.finalists": 1, "confirm.seeds": 2, "search.early_stopping": "none", "trial.train.epochs": 1}


def test_export_gives_the_checkpoint_with_the_highest_selection_score_and_evaluate_agrees(toys, searched, tmp_path):
    status = search.status(searched.folder)
    complete = [trial for trial in status["trials"] if trial["state"] == "complete"]
    assert status["best"] == status["best_model"]["trial"] == max(complete, key=lambda trial: trial["score"])["number"]
    assert cli("export", searched.folder, "--out", tmp_path / "model", "--json").json()["trial"] == status["best"]

    evaluated = cli("evaluate", tmp_path / "model", "--data", toys.near, "--data", toys.far, "--json").json()
    stated, keys = status["best_model"], ("accuracy", "low", "high")
    assert [evaluated[key] for key in keys] == pytest.approx([stated[key] for key in keys])
    for cell in evaluated["results"]:
        assert {key: cell[key] for key in keys} == pytest.approx(stated["targets"][cell["data"]][str(cell["shot"])])
    assert "{accuracy:.2f}% ({low:.1f} to {high:.1f})".format_map(stated) in (tmp_path / "model/README.md").read_text()


@pytest.mark.parametrize("proxy", [{}, {"train.epochs": 2}])
def test_any_complete_training_at_full_size_can_be_the_best_model(toys, tmp_path, proxy):
    def score(job):
        settings = job.settings
        if job.part == "test":  # which must not change the choice
            return 30 + 10 * settings.cls.block if settings.train.epochs else 95
        if settings.cls.block == 2:
            return {0: 90, 1000: 50, 1001: 70}[settings.train.seed]
        return 60 + 5 * (settings.train.seed == 1001 and settings.domains.count == 0)

    changes = CONFIRMED | {"search.proxy": proxy, "trial.train.epochs": 3, "keep": "best"}
    with scoring(score):
        record = run_here(write_study(tmp_path / "s.yaml", toys, changes, space={"cls.block": [2]}), tmp_path / "out")
    status, models = search.status(record.folder), record.manifest.verdicts[0].models
    best, baseline = (record.trials[number] for number in (status["best"], models.rivals["baseline"]))
    assert (best.name, best.settings.train.seed) == ("trial-3", 1001 if proxy else 0)
    assert (baseline.name, baseline.settings.train.seed, status["best_settings"]) == ("baseline", 1001, "baseline")
    verdicts = {each["against"]: each["verdict"] for each in status["best_model"]["comparisons"] if not each["target"]}
    assert verdicts == {"untrained": "worse", "baseline": "better"}
    assert list(record.folder.glob("attempts/*/*.safetensors")) == [record.weights_of(best)]


def test_the_last_result_stands_while_a_study_is_extended(toys, tmp_path):
    changes = CONFIRMED | {"search.trials": 1, "search.sampler": "grid", "keep": "best"}
    study, out = write_study(tmp_path / "s.yaml", toys, changes, space={"cls.block": [2, 3]}), tmp_path / "out"
    with scoring(lambda job: 40 + 15 * job.settings.cls.block):
        before = search.status(run_here(study, out).folder)
        for options in ({"stop": Stop(1e-9)}, {"reports": 3}):  # before and after a better trial has completed
            record = run_here(study, out, "search.trials=2", **options)
            meanwhile = search.status(out)
            assert all(meanwhile[key] == before[key] for key in ("best", "best_model", "best_settings", "comparisons"))
            assert "last result" in meanwhile["answer"] and record.weights_of(record.trials[before["best"]])
        after = search.status(run_here(study, out, "search.trials=2").folder)
    assert after["trials"][after["best"]]["params"] == {"cls.block": 3} and "last result" not in after["answer"]


@pytest.mark.slow
@pytest.mark.parametrize("proxy", [{}, {"train.batch_size": 48}])
def test_each_target_has_its_own_best_model_with_its_own_features_and_head(toys, tmp_path, proxy):
    changes = CONFIRMED | {"search.trials": 1, "search.proxy": proxy, "confirm.seeds": 1}
    record = run_here(write_study(tmp_path / "s.yaml", toys, changes, tune=TUNE), tmp_path / "out")
    status = search.status(record.folder)
    assert any(model["chosen"] for model in status["target_models"].values())
    for target, model in status["target_models"].items():
        shared = [
            np.mean(list(each["accuracies"]["select"][target].values()))
            for each in status["trials"]
            if not each["proxy"]
        ]
        assert model["trial"] == status["best_by_target"][target] and model["score"] >= max(shared)
        out = search.export(record.folder, tmp_path / target, target=target)
        assert model["chosen"].items() <= Export.open(out).settings.dotted().items()
        for part, key in (("select", "score"), ("test", "accuracy")):
            evaluated = cli("evaluate", out, "--data", getattr(toys, target), "--part", part, "--json").json()
            assert evaluated["accuracy"] == pytest.approx(model[key])
        assert json.loads((out / "cdcls.json").read_text())["scores"]["test"].keys() == {target}
    assert (
        "Did you mean 'near'" in cli("export", record.folder, "--target", "naer", "--out", tmp_path / "x", status=2).err
    )


def test_the_leaderboard_has_each_targets_score_and_the_report_keeps_to_itself(toys, searched, tmp_path):
    out = shutil.copytree(searched.folder, tmp_path / "my study")
    (out / "report").mkdir()
    (out / "report/main.tex").write_text("mine")
    record = Record.open(out)
    record.trials[-1].error = f"{toys.near}/class0/Jane Doe.png cannot be read, says {tmp_path}/code/method.py"
    record.save_trial(record.trials[-1])
    cli("report", out)
    row = next(csv.DictReader((out / "report/leaderboard.csv").read_text("utf-8-sig").splitlines()))
    accuracies = searched.trials[int(row["trial"])].results["select"].accuracies
    assert float(row["on far"]) == pytest.approx(np.mean(list(accuracies["far"].values())), abs=0.006)

    assert (out / "report/main.tex").read_text() == "mine"
    written = b"".join(path.read_bytes() for path in [out / "report.html", *out.glob("report/**/*.*")])
    assert b"an image of near cannot be read, says code/method.py" in written
    assert not [secret for secret in (tmp_path.parent, toys.near.parent, "Jane") if str(secret).encode() in written]


@pytest.mark.slow
def test_the_axis_with_a_real_effect_ranks_first_and_an_idle_one_is_undetectable(toys, tmp_path):
    def score(job):
        settings = job.settings
        luck = np.random.default_rng(
            [settings.train.seed, settings.cls.block, round(1e3 * settings.domains.orth_weight)]
        )
        return 80 - 6 * (settings.cls.block - 1) + luck.normal(0, 1)

    space = {"domains.orth_weight": {"low": 0.1, "high": 100, "log": True}, "cls.block": {"low": 1, "high": 3}}
    study = write_study(tmp_path / "s.yaml", toys, CONFIRMED | {"search.trials": 2}, space=space)
    with scoring(score), without_ray():
        run_here(study, tmp_path / "search")
        status = cli("ablate", "--from", tmp_path / "search", "--axes", "--out", tmp_path / "axes", "--json").json()
        assert (
            cli("ablate", "--from", tmp_path / "search", "--axes", "--out", tmp_path / "axes", "--json").json()
            == status
        )
    real, idle = status["axes"]
    assert (real["name"], real["best"], real["worst"], real["verdict"]) == ("cls.block", 1, 3, "better")
    assert real["low"] < 12 < real["high"]
    assert (idle["name"], idle["verdict"]) == ("domains.orth_weight", "no detectable difference")

    block, weight = all_plots(outcome_of(Record.open(tmp_path / "axes")))["axis-curves"].charts
    assert np.diff(block.series[0].points[0].y) == pytest.approx([-6, -6], abs=2)
    assert [text for _, text in weight.x.ticks] == ["0.1", "1", "10", "100"]


def test_an_axis_is_spanned_by_a_few_values_under_which_it_has_an_effect(toys, tmp_path):
    space = {
        "domains.count": [1, 2, 3, 4, 5, "classes"],
        "train.schedule": ["constant"],
        "train.parameters": ["all", "norms", "lora"],
        "train.lora_rank": {"low": 1, "high": 10, "when": {"train.parameters": ["lora"]}},
    }
    changes = {"search.trials": 0, "search.first": [{"train.parameters": "norms"}], "trial.train.epochs": 1}
    with scoring(lambda job: 50):
        study = axes_study(run_here(write_study(tmp_path / "s.yaml", toys, changes, space=space), tmp_path / "out"))
    assert list(study.arms.values()) == [
        *({"domains.count": count} for count in (1, 3, 4, "classes")),
        *({"train.parameters": name} for name in ("all", "norms", "lora")),
        *({"train.parameters": "lora", "train.lora_rank": rank} for rank in (1, 4, 7, 10)),
    ]


@pytest.mark.parametrize(("in_the_ablation", "offered"), [(60, "search"), (90, "ablation")])
def test_an_ablation_offers_its_searchs_model_if_that_is_better(toys, tmp_path, monkeypatch, in_the_ablation, offered):
    def score(job):
        return in_the_ablation if job.settings.train.seed >= 2000 else 50 + 10 * job.settings.cls.block

    study = write_study(tmp_path / "s.yaml", toys, {"trial.train.epochs": 1}, space={"cls.block": [2]})
    monkeypatch.chdir(tmp_path)
    with scoring(score), without_ray():
        run_here(study, tmp_path / "runs/search")
        status = cli("ablate", "--from", "runs/search", "--out", "runs/ablation", "--json").json()
    assert status["next"][0]["command"] == f"cdcls export runs/{offered} --out {offered}-model"
    assert status["answer"].startswith("Best model") == (offered == "ablation") and "runs/" not in status["answer"]


@pytest.mark.parametrize(("groups", "luck", "reason"), [(4, 0, "groups a class"), (24, 30, "seeds are too few")])
def test_too_few_groups_or_seeds_give_no_verdict(toys, tmp_path, groups, luck, reason):
    target = write_dataset(tmp_path / "target", classes=3, per_class=24)
    for index, path in enumerate(sorted(target.glob("*/*"))):
        path.rename(path.with_name(f"lot{index * groups // 24}_{index}.png"))
    targets = {"lots": {"path": str(target), "group_pattern": r"^(lot\d+)_"}}
    study = write_study(tmp_path / "s.yaml", toys, arms={"a": {}, "b": {"cls.block": 2}}, targets=targets, seeds=2)
    with scoring(
        lambda job: 40 + 5 * job.settings.cls.block + luck * job.settings.train.seed * (job.settings.cls.block - 1)
    ):
        status = search.status(run_here(study, tmp_path / "out").folder)
    overall = status["comparisons"][0]
    assert (overall["verdict"], overall["low"], overall["high"]) == ("no verdict", None, None)
    assert reason in overall["reason"] and status["settings"]["b"]["low"] is None
