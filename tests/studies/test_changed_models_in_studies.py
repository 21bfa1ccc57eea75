"""Studies whose methods change the model: what is scored is what is exported, and nothing is dropped in silence."""

from unittest.mock import patch

import pytest

import search
from cdcls.model import load_model
from cdcls.model.backbone import Architecture
from search.study import load_study
from tests.toys import ROOT, TUNE, cli, run_here, write_backbone, write_study

OWN = {"imports": [str(ROOT)], "trial.train.epochs": 2}


def score_of(toys, model, *options):
    data = ["--data", toys.near, "--data", toys.far, "--part", "select", "--json"]
    return cli("evaluate", model, *data, *options).json()["accuracy"]


@pytest.mark.slow
def test_a_search_over_what_learns_exports_each_trials_score(toys, tmp_path):
    changes = OWN | {"trial.methods.gain.class": "tests.terms:Gain", "trial.train.backbone_lr_scale": 20}
    changes |= {"search.sampler": "grid", "search.early_stopping": "none", "search.score_every": 1}
    space = {"train.parameters": ["norms", "lora"]}
    record = run_here(write_study(tmp_path / "study.yaml", toys, changes, space=space), tmp_path / "out")
    searched = [trial for trial in record.trials if trial.kind == "search"]
    assert len({trial.score for trial in searched}) == 2 and not record.manifest.dropped_at_evaluation
    for trial in searched:
        model = search.export(record.folder, tmp_path / trial.name, trial=trial.number)
        assert score_of(toys, model) == pytest.approx(trial.score)


@pytest.mark.parametrize(("name", "cautioned"), [("Dropped", True), ("DroppedOnPurpose", False)])
def test_parameters_that_evaluation_drops_get_a_caution(toys, tmp_path, name, cautioned):
    study = write_study(tmp_path / "study.yaml", toys, OWN | {"trial.methods.adapter.class": f"tests.terms:{name}"})
    run_here(study, tmp_path / "out", kind="train")
    cautions = search.status(tmp_path / "out")["cautions"]
    assert any(text.startswith("methods.adapter learns parameters") for text in cautions) == cautioned


@pytest.mark.parametrize("change", ["adapter", "activation", "epsilon", "forward", "hook"])
def test_a_model_that_cannot_be_folded_is_refused_before_any_training(toys, tmp_path, change):
    method = {"trial.methods.mine": {"class": "tests.terms:Surgery", "options": {"change": change}}}
    study = write_study(tmp_path / "study.yaml", toys, OWN | method)
    refusal = cli("search", study, "--out", tmp_path / "out", status=2).err
    assert "methods.mine: prepare" in refusal and "parametriz" in refusal and not (tmp_path / "out").exists()


def test_a_tuned_winner_goes_to_timm_with_what_that_costs(toys, tmp_path):
    tune = {"features.parts": TUNE["features.parts"]}
    study = write_study(tmp_path / "study.yaml", toys, {"trial.train.epochs": 0}, tune=tune)
    (trial,) = run_here(study, tmp_path / "out", kind="train").trials
    assert trial.settings.features.parts != ("cls",)
    plain = score_of(toys, search.export(tmp_path / "out", tmp_path / "whole"), "--parts", "cls")
    said = f"it then scores {plain:.2f} instead of {trial.score:.2f}"
    assert said in cli("export", tmp_path / "out", "--out", tmp_path / "timm", "--format", "timm").err
    assert said in (tmp_path / "timm/README.md").read_text().replace("\\", "")


def test_a_study_does_not_inherit_a_description():
    assert load_study("demo").description and not load_study({"extends": "demo"}).description
    assert load_study({"extends": "demo", "description": "Mine."}).description == "Mine."


@pytest.mark.parametrize("as_model", [True, False])
def test_a_study_goes_on_resampling_as_it_began(toys, tmp_path, as_model):
    folder, of_timm = write_backbone(tmp_path / "vit", "vit_small_patch14_reg4_dinov2"), Architecture.of_timm
    whole = {"source": None, "model": str(folder), "trial": {}, "space": {}} if as_model else {}
    study = write_study(
        tmp_path / "s.yaml", toys, {"trial.backbone.name": str(folder), "trial.train.epochs": 0}, **whole
    )
    with patch.object(Architecture, "of_timm", lambda *a, **k: of_timm(*a, **k).replace({"antialias": False})):
        began = run_here(study, tmp_path / "out", kind="train")  # as earlier releases read it
    assert run_here(study, tmp_path / "out", kind="train").manifest.backbones == began.manifest.backbones
    assert load_model(folder).backbone.digest not in began.manifest.backbones.values()
