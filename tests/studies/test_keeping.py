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
from search.runner import worker as runner
from tests.stand_in import favouring
from tests.toys import faulty, launch_here, run_here, write_study


@pytest.fixture
def slow_disk(monkeypatch):
    """A checkpoint of any size is written meanwhile, and only after the next step or, if none comes, a while."""
    stepped, step, start = threading.Event(), Trainer.step, runner.Checkpoints.start
    overlaps = []

    def late_write(path, tensors):
        if path.name.startswith("weights"):
            overlaps.append(stepped.wait(1))
        write_tensors(path, tensors)

    def start_anew(*arguments, **options):
        stepped.clear()
        return start(*arguments, **options)

    def noted_step(*arguments):
        try:
            return step(*arguments)
        finally:
            stepped.set()

    monkeypatch.setattr(runner, "LARGE", 0)
    monkeypatch.setattr(runner, "write_tensors", late_write)
    monkeypatch.setattr(runner.Checkpoints, "start", start_anew)
    monkeypatch.setattr(Trainer, "step", noted_step)
    return overlaps


def files_at_each_report(study, out):
    coordinator, worker = launch_here(study, out)
    return [
        [load_file(out / name) for name in (report.weights, report.optimizer)]
        if report.event == "trained"
        else report.event
        for report in worker.run(coordinator.next_job())
    ]


@pytest.mark.slow
def test_a_checkpoint_that_is_written_meanwhile_is_whole_and_of_its_own_epoch(toys, tmp_path, request):
    study = write_study(tmp_path / "s.yaml", toys, {"search.score_every": 2, "search.early_stopping": "none"})
    plain = files_at_each_report(study, tmp_path / "plain")
    overlaps = request.getfixturevalue("slow_disk")
    np.testing.assert_equal(files_at_each_report(study, tmp_path / "meanwhile"), plain)
    assert overlaps == [True, False, False] and plain[2::2] == ["scored", "evaluated"]


def test_a_fault_in_the_next_epoch_does_not_lose_the_one_being_written(toys, tmp_path, slow_disk):
    study = write_study(tmp_path / "s.yaml", toys, faulty("ecc", tmp_path / "marker"))
    with pytest.raises(OSError, match="The GPU failed"):
        run_here(study, tmp_path / "out", kind="train")
    assert search.status(tmp_path / "out")["trials"][0]["epochs"] == 1 and slow_disk == [True]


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
