"""Ordinary bad luck gives no wrong verdict, and leaves no study lost or stuck."""

import threading

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import search
from cdcls import InputError
from cdcls.model import ClsViT
from search.kinds import kind_of
from search.launch import driver
from search.launch.requested_study import requested_study
from search.record import Record, is_study
from search.results.cautions import cautions
from search.schedule import watchdog
from search.schedule.coordinator import MOST_LOSSES
from tests.stand_in import scoring
from tests.toys import TUNE, cli, faulty, launch_here, run_here, wait_for, write_study

GRID = {"search.sampler": "grid", "search.early_stopping": "none"}
FAULT = "losses.test.options.fault"


@pytest.mark.parametrize("failed", [[1000], [1000, 1001, 1002]])
def test_a_finalist_is_judged_by_the_seeds_that_completed(toys, tmp_path, failed):
    def score(job):
        if job.settings.cls.block == 1:
            return 50
        return None if job.settings.train.seed in failed else 70

    with scoring(score):
        study = write_study(tmp_path / "s.yaml", toys, {"confirm.finalists": 1}, space={"cls.block": [2]})
        record = run_here(study, tmp_path / "out")
    text = " ".join([search.status(record.folder)["answer"], *cautions(record)])
    assert f"trial-3 is judged without {len(failed)} of its 3 seeds" in text
    if len(failed) == 1:
        assert [(seed.of, seed.settings.train.seed) for seed in kind_of(record).best_seeds()] == [(3, 1001), (3, 1002)]
    else:
        assert "no searched finalist completed a confirmation" in text


@scoring(lambda job: 50)
def test_an_arms_name_keeps_its_meaning_while_the_arm_is_out(toys, tmp_path):
    arms = {"clustering baseline": {"domains.count": 2}, "late": {"cls.block": 2}, "x": {"cls.block": 3}}
    study, out = write_study(tmp_path / "s.yaml", toys, {"trial.train.epochs": 1}, arms=arms, seeds=1), tmp_path / "out"
    assert [len(seeds) for seeds in kind_of(run_here(study, out)).candidates().values()] == [1, 1, 1]
    run_here(study, out, "arms.late=null")
    with pytest.raises(InputError, match=r"arms\[late\].cls.block: 2 → 3"):
        run_here(study, out, "arms.late={cls.block: 3}")
    assert len(run_here(study, out).trials) == 4


@scoring(lambda job: 50)
def test_a_fixed_setting_that_becomes_an_axis_keeps_its_value(toys, tmp_path):
    study = write_study(tmp_path / "s.yaml", toys, GRID | {"search.trials": 1}, space={"domains.count": [2]})
    run_here(study, out := tmp_path / "out")
    record = run_here(study, out, "space.train.epochs=[1,2]", "search.trials=3")
    assert [trial.settings.train.epochs for trial in record.trials] == [3, 3, 0, 3, 1, 2]
    with pytest.raises(InputError, match=r"trial.train.epochs: searched → 3, but these trials have another: 4, 5"):
        run_here(study, out)


@scoring(lambda job: 50 + job.trial)
def test_a_narrowed_space_drops_the_unfinished_and_names_a_winner_outside_it(toys, tmp_path):
    space = {"train.lr": {"low": 1e-3, "high": 1e-2}}
    study, out = (
        write_study(tmp_path / "s.yaml", toys, {"search.trials": 2, "search.start": "uniform"}, space=space),
        tmp_path / "out",
    )
    record = run_here(study, out, "search.early_stopping=none", reports=15)
    assert [trial.state for trial in record.trials[3:]] == ["complete", "interrupted"]
    record = run_here(study, out, narrowed := "space.train.lr={low: 1e-5, high: 1e-4}")
    assert (record.manifest.state, record.trials[4].state) == ("finished", "dropped")

    assert "is no longer in `space`" in " ".join(cautions(record)) and "edge" not in " ".join(cautions(record))
    assert run_here(study, out, narrowed).trials[4].state == "dropped"
    assert not run_here(study, out).trials[4].error


def test_untrained_trials_differ_by_their_precision(toys, tmp_path):
    arms = {"fp32": {}, "bf16": {"train.precision": "bf16"}}
    study = write_study(tmp_path / "s.yaml", toys, {"trial.train.epochs": 0}, arms=arms, seeds=1)
    one, other = run_here(study, tmp_path / "out").trials
    assert one.identity != other.identity and one.images == other.images > 0


