import json
import os
import shutil

import numpy as np
import pytest
import torch

import cdcls
import search
from cdcls.model import Export, load_model, write_timm
from cdcls.settings import TrialSettings
from search.kinds import kind_of
from tests.toys import cli, python_without, write_backbone

NO_SEARCH = ["ray", "optuna", "mlflow", "search"]


@pytest.mark.slow
def test_an_export_reproduces_its_scores_where_ray_is_not_installed(toys, searched, tmp_path):
    search.export(searched.folder, tmp_path / "model")
    shutil.copytree(toys.far, tmp_path / "moved")
    best, evaluate = (
        kind_of(searched).best_trial(),
        ["evaluate", tmp_path / "model", "--data", toys.near, "--data", tmp_path / "moved", "--json"],
    )
    code = f"sys.argv[1:] = {[*map(str, evaluate), '--part', 'select']}; import cdcls.__main__"
    assert json.loads(python_without(NO_SEARCH, code))["accuracy"] == pytest.approx(best.score, abs=1e-9)
    by_default = cli(*evaluate).json()
    assert (by_default["part"], by_default["accuracy"]) == ("test", pytest.approx(best.results["test"].score))
    assert cli(*evaluate, "--part", "all").json()["images"] == by_default["images"] + by_default["left_out"]
    assert f"{best.results['test'].accuracies['near'][1]:.2f}" in (tmp_path / "model" / "README.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format_name", "blocked", "code"),
    [
        (
            "timm",
            "cdcls",
            "import timm, torch; model = timm.create_model(f'local-dir:{folder}', pretrained=True); "
            "features = model.eval()(torch.tensor(images))",
        ),
        (
            "onnx",
            "cdcls",
            "import onnxruntime; session = onnxruntime.InferenceSession(f'{folder}/model.onnx'); "
            "(features,) = session.run(None, {'images': images})",
        ),
    ],
    ids=["timm", "onnx"],
)
def test_every_format_gives_the_same_features(toys, searched, tmp_path, format_name, blocked, code):
    late = next(trial for trial in searched.trials if searched.weights_of(trial) and trial.settings.cls.block > 1)
    search.export(searched.folder, tmp_path / "own", trial=1 if format_name == "timm" else late.number)
    export = Export.open(tmp_path / "own")
    wide = {"features.blocks": "all", "features.parts": ["cls", "mean", "std"], "features.views": "dihedral"}
    export.settings = export.settings.replace(wide)
    export.save(tmp_path / "own")
    if format_name == "timm":
        note = cli("export", tmp_path / "own", "--out", tmp_path / "backbone", "--format", "timm").err
        assert "lacks the model's features.blocks: all" in note and "To measure what that costs" in note
        export.settings = TrialSettings().replace({"features.crop": "whole"})
        export.save(tmp_path / "own")
    cli("export", tmp_path / "own", "--out", tmp_path / "other", "--format", format_name)
    encoder, paths = (
        cdcls.load(tmp_path / "own", device="cpu"),
        [str(path) for path in sorted(toys.near.glob("*/*"))[:5]],
    )
    np.save(tmp_path / "images.npy", encoder.module.prepare(np.stack(list(encoder.views(paths)))).contiguous())
    inputs = f"import numpy; folder, paths, images = '{tmp_path}/other', {paths}, numpy.load('{tmp_path}/images.npy')"
    features = json.loads(
        python_without(["ray", blocked], f"{inputs}\n{code}\nprint(features.tolist())").splitlines()[-1]
    )
    np.testing.assert_allclose(features, encoder.embed(paths), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "eps"),
    [
        ("vit_tiny_patch16_224", 1e-12),
        ("vit_giant_patch14_reg4_dinov2", 1e-6),
        ("vit_base_patch32_clip_quickgelu_224", 1e-2),
    ],
)
def test_stock_timm_loads_every_kind_of_backbone(tmp_path, name, eps):
    import timm

    export = load_model(write_backbone(tmp_path / "vit", name, embed_dim=48))
    export.backbone.architecture = export.backbone.architecture.replace({"norm_eps": eps})
    write_timm(export, tmp_path / "timm")
    images, stock = torch.randn(2, 3, 16, 16), timm.create_model(f"local-dir:{tmp_path}/timm", pretrained=True).eval()
    torch.testing.assert_close(stock(images), export.model()(images), atol=1e-4, rtol=0)


def test_what_cannot_be_exported_says_why_and_leaves_nothing(searched, tmp_path):
    late = next(trial for trial in searched.trials if searched.weights_of(trial) and trial.settings.cls.block > 1)
    export = ["export", searched.folder, "--out", tmp_path / "model"]
    assert "joins at block" in cli(*export, "--trial", late.number, "--format", "timm", status=2).err
    assert "has no trial 99" in cli(*export, "--trial", 99, status=2).err
    assert not list(tmp_path.iterdir())
    assert "not an empty folder" in cli("export", searched.folder, "--out", searched.folder, status=2).err


def test_a_zipped_export_is_the_same_model_and_an_incomplete_one_names_what_it_lacks(toys, searched, tmp_path):
    def zipped():
        return shutil.make_archive(tmp_path / "model (1)", "zip", tmp_path, "model")

    folder, paths = search.export(searched.folder, tmp_path / "model"), sorted(toys.near.glob("*/*"))[:3]
    np.testing.assert_array_equal(cdcls.load(zipped()).embed(paths), cdcls.load(folder).embed(paths))
    for name in ("cdcls.json", "splits.json", "model.safetensors"):
        (folder / name).rename(tmp_path / name)
        for model in (folder, zipped()):
            refused = cli("evaluate", model, "--data", toys.near, status=2).err
            assert f"{model} is not a whole export: it lacks {name}" in refused
        shutil.copy(tmp_path / name, folder)
    (tmp_path / "cdcls.json").unlink()
    assert "lacks cdcls.json" in cli("evaluate", tmp_path / "model.safetensors", "--data", toys.near, status=2).err
    os.truncate(cut := zipped(), 1000)
    assert "not a whole zip file" in cli("evaluate", cut, "--data", toys.near, status=2).err


@pytest.mark.slow
def test_a_trial_without_weights_can_be_trained_again_as_the_message_says(searched, tmp_path):
    pruned = next(trial for trial in searched.trials if trial.state == "pruned" and trial.clusters)
    advice = cli(
        "export", searched.folder, "--out", tmp_path / "model", "--trial", pruned.number, status=2
    ).err.splitlines()[-1]
    status = cli(*advice.split()[1:-1], tmp_path / "again", "--json").json()
    again = search.record.Record.open(tmp_path / "again").trials[status["best"]]
    assert (again.state, again.training) == ("complete", pruned.training)
    assert again.curve[0].losses == pytest.approx(pruned.curve[0].losses, rel=1e-4)
    assert cli("export", tmp_path / "again", "--out", tmp_path / "model").out.strip() == str(tmp_path / "model")
