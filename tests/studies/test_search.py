import shutil
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from optuna.trial import TrialState
from safetensors.numpy import load_file

import search
from cdcls import InputError
from cdcls.methods.cd_cls import cluster_classes
from search.kinds import kind_of
from search.record import ranking
from search.results.cautions import cautions
from search.schedule.sampler import Sampler, should_prune
from tests.toys import (
    TUNE,
    cli,
    faulty,
    forecast_passes,
    launch_here,
    mlflow_runs,
    run_here,
    write_backbone,
    write_dataset,
    write_study,
)


def story(record):
    """All that was sampled, stopped and scored on selection images."""
    return [
        (trial.name, trial.params, trial.state, [point.score for point in trial.curve], trial.score)
        for trial in record.trials
    ]


def test_controls_are_never_pruned_and_optuna_knows_who_was(searched):
    controls, trials = (ranking.trials_of_kind(searched, kind) for kind in ("control", "search"))
    assert {trial.name: (trial.state, len(trial.curve)) for trial in controls} == {
        "baseline": ("complete", 3),
        "paper": ("complete", 3),
        "untrained": ("complete", 0),
    }
    assert len(trials) == len({trial.identity for trial in trials}) == 14
    assert {trial.state for trial in trials} == {"complete", "pruned"}
    told = Sampler(searched).optuna_study().trials
    assert [frozen.state == TrialState.PRUNED for frozen in told] == [trial.state == "pruned" for trial in trials]


def test_rungs_decide_as_rays_asha_does():
    from ray.tune.schedulers import ASHAScheduler

    asha = ASHAScheduler(metric="score", mode="max", max_t=27, grace_period=1, reduction_factor=3)
    rng, trials, stops = np.random.default_rng(0), [], 0
    for number in range(60):
        trials.append(trial := SimpleNamespace(kind="search", curve=[], trial_id=number))
        asha.on_trial_add(None, trial)
        for epoch in range(1, 27):
            trial.curve.append(point := SimpleNamespace(score=None))
            score = round(rng.random(), 1)  # with ties
            ours = should_prune(trial, score, trials, [1, 3, 9], 3)
            point.score = score
            assert ours == (asha.on_trial_result(None, trial, {"training_iteration": epoch, "score": score}) == "STOP")
            if ours:
                stops += 1
                break
    assert 30 < stops < 60


def test_clusters_come_from_the_trained_baseline_also_in_confirmation(searched):
    classifier = load_file(searched.weights_of(searched.trials[0]))["classifier"]
    clustered = [trial for trial in searched.trials if trial.settings.domains.count in (2, 4)]
    assert clustered
    assert all(trial.clusters == cluster_classes(classifier, trial.settings.domains.count) for trial in clustered)


def test_only_the_needed_weights_are_kept(searched):
    kept = [trial for trial in searched.trials if searched.weights_of(trial)]
    leaders = [trial.number for trial in ranking.ranked(ranking.trials_of_kind(searched, "search"))[:3]]
    of_targets = list(search.status(searched.folder)["best_by_target"].values())
    needed = {number for number in leaders + of_targets if searched.trials[number].kind == "search"}
    assert {trial.number for trial in kept if trial.kind == "search"} == needed
    assert sorted(searched.folder.rglob("attempts/*/weights-*")) == sorted(map(searched.weights_of, kept))
    best = kind_of(searched).best_trial()
    with_optimizer = {int(path.parent.name[:4]) for path in searched.folder.rglob("attempts/*/optimizer-*")}
    assert with_optimizer == ({best.number} if best.curve else set())


def test_the_best_settings_are_picked_over_unbiased_seeds_and_only_then_tested(searched):
    status = search.status(searched.folder)
    confirms = [trial for trial in status["trials"] if trial["kind"] == "confirm"]
    leaders = [trial.number for trial in ranking.ranked(ranking.trials_of_kind(searched, "search"))[:2]]
    assert Counter(trial["of"] for trial in confirms) == {0: 1, 1: 1, leaders[0]: 2, leaders[1]: 2}
    assert not {trial["seed"] for trial in confirms} & {0}
    seeds = {of: [trial for trial in confirms if trial["of"] == of] for of in (0, 1, 2, *leaders)}
    for control in (0, 1, 2):  # nothing picked its seed in the search
        seeds[control].append(status["trials"][control])
    means = {of: np.mean([trial["score"] for trial in own]) for of, own in seeds.items()}
    assert status["best_settings"] == searched.trials[max(means, key=means.get)].name
    tested = [trial for of in (0, 1, 2, max(leaders, key=means.get)) for trial in seeds[of]]
    models = {status["best"], *status["best_by_target"].values()}
    assert {trial["number"] for trial in status["trials"] if trial["test_score"] is not None} == models | {
        trial["number"] for trial in tested
    }
    assert {each["target"] for each in status["comparisons"]} == {None, "near", "far"}
    for each in (each for each in status["comparisons"] if each["target"] is None):
        ours, theirs = (
            np.mean([trial["test_score"] for trial in tested if trial["name"] == each[side]])
            for side in ("name", "against")
        )
        assert each["difference"] == pytest.approx(ours - theirs)


