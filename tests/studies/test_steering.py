"""Steering a search, and reading it from Python."""

import numpy as np
import optuna
import pytest
import yaml

import search
from cdcls import InputError
from search.record import Record, ranking
from search.results.outcome import leave_one_target_out
from search.study import load_study, override
from tests.toys import launch_here, run_here, without_ray, write_study

UNTRAINED = {"trial.train.epochs": 0}


def suggested(study, out):
    coordinator, _ = launch_here(study, out)
    list(iter(coordinator.next_job, None))
    return ranking.trials_of_kind(coordinator.record, "search")


def test_points_come_first_and_a_list_of_them_costs_one_use_of_the_test_images(toys, tmp_path):
    changes = UNTRAINED | {"search.trials": 2, "search.first": [{"cls": {"block": 3}}, {"cls.block": 1}]}
    space = {"cls.block": [1, 2], "cls.init_std": {"low": 0.01, "high": 1}}
    study, out = write_study(tmp_path / "s.yaml", toys, changes, space=space), tmp_path / "out"
    record = run_here(study, out)
    assert record.trials[3].params == {"cls.block": 3, "cls.init_std": 0.02}
    assert len(record.trials) == 5 and record.trials[4].params["cls.block"] < 3  # the second point is the paper control
    record = run_here(study, out, "search.first=[{cls.init_std: 5}, {cls.init_std: 6}, {cls.init_std: 5}]")
    assert [trial.params["cls.init_std"] for trial in record.trials[5:]] == [5, 6] and len(
        record.manifest.verdicts
    ) == 2


@pytest.mark.parametrize("sampler", ["tpe", "grid"])
def test_steps_and_conditions_shape_the_space(toys, tmp_path, sampler):
    space = {
        "train.schedule": ["constant", "cosine"],
        "train.warmup_epochs": {"low": 1, "high": 2, "when": {"train.schedule": ["cosine"]}},
        "train.weight_decay": {"choices": [0.5], "when": {"train": {"warmup_epochs": 2}}},
        "train.label_smoothing": {"low": 0.1, "high": 0.35, "step": 0.1},
    }
    study = write_study(tmp_path / "s.yaml", toys, {"search.sampler": sampler, "search.trials": 20}, space=space)
    points = {tuple(trial.params.values()) for trial in suggested(study, tmp_path / "out")}
    shapes = [("constant",), ("cosine", 1), ("cosine", 2, 0.5)]
    assert points == {(*shape, smoothing) for shape in shapes for smoothing in (0.1, 0.2, 0.3)}
    stored = Record.open(tmp_path / "out").manifest.study
    assert list(override(stored, ["space.train.weight_decay=[1]"], "").when) == ["train.warmup_epochs"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("search.first=[{train.lr: 1}]", "train.lr, which is no axis"),
        ("search.first=[{cls.block: 0}]", "search.first: cls.block is 0"),
        ("space.cls.block={low: 1, high: 3, step: 0.5}", "takes whole numbers"),
        ("space.train.lr={low: 1, high: 3, step: 1, log: true}", "cannot go with `log: true`"),
        ("space.cls.block={choices: [2], when: {cls.int: [random]}}", "Did you mean 'cls.init'"),
        ("space.cls.block={choices: [2], when: {cls.init: [rnadom]}}", "rnadom"),
        ("space.cls.block={choices: [2], when: {cls.block: [1]}}", "List cls.block before it"),
        ("space.cls.block={choices: [2], when: random}", "Give settings and their values"),
    ],
)
def test_mistakes_in_steering_are_named(toys, tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        load_study(str(write_study(tmp_path / "s.yaml", toys)), [change])


def test_a_setting_without_effect_is_not_shown_nor_told_to_optuna(toys, searched, tmp_path):
    assert [list(trial.params) for trial in searched.trials[:3:2]] == [["domains.count", "cls.block"], ["cls.block"]]
    space = {"domains.count": [0, 1], "domains.orth_weight": [1, 2]}
    suggested(write_study(tmp_path / "s.yaml", toys, {"search.sampler": "grid"}, space=space), tmp_path / "out")
    told = [trial.params for trial in search.optuna_study(tmp_path / "out").trials]
    assert told == [{"domains.count": 0}, *({"domains.count": 1, "domains.orth_weight": each} for each in (1, 2))]


def test_each_target_is_left_out_of_its_own_choice(searched):
    frame = search.trials(searched.folder).query("state == 'complete' and kind != 'confirm'").set_index("number")
    near, far = (frame.filter(like=f"select/{target}/").mean(axis=1) for target in ("near", "far"))
    expected = [(other.idxmax(), own[other.idxmax()], own[2], own.max()) for own, other in ((near, far), (far, near))]
    found = [(row.trial, row.score, row.stock, row.best) for row in leave_one_target_out(searched)]
    np.testing.assert_allclose(found, expected)


@pytest.mark.slow
def test_python_gives_mappings_and_gets_a_frame_and_an_optuna_study(toys, searched, tmp_path):
    study = yaml.safe_load(write_study(tmp_path / "s.yaml", toys).read_text()) | {"source": toys.source}
    overrides = {"trial.train.epochs": np.int64(1), "space": {"cls.block": range(2, 4)}, "description": 'λ: 1, "2"'}
    with without_ray():
        status = search.run(study, tmp_path / "out", overrides=overrides)
    assert {trial["params"]["cls.block"] for trial in status["trials"][3:]} == {2, 3}
    assert Record.open(tmp_path / "out").manifest.study.description == overrides["description"]

    assert [point["epoch"] for point in search.trials(searched.folder).curve[0]] == [1, 2, 3]
    storage = f"sqlite:///{tmp_path}/optuna.db"
    for _ in range(2):
        search.optuna_study(searched.folder, storage)
    stored, best = (
        optuna.load_study(study_name=None, storage=storage),
        ranking.ranked(ranking.trials_of_kind(searched, "search"))[0],
    )
    assert (len(stored.trials), stored.best_value, stored.best_params) == (14, best.score, best.params)
