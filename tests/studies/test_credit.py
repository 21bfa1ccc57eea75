"""The answer names the model that was scored, and credits only what a comparison isolates."""

import pytest

import search
from search.kinds import kind_of
from search.kinds.requests import identity
from search.record import Record, ranking
from search.results.outcome import outcome_of
from search.results.tables import comparisons
from search.winner_ablation import explaining_study
from tests.stand_in import scoring
from tests.toys import PROBE, cli, run_here, without_ray, write_study

CONFIRMED = {"confirm.finalists": 1, "confirm.seeds": 2, "search.trials": 1, "search.early_stopping": "none"}


def searched(toys, folder, space, score_of, changes=None):
    study = write_study(folder / "study.yaml", toys, CONFIRMED | (changes or {}), space=space)
    with scoring(score_of):
        return run_here(study, folder / "out")


def answer_of(record):
    return search.status(record.folder)["answer"]


def favouring(name, value):
    """Among the trials with a random token, and so not the baseline."""
    return lambda job: 80 if job.settings.dotted()[name] == value and job.settings.cls.init == "random" else 50


@pytest.mark.parametrize(
    ("space", "expected", "absent"),
    [
        ({"domains.count": [1]}, "differs from the baseline in CD-CLS alone", "no evidence"),
        (
            {"domains.count": [0]},
            "a random CLS token alone, so its lead measures that. It is no evidence for CD-CLS",
            "in CD-CLS alone",
        ),
        ({"train.lr": [0.5]}, "several things (CD-CLS, train.lr), so its lead credits none", "alone"),
    ],
)
def test_a_lead_over_the_baseline_is_credited_to_what_alone_differs(toys, tmp_path, space, expected, absent):
    ((name, (value,)),) = space.items()
    answer = answer_of(searched(toys, tmp_path, space, favouring(name, value)))
    assert (
        "against the baseline (ordinary finetuning): better" in answer and expected in answer and absent not in answer
    )


def test_a_method_of_ones_own_gets_its_credit(toys, tmp_path):
    alone = {"cls.init": "pretrained", "cls.train": True, "domains.count": 0, **PROBE}
    changes = {f"trial.{name}": value for name, value in alone.items()}
    record = searched(
        toys, tmp_path, {"methods.probe.lr_scale": [2]}, lambda job: 50 + 30 * len(job.settings.methods), changes
    )
    assert "differs from the baseline in methods.probe alone" in answer_of(record)


def test_the_command_that_the_answer_names_isolates_cd_cls(toys, tmp_path):
    record = searched(toys, tmp_path, {"train.lr": [0.5]}, favouring("train.lr", 0.5))
    assert f"`cdcls ablate --from {record.folder} --trial 3 --out NEW`" in answer_of(record)
    study = explaining_study(record)
    without = study.arm_settings("without CD-CLS")
    assert (without.train.lr, without.domains.count, without.cls.init) == (0.5, 0, "pretrained")


def test_when_a_control_wins_the_best_finalist_is_tested_and_gets_the_seeds(toys, tmp_path):
    def score_of(job):
        settings = job.settings
        if not settings.train.epochs:
            return 70
        if settings.train.seed == 0:  # in the search, the finalist is lucky
            return {1: 75, 0: 20, "classes": 60}[settings.domains.count]
        luck = 6 * (settings.train.seed % 2)
        return {1: 64 + luck, 0: 20, "classes": 60 + 2 * luck}[settings.domains.count]

    record = searched(toys, tmp_path, {"domains.count": [1]}, score_of, {"confirm.max_seeds": 4})
    verdict, (finalist,) = kind_of(record).current_verdict(), ranking.trials_of_kind(record, "search")
    seeds = {name: len(numbers) for name, numbers in verdict.groups.items()}
    assert verdict.winner == "untrained" and seeds == {"baseline": 2, "paper": 2, "untrained": 1, finalist.name: 4}
    assert {(finalist.name, "untrained"), (finalist.name, "baseline")} <= set(verdict.pairs)
    status = search.status(record.folder)
    assert (status["best"], status["best_settings"]) == (finalist.number, "untrained")
    assert f"The best searched settings are those of trial {finalist.number} (" in status["answer"]
    assert "The control untrained was not trained, so its lead is no evidence for CD-CLS" in status["answer"]


def test_an_explanation_has_no_arm_that_changes_nothing(toys, tmp_path):
    record = searched(toys, tmp_path, {"domains.count": [1]}, lambda job: 50 if job.settings.train.epochs else 80)
    study = explaining_study(record)
    assert list(study.arms) == ["winner", "cls.init = random", "train.epochs = 3"]
    assert len({identity(record.manifest, study.arm_settings(name)) for name in study.arms}) == 3


@pytest.mark.parametrize(("trials", "cut_short"), [(2, True), (3, False)])
def test_a_grid_that_is_cut_short_says_so(toys, tmp_path, trials, cut_short):
    changes = {"search.sampler": "grid", "search.trials": trials}  # one of its four points is the paper control
    record = searched(toys, tmp_path, {"cls.block": [1, 2], "domains.count": [1, "classes"]}, lambda job: 50, changes)
    assert any("The grid was cut short" in text for text in search.status(record.folder)["cautions"]) == cut_short


def test_an_interval_is_labelled_with_its_own_level(toys, tmp_path):
    arms = {"a": {}, "b": {"cls.block": 2}, "c": {"cls.block": 3}}
    with scoring(lambda job: 50):
        record = run_here(write_study(tmp_path / "study.yaml", toys, arms=arms, seeds=2), tmp_path / "out")
    assert [row["level"].text for row in comparisons(outcome_of(record)).rows] == ["97.5%", "98.75%", "98.75%"] * 2
    assert "(97.5%: " in answer_of(record)


def test_an_export_keeps_its_features_and_head_and_is_a_control(toys, tmp_path):
    own = {"features.blocks": "all", "features.parts": ["cls", "mean"], "adapt.method": "ridge", "train.epochs": 1}
    changes = {f"trial.{name}": value for name, value in own.items()}
    (trained,) = run_here(
        write_study(tmp_path / "a.yaml", toys, changes, space={}), tmp_path / "a", kind="train"
    ).trials
    export = search.export(tmp_path / "a", tmp_path / "export")

    whole = {"source": None, "model": str(export), "space": {"adapt.penalty": [30]}}
    study = write_study(tmp_path / "b.yaml", toys, **whole, trial={"train": {"precision": "fp32"}})
    with without_ray():
        cli("search", study, "--out", tmp_path / "b")
    record = Record.open(tmp_path / "b")
    as_exported, prototypes, found = record.trials
    assert (as_exported.name, as_exported.kind, prototypes.name) == ("export", "control", "prototypes")
    assert as_exported.score == pytest.approx(trained.score)
    assert found.settings.features == trained.settings.features and found.settings.adapt.method == "ridge"

    other = run_here(study, tmp_path / "c", "trial.features.blocks=last")
    assert other.trials[0].score == pytest.approx(trained.score) and other.trials[-1].settings.features.blocks == "last"