@pytest.mark.parametrize("ready_model", [True, False])
def test_the_forecast_knows_that_adapting_shares_features(toys, tmp_path, ready_model):
    model = {"source": None, "model": str(toys.backbone), "trial": {"adapt": {"cls": "fix", "method": "finetune"}}}
    space = {"adapt.normalize": ["none", "center"], "adapt.steps": {"low": 1, "high": 9}}
    head = {"trial.adapt": model["trial"]["adapt"]}
    study = write_study(tmp_path / "study.yaml", toys, head, space=space, **(model if ready_model else {}))
    record = run_here(study, tmp_path / "out")
    expected = forecast_passes(record)
    assert expected == pytest.approx(sum(trial.images for trial in record.trials), rel=0.2)


def test_the_forecast_is_near_the_real_count(searched):
    expected = forecast_passes(searched)
    assert sum(trial.images for trial in searched.trials) == pytest.approx(expected, rel=0.2)


@pytest.mark.slow
def test_replacing_every_test_image_changes_no_decision(toys, tmp_path):
    from PIL import Image

    shutil.copytree(toys.near, tmp_path / "near")
    changes = {
        "targets.near": str(tmp_path / "near"),
        "search.trials": 12,
        "trial.train.epochs": 2,
        "confirm.finalists": 1,
        "confirm.seeds": 2,
        "trial.train.styles": ["near"],
    }
    study = write_study(
        tmp_path / "study.yaml", toys, changes, tune=TUNE | {"features.blocks": ["all"], "adapt.penalty": [1]}
    )
    first = run_here(study, tmp_path / "first")
    pool = launch_here(study, tmp_path / "probe")[1].pools("test")["near"]
    for row in pool.rows:
        Image.effect_noise((20, 20), 80).save(pool.dataset.paths[row])
    second = run_here(study, tmp_path / "second")
    assert story(first) == story(second)
    one, other = kind_of(first).best_trial(), kind_of(second).best_trial()
    assert one.number == other.number and one.results["test"].score != other.results["test"].score


@pytest.mark.slow
def test_a_search_cut_again_and_again_ends_as_an_unbroken_one(toys, searched, tmp_path):
    launches = 0
    while (record := run_here(searched.manifest.study, tmp_path / "out", reports=4)).manifest.state != "finished":
        launches += 1
    assert launches > 15 and story(record) == story(searched)
    assert sum(trial.images for trial in record.trials) == sum(trial.images for trial in searched.trials)
    for ours, theirs in zip(record.trials, searched.trials, strict=True):
        if searched.weights_of(theirs):
            np.testing.assert_equal(load_file(record.weights_of(ours)), load_file(searched.weights_of(theirs)))


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["tpe", "gp", "random", "grid"])
def test_a_small_space_is_exhausted_without_a_repeat(toys, tmp_path, sampler):
    space = {"domains.count": [0, 1, "classes"], "domains.orth_weight": [1, 100]}
    record = run_here(
        write_study(tmp_path / "s.yaml", toys, {"search.sampler": sampler, "search.trials": 20}, space=space),
        tmp_path / "out",
    )
    # With no domains λ is inert, and one of the other four is the paper control.
    assert len(ranking.trials_of_kind(record, "search")) == 4 and record.manifest.exhausted


@pytest.mark.slow
@pytest.mark.parametrize(("start", "least", "most"), [("defaults", 0.35, 0.65), ("uniform", 0, 0)])
def test_the_first_trials_keep_each_default_half_the_time(toys, tmp_path, start, least, most):
    study, kept = write_study(tmp_path / "s.yaml", toys, {"search.start": start, "search.trials": 14}), []
    for seed in range(6):
        coordinator, _ = launch_here(study, tmp_path / str(seed), f"search.seed={seed}")
        list(iter(coordinator.next_job, None))
        kept.append([trial.params["domains.orth_weight"] == 100 for trial in coordinator.record.trials[3:]])
    assert least <= np.mean(np.array(kept)[:, :10]) <= most and not np.array(kept)[:, 10:].any()