@pytest.mark.slow
def test_a_users_errors_and_exits_fail_their_trial_alone(toys, tmp_path):
    space = {FAULT: ["no file", "exit", "assert", "none"]}
    study = write_study(tmp_path / "s.yaml", toys, faulty("exit") | GRID | {"trial.train.epochs": 1}, space=space)
    record = run_here(study, tmp_path / "out")
    kinds = [trial.error and trial.error.partition(":")[0] for trial in record.trials[3:]]
    assert (record.manifest.state, kinds) == ("finished", ["FileNotFoundError", "SystemExit", "RuntimeError", None])
    with pytest.raises(search.StudyFailed, match=r"SystemExit.*terms.py"):
        run_here(study, tmp_path / "single", kind="train")


def test_a_gpu_error_keeps_the_checkpoint(toys, tmp_path):
    study = write_study(tmp_path / "s.yaml", toys, faulty("ecc", tmp_path / "marker"))
    with pytest.raises(OSError, match=r"The GPU failed.*ECC"):
        run_here(study, tmp_path / "out", kind="train")
    (before,) = Record.open(tmp_path / "out").trials
    (after,) = run_here(study, tmp_path / "out", kind="train").trials
    assert (before.state, after.state, after.curve[:1]) == ("interrupted", "complete", before.curve)


@pytest.mark.parametrize("error", [None, OSError("The GPU failed")])
def test_workers_that_keep_dying_fail_the_trial_and_broken_machines_stop_the_study(toys, tmp_path, error):
    coordinator, _ = launch_here(write_study(tmp_path / "s.yaml", toys), tmp_path / "out")
    for _ in range(MOST_LOSSES - 1):
        coordinator.handle_lost_worker(coordinator.next_job().trial, error)
    assert coordinator.next_job().trial == 0
    if error:
        with pytest.raises(search.StudyFailed, match="5 workers in a row: The GPU failed"):
            coordinator.handle_lost_worker(0, error)
    else:
        coordinator.handle_lost_worker(0, error)
    assert coordinator.record.trials[0].state == ("running" if error else "failed")


def test_failures_in_a_row_stop_a_study_at_any_point_but_not_for_good(toys, tmp_path):
    changes = {"search.trials": 10, "trial.train.epochs": 1, "search.start": "uniform"}
    study = write_study(tmp_path / "s.yaml", toys, changes, space={"train.lr": {"low": 1e-4, "high": 1e-2}})
    with scoring(lambda job: None if 5 <= job.trial < 11 else 50):
        with pytest.raises(search.StudyFailed, match="5 failed trials in a row"):
            run_here(study, tmp_path / "out")
        assert len(Record.open(tmp_path / "out").trials) == 10
        assert [trial.state for trial in run_here(study, tmp_path / "out").trials[10:]] == ["failed", *["complete"] * 2]


def test_a_failed_test_is_tried_again(toys, tmp_path):
    study, out = write_study(tmp_path / "s.yaml", toys, {"search.trials": 0}, space={}), tmp_path / "out"
    with scoring(lambda job: None if (job.part, job.trial) == ("test", 1) else 50):
        assert "again to retry it" in " ".join(cautions(run_here(study, out)))
    with scoring(lambda job: 50):
        record = run_here(study, out)
    (verdict,) = record.manifest.verdicts
    assert {each.against for each in verdict.comparisons} == {"paper", "untrained"}
    assert "retry it" not in " ".join(cautions(record))


@pytest.mark.slow
@pytest.mark.parametrize("place", ["optimiser", "evaluation", "finetuning"])
def test_memory_that_runs_out_anywhere_costs_no_result(toys, tmp_path, monkeypatch, place):
    changes = {"trial.train.epochs": 2, "evaluation.finetune_episodes": 2} | (
        {"trial.adapt.method": "finetune", "trial.adapt.steps": 2} if place == "finetuning" else {}
    )
    study = write_study(tmp_path / "s.yaml", toys, changes)
    whole = run_here(study, tmp_path / "whole", kind="train")
    step, after_join, steps = torch.optim.AdamW.step, ClsViT.after_join, []

    def step_once_short(optimizer):
        steps.append(step(optimizer))
        if len(steps) == 5:
            raise torch.OutOfMemoryError("CUDA out of memory")

    def after_join_of_few(model, x, *arguments, **options):
        if not model.training and len(x) > 9 and torch.is_grad_enabled() == (place == "finetuning"):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return after_join(model, x, *arguments, **options)

    if place == "optimiser":
        monkeypatch.setattr(torch.optim.AdamW, "step", step_once_short)
    else:
        monkeypatch.setattr(ClsViT, "after_join", after_join_of_few)
    record = run_here(study, tmp_path / "out", kind="train")
    assert len(record.trials[0].nodes) > 1 and record.trials[0].score == pytest.approx(whole.trials[0].score, abs=0.1)
    ours, theirs = (load_file(each.weights_of(each.trials[0])) for each in (record, whole))
    np.testing.assert_allclose(ours["classifier"], theirs["classifier"], atol=1e-5)


