"""A user's methods, loss terms and heads in a study."""

import shutil
import sys

import pytest

import search
from cdcls import InputError
from search.kinds.requests import controls
from search.record import ranking
from search.results.cautions import cautions
from search.study import load_study
from tests.toys import PROBE, ROOT, cli, launch_here, run_here, write_study

METHOD = """
import cdcls
from my_constants import FACTOR

class Dim(cdcls.Method):
    def __init__(self, strength=0.5):
        super().__init__()
        self.strength = strength

    def tokens(self, x):
        return x * (1 - FACTOR * self.strength)
"""


@pytest.fixture
def study(toys, tmp_path, monkeypatch):
    """With a method beside it, whose option it searches without declaring it."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my_method.py").write_text(METHOD)
    (tmp_path / "my_constants.py").write_text("FACTOR = 1")
    changes = {"trial.methods.dim.class": "my_method:Dim", "trial.train.epochs": 1, "search.trials": 1}
    yield write_study(tmp_path / "study.yaml", toys, changes, space={"methods.dim.options.strength": [0.1, 0.2, 0.3]})
    for name in ("my_method", "my_constants"):
        sys.modules.pop(name, None)


def exported_score(toys, record, trial, folder):
    search.export(record.folder, folder, trial=trial.number)
    return cli("evaluate", folder, "--data", toys.near, "--data", toys.far, "--part", "select", "--json").json()[
        "accuracy"
    ]


@pytest.mark.slow
def test_a_resume_after_the_code_changed_is_refused_until_it_is_accepted(study, tmp_path):
    run_here(study, out := tmp_path / "out")
    (tmp_path / "my_method.py").write_text(f"# A comment changes nothing.\n{METHOD}")
    assert not any("code" in text for text in cautions(run_here(study, out, "search.trials=2")))

    (tmp_path / "my_constants.py").write_text("FACTOR = 2")
    refused = cli("search", study, "--out", out, status=2).err
    assert "my_constants changed" in refused and "--accept-code" in refused
    run_here(study, out, "search.trials=3", accept_code=True)
    record = run_here(study, out, "search.trials=3")
    assert len({trial.training for trial in ranking.trials_of_kind(record, "search")}) == 3
    assert any("Your code changed while the study ran (my_constants)" in text for text in cautions(record))


@pytest.mark.slow
def test_code_that_no_trial_has_run_may_change_but_not_during_a_launch(study, tmp_path):
    coordinator, worker = launch_here(study, tmp_path / "out")
    (tmp_path / "my_constants.py").write_text("FACTOR = 2")
    with pytest.raises(InputError, match="my_method:Dim on this node differs"):
        worker.check_code(coordinator.manifest.study.trial.own_code())
    assert not run_here(study, tmp_path / "out").manifest.accepted_changes


@pytest.mark.slow
def test_a_change_of_our_arithmetic_is_a_caution(study, tmp_path, monkeypatch):
    run_here(study, out := tmp_path / "out")
    monkeypatch.setattr("search.launch.opening.ARITHMETIC_VERSION", 1000)
    assert not any("was upgraded" in text for text in cautions(run_here(study, out)))  # there was nothing to do
    assert any("was upgraded" in text for text in cautions(run_here(study, out, "search.trials=2")))


def test_no_method_leaks_into_the_controls(study):
    fixed = ["trial.attention.drop=0.5", "trial.registers.count=2", "trial.train.label_smoothing=0.1"]
    for settings in controls(load_study(str(study), fixed)).values():
        assert (settings.attention.drop, settings.registers.count, settings.methods) == (0, 0, {})
        assert settings.train.label_smoothing == 0.1


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("trial.methods.dim.class=my_method:Dimm", "methods.dim.class: my_method:Dimm cannot be imported"),
        ("trial.methods.dim.class=os:system", "not a subclass of cdcls.Method"),
        ("trial.methods.dim.options.strenght=1", "unexpected keyword argument 'strenght'"),
        ("space.methods.dim.options.strength={low: 0, high: 1}", "a value under `trial` too"),
        ("trial.adapt.method=prototype", "Did you mean 'prototypes'"),
        ("trial.adapt.method=my_method:Dim", "not a subclass of cdcls.Head"),
        ("trial.adapt.method=cdcls:Head", "abstract method"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(study, tmp_path, override, message):
    assert message in cli("search", study, "--out", tmp_path / "out", "--set", override, status=2).err
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_with_any_method_the_export_reproduces_the_score(toys, tmp_path):
    arms = {
        "none": PROBE | {"methods.probe.enabled": False},
        "smoothed": {"train.label_smoothing": 0.3},
        "attention": {"attention.drop": 0.8},
        "registers": {"registers.count": 4, "registers.replace": 0.5},
        "own": PROBE,
    }
    changes = {"imports": [str(ROOT)], "trial.train.epochs": 2, "search.score_every": 1}
    record = run_here(write_study(tmp_path / "s.yaml", toys, changes, arms=arms, seeds=1), tmp_path / "out")
    assert len(record.trainings) == len({trial.curve[-1].losses["total"] for trial in record.trials}) == len(arms)
    for trial in record.trials:
        assert exported_score(toys, record, trial, tmp_path / trial.name) == pytest.approx(trial.score, abs=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["patch_dropout", "neighbours"])
def test_the_examples_run(toys, tmp_path, name):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    toy = [f"targets={{near: {toys.near}, far: {toys.far}}}", "trial.backbone.image_size=16", "search.trials=2"]
    toy += ["evaluation={way: 3, shots: [2], queries: 2, episodes: 20}", "confirm.finalists=0"]
    if name == "neighbours":
        toy += [f"model={toys.backbone}"]
    else:
        toy += [f"source={toys.source}", f"trial.backbone.name={toys.backbone}", "trial.train.epochs=1", "keep=all"]
    record = run_here(tmp_path / "examples" / f"{name}.yaml", tmp_path / "out", *toy)
    trials = ranking.trials_of_kind(record, "search")
    assert [trial.state for trial in trials] == ["complete"] * 2 and list(record.manifest.code.popitem()[1]) == [name]
    assert exported_score(toys, record, trials[0], tmp_path / "model") == pytest.approx(trials[0].score, abs=1e-9)
    assert trials[0].score > 50


@pytest.mark.slow
@pytest.mark.parametrize("where", ["imports", "PYTHONPATH"])
def test_a_change_to_a_helper_in_another_folder_is_seen(study, tmp_path, where):
    (lib := tmp_path / "lib").mkdir()
    (tmp_path / "my_constants.py").rename(lib / "my_constants.py")
    overrides = [f"imports=[{tmp_path}, {lib}]"] if where == "imports" else []
    if where == "PYTHONPATH":
        sys.path.append(str(lib))
    first = run_here(study, tmp_path / "first", *overrides)
    (lib / "my_constants.py").write_text("FACTOR = 3.0")
    for name in ("my_method", "my_constants"):
        del sys.modules[name]
    with pytest.raises(InputError, match="my_constants changed"):
        run_here(study, first.folder, *overrides)
    fresh = run_here(study, tmp_path / "fresh", *overrides)
    reusing = run_here(study, tmp_path / "reusing", *overrides, reuse=[first.folder])
    losses = [each.training_of(each.trials[-1]).curve[0].losses for each in (first, fresh, reusing)]
    assert losses[0] != losses[1] == losses[2]


@pytest.mark.parametrize("hook", ["images", "tokens", "attention", "output", "loss"])
@pytest.mark.parametrize(
    ("fault", "message"), [("narrow", "a tensor of shape"), ("array", "an object of type ndarray"), ("nan", "NaN")]
)
def test_a_hook_that_returns_the_wrong_thing_is_named(toys, tmp_path, hook, fault, message):
    method = {"class": "tests.terms:Wrong", "options": {"hook": hook, "fault": fault}}
    study = write_study(tmp_path / "s.yaml", toys, {"trial.methods.mine": method, "trial.domains.count": 0}, space={})
    with pytest.raises(search.StudyFailed, match=rf"methods\.mine: {hook}.* returned {message}"):
        run_here(study, tmp_path / "out", kind="train")


@pytest.mark.parametrize(("fault", "message"), [("narrow", r"a tensor of shape \(60, 9, 2\)"), ("nan", "NaN")])
def test_a_head_that_returns_the_wrong_thing_gets_no_score(toys, tmp_path, fault, message):
    head = {"method": "tests.terms:WrongHead", "options": {"fault": fault}}
    study = write_study(tmp_path / "s.yaml", toys, {"trial.adapt": head, "trial.train.epochs": 0})
    with pytest.raises(search.StudyFailed, match=f"tests.terms:WrongHead: logits returned {message}"):
        run_here(study, tmp_path / "out", kind="train")
