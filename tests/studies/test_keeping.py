"""Which checkpoints are written, when they are reported, and which stay."""

import threading

import numpy as np
import pytest
from safetensors.numpy import load_file

import search
from cdcls import InputError
from cdcls.model import write_tensors
from cdcls.training import Trainer
from search.kinds import kind_of
from search.record import Record
from search.runner import checkpoints as runner
from search.schedule.coordinator import MOST_LOSSES
from tests.stand_in import favouring
from tests.toys import faulty, launch_here, run_here, write_study


def hold_writes(patch, epochs):
    """Each epoch is due a checkpoint that is written meanwhile, but none gets on before so many epochs have begun."""
    release, step = threading.Event(), Trainer.step

    def releasing_step(trainer, batch):
        if trainer.epoch == epochs:
            release.set()
        return step(trainer, batch)

    patch.setattr(runner, "SMALL", 0)
    patch.setattr(runner, "INTERVAL", 0)
    patch.setattr(runner, "write_tensors", lambda *given: release.wait(60) and write_tensors(*given))
    patch.setattr(Trainer, "step", releasing_step)


def checkpoints_by_epoch(study, out):
    coordinator, worker = launch_here(study, out)
    *epochs, _ = worker.run(coordinator.next_job())
    return {
        each.epoch: each.weights and [load_file(out / each.weights), load_file(out / each.optimizer)] for each in epochs
    }


def test_epochs_go_on_while_a_checkpoint_is_written_which_is_of_its_own_epoch(toys, tmp_path, monkeypatch):
    study = write_study(tmp_path / "s.yaml", toys, {"search.early_stopping": "none"})
    plain = checkpoints_by_epoch(study, tmp_path / "plain")
    hold_writes(monkeypatch, epochs=3)
    meanwhile = checkpoints_by_epoch(study, tmp_path / "meanwhile")
    np.testing.assert_equal(meanwhile, plain | {2: None})
    assert list(meanwhile) == [1, 2, 3]


def test_a_fault_in_the_next_epoch_does_not_lose_the_one_being_written(toys, tmp_path, monkeypatch):
    hold_writes(monkeypatch, epochs=2)
    study = write_study(tmp_path / "s.yaml", toys, faulty("ecc", tmp_path / "marker"))
    with pytest.raises(OSError, match="The GPU failed"):
        run_here(study, tmp_path / "out", kind="train")
    assert [training.epoch for training in Record.open(tmp_path / "out").trainings.values()] == [1]


def test_a_resume_repeats_the_epochs_since_the_last_checkpoint_and_gives_the_same(toys, tmp_path, monkeypatch, caplog):
    study = write_study(tmp_path / "s.yaml", toys, {"trial.train.epochs": 4, "search.score_every": 1})
    whole = run_here(study, tmp_path / "whole", kind="train")
    run_here(study, out := tmp_path / "out", kind="train", reports=1)
    monkeypatch.setattr(runner, "SMALL", 0)
    monkeypatch.setattr(runner, "INTERVAL", 1e9)
    killed = run_here(study, out, kind="train", reports=5)
    assert (len(killed.trials[0].curve), killed.training_of(killed.trials[0]).epoch) == (3, 1)

    resumed = run_here(study, out, kind="train")
    np.testing.assert_equal(*(load_file(each.weights_of(each.trials[0])) for each in (resumed, whole)))
    assert resumed.trials[0].scores == whole.trials[0].scores and "damaged" not in caplog.text


def test_a_trial_that_always_dies_before_its_checkpoint_is_given_up(toys, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "SMALL", 0)
    monkeypatch.setattr(runner, "INTERVAL", 1e9)
    coordinator, worker = launch_here(write_study(tmp_path / "s.yaml", toys), tmp_path / "out")
    for _ in range(MOST_LOSSES):
        coordinator.handle_report(0, next(worker.run(coordinator.next_job())))
        coordinator.handle_lost_worker(0, None)
    assert coordinator.record.trials[0].state == "failed"


@pytest.mark.slow
@favouring(count=2)
def test_keep_best_leaves_the_winner_alone_and_the_study_can_go_on(toys, tmp_path):
    changes = {"search.trials": 1, "trial.train.epochs": 1, "confirm.finalists": 1, "confirm.seeds": 2}
    study, out = write_study(tmp_path / "s.yaml", toys, changes, space={"domains.count": [2]}), tmp_path / "out"
    kept_all = run_here(study, out)
    record = run_here(study, out, "keep=best")
    assert list(out.glob("attempts/*/*.safetensors")) == [record.weights_of(kind_of(record).best_trial())]
    assert (record.trials, record.manifest.verdicts) == (kept_all.trials, kept_all.manifest.verdicts)
    search.export(out, tmp_path / "model")
    with pytest.raises(InputError, match=r"`keep: best` keeps only the best model's.*\n.*cdcls train"):
        search.export(out, tmp_path / "baseline", trial=0)

    record = run_here(study, out, "keep=best", "search.trials=2", "space.domains.count=[2, 3]")
    assert (
        record.manifest.state == "finished" and record.trials[-1].clusters and record.manifest.verdicts[-1].comparisons
    )
    assert len(list(out.glob("attempts/*/*.safetensors"))) == 1