@pytest.mark.slow
def test_the_gp_sampler_goes_past_its_random_start(toys, tmp_path):
    record = run_here(
        write_study(tmp_path / "s.yaml", toys, {"search.sampler": "gp", "search.trials": 12}), tmp_path / "out"
    )
    assert len({trial.identity for trial in ranking.trials_of_kind(record, "search")}) == 12


@pytest.mark.slow
def test_trials_wait_in_the_driver_for_a_shared_training_and_for_clusters(toys, tmp_path):
    space = {"domains.count": [2, "classes"], "adapt.normalize": ["center"]}
    coordinator, _ = launch_here(write_study(tmp_path / "s.yaml", toys, space=space), tmp_path / "out")
    assert [job.trial for job in iter(coordinator.next_job, None)] == [0, 1, 2]
    assert [trial.state for trial in coordinator.record.trials[3:]] == ["waiting", "waiting"]
    record = run_here(tmp_path / "s.yaml", tmp_path / "out")
    (sharing,) = [trial for trial in record.trials[3:] if trial.training == record.trials[1].training]
    assert sharing.state == "complete" and sharing.images <= 59  # the selection images, and no epoch


def test_one_seed_gives_a_verdict_on_the_model_and_none_on_its_settings(toys, tmp_path):
    record = run_here(write_study(tmp_path / "s.yaml", toys, {"search.trials": 0}), tmp_path / "out")
    status = search.status(record.folder)
    assert {(each["verdict"], each["low"], each["high"]) for each in status["comparisons"]} == {
        ("no verdict", None, None)
    }
    assert "no verdict, because one seed" in status["answer"]
    assert all(each["low"] < each["high"] for each in status["best_model"]["comparisons"])
    assert status["best_model"]["comparisons"]


@pytest.mark.slow
def test_a_finished_search_can_be_extended_widened_moved_and_confirmed(toys, tmp_path):
    study = write_study(tmp_path / "s.yaml", toys, {"search.trials": 3})
    before = story(run_here(study, tmp_path / "first"))
    shutil.move(tmp_path / "first", tmp_path / "out")
    for name in ("near", "backbone"):
        shutil.copytree(getattr(toys, name), tmp_path / name)
    moved = [
        f"targets.near={tmp_path / 'near'}",
        f"trial.backbone.name={tmp_path / 'backbone'}",
        "resources.max_concurrent=2",
    ]
    wider = [
        "search.trials=5",
        "space.cls.init=[random, pretrained]",
        "space.domains.orth_weight={low: 0.01, high: 1e4, log: true}",
    ]
    record = run_here(study, tmp_path / "out", *moved, *wider)
    assert story(record)[: len(before)] == before and len(record.trials) == len(before) + 2
    assert any("given 2 verdicts" in text for text in cautions(record))
    record = run_here(tmp_path / "out", tmp_path / "out", "confirm.finalists=1")
    assert record.trials[-1].kind == "confirm" and len(record.manifest.verdicts) == 3
    assert len(run_here(tmp_path / "out", tmp_path / "out").manifest.verdicts) == 3


@pytest.mark.slow
def test_a_change_that_spoils_old_scores_is_refused_with_the_difference(toys, tmp_path):
    study = write_study(tmp_path / "s.yaml", toys, {"search.trials": 1})
    run_here(study, tmp_path / "out")
    for override, message in [
        ("trial.train.epochs=4", "trial.train.epochs: 3 → 4"),
        ("evaluation.seed=1", "evaluation.seed: 0 → 1"),
        ("targets.far.role=both", "targets.far.role: split → both"),
        ("targets.far=null", "targets.far: 48 images"),
        (f"source={write_dataset(tmp_path / 'other', classes=6, per_class=8)}", "source: 48 images"),
        (f"trial.backbone.name={write_backbone(tmp_path / 'vit', seed=1)}", "trial.backbone"),
    ]:
        with pytest.raises(InputError, match=message):
            run_here(study, tmp_path / "out", override)


@pytest.mark.slow
def test_nan_and_bugs_fail_their_trial_and_the_search_goes_on(toys, tmp_path):
    study = write_study(
        tmp_path / "s.yaml", toys, faulty("none"), space={"losses.test.options.fault": ["nan", "bug", "none"]}
    )
    record = run_here(study, tmp_path / "out", "search.sampler=grid")
    nan, bug, sound = record.trials[3:]
    assert (nan.state, bug.state, sound.state) == ("failed", "failed", "complete")
    assert nan.score is None and "NaN" in nan.error and "a bug in the term" in bug.error
    assert "terms.py" in cli("status", tmp_path / "out").out


