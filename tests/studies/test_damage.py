"""Each kind of file in a study is deleted, emptied and cut. Commands give the right result, or name the file."""

import re
import shutil
from contextlib import suppress

import numpy as np
import pytest
from safetensors.numpy import load_file

import search
from cdcls import InputError
from search.kinds import kind_of
from search.record import Record
from search.record.folder import read_arrays, target_path, training_path
from search.report.page import write_report
from tests.stand_in import favouring
from tests.toys import run_here, write_study

DAMAGES = {
    "deleted": lambda path: path.unlink(),
    "emptied": lambda path: path.write_bytes(b""),
    "cut": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
}


def subject(record):
    """The winner, or the trial that was interrupted."""
    return next((trial for trial in record.trials if trial.curve and trial.unfinished), kind_of(record).best_trial())


FILES = {
    "head": lambda record: record.folder / "study.json",
    "first trial": lambda record: record.folder / "trials/0000.json",
    "last trial": lambda record: max(record.folder.glob("trials/*.json")),
    "training": lambda record: training_path(record.folder, subject(record).training),
    "weights": lambda record: record.file(record.training_of(subject(record)).weights),
    "optimiser": lambda record: record.file(record.training_of(subject(record)).optimizer),
    "baseline's weights": lambda record: record.weights_of(record.trials[0]),
    "outcomes": lambda record: record.file([*kind_of(record).best_trial().results.values()][-1].outcomes),
    "backbone": lambda record: next(record.folder.glob("backbones/*")),
    "split": lambda record: target_path(record.folder, record.manifest, "near"),
}


@pytest.fixture(scope="module", autouse=True)
def winner():
    with favouring(count=2):
        yield


@pytest.fixture(scope="module")
def studies(toys, tmp_path_factory, winner):
    root = tmp_path_factory.mktemp("damage")
    changes = {"search.trials": 1, "search.early_stopping": "none", "trial.train.epochs": 2, "evaluation.shots": [1]}
    study = write_study(
        root / "study.yaml", toys, changes, space={"domains.count": [2]}, targets={"near": str(toys.near)}
    )
    finished, interrupted = run_here(study, root / "finished"), run_here(study, root / "interrupted", reports=8)
    assert subject(finished).number == subject(interrupted).number == 3 and len(subject(interrupted).curve) == 1
    return study, {"finished": finished, "interrupted": interrupted}


def outcome(record):
    best, verdict = kind_of(record).best_trial(), kind_of(record).current_verdict()
    differences = {(each.against, each.target): (each.low, each.high) for each in verdict.comparisons}
    return record.manifest.state, best.settings, best.score, best.results["test"].score, differences


def status_of(folder):
    return search.status(folder) | {"next": None}  # the next commands name the folder


def exported(folder, out):
    return load_file(next(search.export(folder, out).glob("*.safetensors")))


def right_or_named(action, right, path):
    try:
        np.testing.assert_equal(action(), right)
    except InputError as error:
        assert path.name in str(error)


@pytest.mark.slow
@pytest.mark.parametrize("kind", FILES)
@pytest.mark.parametrize("state", ["finished", "interrupted"])
def test_a_damaged_file_is_made_again_or_named(studies, tmp_path, state, kind):
    study, records = studies
    sound, finished = records[state], records["finished"]
    status, weights = status_of(sound.folder), exported(sound.folder, tmp_path / "model")
    kept = {path.read_bytes() for path in finished.folder.glob("attempts/*/weights-*")}
    for name in ("deleted", "emptied" if state == "finished" else "cut"):
        out = shutil.copytree(sound.folder, tmp_path / name)
        DAMAGES[name](path := FILES[kind](Record.open(out)))
        intact = [each for each in out.glob("attempts/*/weights-*") if each != path and each.read_bytes() in kept]

        right_or_named(lambda out=out: status_of(out), status, path)
        right_or_named(lambda out=out: exported(out, f"{out}-model"), weights, path)
        right_or_named(lambda out=out: outcome(run_here(study, out)), outcome(finished), path)
        assert all(each.exists() for each in intact)
        if kind != "head":
            record = Record.open(out)
            assert outcome(record) == outcome(finished)
            np.testing.assert_equal(*(load_file(each.weights_of(subject(each))) for each in (record, finished)))


@pytest.mark.slow
@pytest.mark.parametrize("state", ["finished", "interrupted"])
def test_the_report_needs_the_head_and_the_trials_alone(studies, tmp_path, state):
    """So for every other damaged file it is right, and for those it opens the record as `status` does."""
    out = shutil.copytree(studies[1][state].folder, tmp_path / "out")
    for folder in ("trainings", "attempts", "backbones", "targets"):
        shutil.rmtree(out / folder)
    assert re.search(r"(?s)Best model</h2>.{1,20}trial 3|Best so far", write_report(Record.open(out)).read_text())


def test_a_training_whose_record_is_missing_is_not_trained_again(studies, tmp_path):
    study, records = studies
    out = shutil.copytree(records["finished"].folder, tmp_path / "out")
    shutil.rmtree(out / "trainings")
    (out / "driver.lock").unlink()
    record = run_here(study, out)
    assert [trial.images for trial in record.trials] == [trial.images for trial in records["finished"].trials]
    assert record.weights_of(subject(record))


@pytest.mark.slow
def test_a_copy_that_was_made_while_the_study_ran_resumes(studies, tmp_path):
    """Each folder is copied at another moment, in each order that puts one of them last."""
    study, records = studies
    for early, late in [("interrupted", "finished"), ("finished", "interrupted")]:
        for name in ("study.json", "trials", "trainings", "attempts"):
            out = shutil.copytree(records[early].folder, tmp_path / f"{early} {name}")
            with suppress(NotADirectoryError):
                shutil.rmtree(out / name)
            (shutil.copy if name == "study.json" else shutil.copytree)(records[late].folder / name, out / name)
            assert outcome(run_here(study, out)) == outcome(records["finished"])


def test_damaged_arrays_are_named(tmp_path):
    (path := tmp_path / "outcomes.npz").write_text("not an archive")
    with pytest.raises(InputError, match=r"outcomes\.npz is missing or damaged"):
        read_arrays(path)