def hanging(toys, tmp_path):
    changes = faulty("none") | GRID | {"trial.train.epochs": 2}
    return write_study(tmp_path / "s.yaml", toys, changes, space={FAULT: ["hang", "none"]}), tmp_path / "out"


@pytest.mark.slow
def test_a_hanging_trial_is_warned_of_and_dropped_while_the_study_runs(toys, tmp_path, monkeypatch):
    study, out = hanging(toys, tmp_path)
    warnings = []
    monkeypatch.setattr(watchdog, "_LEAST_SILENCE", 0)
    monkeypatch.setattr(watchdog, "_TIMES_THE_USUAL", 1)
    monkeypatch.setattr(watchdog.log, "warning", lambda text, *values: warnings.append(text % values))

    def drop_once_warned():
        wait_for(lambda: any(f"cdcls drop {out} --trial 3" in text for text in warnings))
        cli("drop", out, "--trial", 3)

    threading.Thread(target=drop_once_warned, daemon=True).start()
    record = run_here(study, out)
    assert (record.manifest.state, [trial.state for trial in record.trials[3:]]) == (
        "finished",
        ["dropped", "complete"],
    )
    assert "is complete" in cli("drop", out, "--trial", 4, status=2).err


@pytest.mark.slow
def test_a_hanging_trial_is_dropped_between_launches(toys, tmp_path):
    study, out = hanging(toys, tmp_path)
    assert run_here(study, out, reports=7).trials[3].state == "interrupted"
    cli("drop", out, "--trial", 3)
    assert "Trial 3 dropped by `cdcls drop`." in cautions(run_here(study, out))


@pytest.mark.slow
def test_a_trial_that_works_for_too_long_fails(toys, tmp_path):
    study, out = hanging(toys, tmp_path)
    with pytest.raises(search.StudyFailed, match=r"search\.trial_time \(1 s\)"):
        run_here(study, out, f"trial.{FAULT}=hang", "search.trial_time=1s", kind="train")


def test_tuning_needs_selection_images(toys, tmp_path):
    targets = {"near": {"path": str(toys.near), "role": "test"}}
    study = write_study(tmp_path / "s.yaml", toys, arms={"a": {}, "b": {"cls.block": 2}}, targets=targets, tune=TUNE)
    with pytest.raises(InputError, match="tune chooses on selection images"):
        run_here(study, tmp_path / "out")


@pytest.mark.slow
def test_huge_values_are_handled_or_refused(toys, tmp_path):
    study = write_study(tmp_path / "s.yaml", toys)
    endless = run_here(study, tmp_path / "out", "trial.train.epochs=1e9", "search.score_every=1", reports=3)
    assert len(endless.trials[0].curve) == 2 and endless.trials[0].curve[0].score
    with pytest.raises(InputError, match="20,000 choices"):
        requested_study(str(study), tmp_path / "new", [f"space.train.seed={list(range(20_000))}"])
    study.write_text(f"description: a{' ' * 300_000}b\n{study.read_text()}")
    large = requested_study(str(study), tmp_path / "new", ["trial.backbone.image_size=2048"])
    assert driver.dry_run(large, tmp_path / "new")["speed"]["embedded"] < 1
    assert not is_study(tmp_path / "new")


@scoring(lambda job: 50)
def test_a_trial_that_waits_for_a_lost_baseline_gets_the_new_one(toys, tmp_path):
    study, out = write_study(tmp_path / "s.yaml", toys, space={"domains.count": [2]}), tmp_path / "out"
    list(iter(launch_here(study, out)[0].next_job, None))
    (out / "trials/0000.json").unlink()
    record = run_here(study, out)
    assert (record.trials[3].state, record.trials[record.trials[3].clusters_from].name) == ("complete", "baseline")


@scoring(lambda job: 50)
def test_a_model_study_resumes_at_the_models_own_size(toys, tmp_path):
    ready = {"source": None, "model": str(toys.backbone), "trial": None}
    study = write_study(tmp_path / "s.yaml", toys, space={"adapt.normalize": ["center"]}, **ready)
    assert [run_here(study, tmp_path / "out").manifest.study.trial.backbone.image_size for _ in range(2)] == [16, 16]