def test_trials_that_need_a_failed_baseline_fail_with_its_reason(toys, tmp_path):
    study = write_study(tmp_path / "s.yaml", toys, {"trial.train.lr": 1e30}, space={"domains.count": [2]})
    with pytest.raises(search.StudyFailed, match=r"baseline, trial 0, which did not finish: .*NaN"):
        run_here(study, tmp_path / "out", "search.trials=1")


@pytest.mark.slow
def test_a_model_study_trains_nothing_and_keeps_the_models_token(toys, searched, tmp_path):
    trial = ranking.ranked(ranking.trials_of_kind(searched, "search"))[0]
    search.export(searched.folder, tmp_path / "model", trial=trial.number)
    data = [
        f"model={tmp_path / 'model'}",
        f"targets={{near: {toys.near}, far: {toys.far}}}",
        "trial.train.precision=fp32",
    ]
    evaluation = ["evaluation.way=3", "evaluation.shots=[1, 2]", "evaluation.queries=3", "evaluation.episodes=60"]
    record = run_here(
        "adapt", tmp_path / "out", *data, *evaluation, "confirm.finalists=1", "tune.features.blocks=[all]"
    )
    stock, *others = ranking.trials_of_kind(record, "control")
    assert (stock.score, [each.name for each in [stock, *others]]) == (trial.score, ["export", "prototypes", "tuned"])
    assert len(ranking.trials_of_kind(record, "search")) == 3 and not record.trainings
    passes = {(each.params["features.views"], each.images // 59) for each in ranking.trials_of_kind(record, "search")}
    assert {("one", 1), ("flip", 2)} <= passes  # of the selection images
    search.export(tmp_path / "out", tmp_path / "adapted")
    again = cli(
        "evaluate", tmp_path / "adapted", "--data", toys.near, "--data", toys.far, "--part", "select", "--json"
    ).json()
    assert again["accuracy"] == pytest.approx(kind_of(record).best_trial().score)


@pytest.mark.parametrize("command", [["search"], ["train"], ["train", "--test"]])
@pytest.mark.parametrize("given", [None, 224])
def test_a_model_keeps_its_image_size_unless_the_study_gives_one(toys, searched, tmp_path, command, given):
    search.export(searched.folder, tmp_path / "model")
    trial = {"backbone": {"image_size": given}} if given else None
    study = write_study(tmp_path / "s.yaml", toys, source=None, model=str(tmp_path / "model"), trial=trial, space=None)
    plan = cli(*command, study, "--out", tmp_path / "out", "--dry-run", "--json").json()
    assert plan["study"]["trial"]["backbone"]["image_size"] == (
        given or searched.manifest.study.trial.backbone.image_size
    )


@pytest.mark.slow
def test_trials_that_may_train_a_token_all_meet_the_same_few_episodes(toys, tmp_path):
    study = write_study(
        tmp_path / "s.yaml", toys, {"trial.adapt.steps": 2}, space={"adapt.method": ["finetune", "transductive"]}
    )
    record = run_here(study, tmp_path / "out")
    assert {
        len(np.load(record.file(trial.results["select"].outcomes))["target0_shot1"])
        for trial in ranking.ranked(record.trials)
    } == {4}


@pytest.mark.slow
def test_a_study_whose_first_trials_all_fail_stops_and_resumes_once_mended(toys, tmp_path):
    changes = faulty("until fixed", tmp_path / "fixed") | {"search.trials": 12, "trial.train.epochs": 1}
    study, out = write_study(tmp_path / "study.yaml", toys, changes), tmp_path / "out"
    with pytest.raises(search.StudyFailed, match=r"5 failed.*not fixed yet"):
        run_here(study, out)
    assert search.status(out)["state"] == "failed"
    assert "not fixed yet" in cli("train", study, "--out", tmp_path / "single", status=1).err
    (tmp_path / "fixed").touch()
    assert [trial.state for trial in run_here(study, out).trials] == ["complete"] * 15


@pytest.mark.slow
def test_the_time_budget_stops_cleanly(toys, tmp_path):
    study = write_study(tmp_path / "study.yaml", toys, {"search.time": "2s", "trial.train.epochs": 10_000})
    ended = cli("train", study, "--out", tmp_path / "out", "--json")
    assert "has run for search.time" in ended.err and ended.json()["state"] == "interrupted"
    assert "RUNNING" not in {run.info.status for run in mlflow_runs(tmp_path / "out")[2]}
