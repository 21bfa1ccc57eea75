import csv
import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps
from scipy import stats
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import confusion_matrix
from sklearn.neighbors import NearestNeighbors

import cdcls
from cdcls import progress
from cdcls.fewshot.intervals import balanced_interval, class_balance
from cdcls.fitting import candidates, validation
from cdcls.fitting.candidates import HEADS_AND_PENALTIES, Embedded
from cdcls.fitting.validation import FOLDS, assign_folds, calibration_factor, cross_validate, thinned, to_choose_on
from cdcls.model import load_model
from cdcls.model.card import Origin
from cdcls.model.features import Piece
from tests.method.test_scale import write_levels
from tests.toys import cli, write_dataset

NAMES = ["+ve", "=1+1", "rare", "трещина"]


@pytest.fixture(scope="module")
def fitted(toys, tmp_path_factory):
    """Uneven classes with awkward names, and one image in the wrong folder. Its training images are deleted."""
    root = tmp_path_factory.mktemp("fitted")
    write_dataset(root / "test", classes=4, per_class=22, seed=2)
    for label, (name, count) in enumerate(zip(NAMES, [16, 10, 3, 8], strict=True)):
        (root / "train" / name).mkdir(parents=True)
        for file in sorted((root / "test" / f"class{label}").rename(root / "test" / name).iterdir())[:count]:
            shutil.move(file, root / "train" / name)
    shutil.move(root / "train" / "=1+1" / "c1_000.png", root / "train" / "+ve")
    result = cli("fit", root / "train", "--out", root / "model", "--model", toys.backbone, "--json").json()
    shutil.move(root / "train" / "rare" / "c2_000.png", root)
    shutil.rmtree(root / "train")
    paths = [str(path) for path in sorted(root.glob("test/*/*"))]
    return SimpleNamespace(root=root, model=root / "model", result=result, paths=paths)


def validated(pieces, labels, units):
    named = {Piece(block, "cls"): torch.tensor(x, dtype=torch.float32) for block, x in enumerate(pieces)}
    return cross_validate(Embedded(named, labels, units), [(piece,) for piece in named])


def test_fit_reports_its_estimate_and_finds_the_wrong_label(fitted):
    result = fitted.result
    assert np.sum(result["confusion"], axis=1).tolist() == [17, 9, 3, 8] and list(result["recall"]) == NAMES
    assert 50 < result["low"] < result["balanced_accuracy"] < result["high"] <= 100
    first = result["mislabelled"][0]
    assert (first["path"][-10:], first["label"], first["predicted"]) == ("c1_000.png", "+ve", "=1+1")
    assert f"{result['balanced_accuracy']:.1f}%" in (fitted.model / "README.md").read_text("utf-8")
    suffixes = {path.suffix for path in fitted.model.iterdir()}
    assert suffixes == {"", ".json", ".md", ".safetensors", ".txt", ".yaml", ".zip"}  # no pickle and no image


def test_the_classifier_is_the_head_that_its_settings_name(toys, tmp_path):
    text = cli(
        "fit", toys.far, "--out", tmp_path / "m", "--model", toys.backbone, "--blocks", "1,2", "--crop", "center"
    )
    assert "--blocks 1,2" in text.out and "95% interval" in text.out
    classifier, support, query = cdcls.load(tmp_path / "m"), sorted(toys.far.glob("*/*")), sorted(toys.near.glob("*/*"))
    assert classifier.module.features.crop == "center"
    plain = cdcls.FewShotClassifier(classifier).fit(support, [path.parent.name for path in support])
    assert classifier.predict(query).tolist() == plain.predict(query).tolist()


def test_fit_sees_a_mark_at_the_edge(toys, tmp_path):
    rng = np.random.default_rng(0)
    for name, edge in (("chipped", 255), ("sound", 100)):
        (tmp_path / "data" / name).mkdir(parents=True)
        for number in range(15):
            pixels = rng.integers(80, 120, (64, 64, 3), np.uint8)
            pixels[:2] = edge
            Image.fromarray(pixels).save(tmp_path / "data" / name / f"{number}.png")
    result = cli("fit", tmp_path / "data", "--out", tmp_path / "m", "--model", toys.backbone, "--json").json()
    assert result["balanced_accuracy"] == 100


def test_the_commands_and_python_agree_and_label_each_image_on_its_own(fitted):
    classifier = cdcls.load(fitted.model)
    probabilities, labels = classifier.predict_proba(fitted.paths), classifier.predict(fitted.paths).tolist()
    np.testing.assert_allclose(classifier.predict_proba(fitted.paths[7:8])[0], probabilities[7], atol=1e-4)

    found = cli("predict", fitted.model, *fitted.paths, "--json").json()["predictions"]
    assert [each["label"] for each in found] == labels and set(labels) == set(NAMES)
    np.testing.assert_allclose([list(each["probabilities"].values()) for each in found], probabilities, atol=1e-4)
    (row,) = csv.DictReader(cli("predict", fitted.model, fitted.paths[0]).out.splitlines())
    assert (row["label"], float(row["score"])) == ("'+ve", pytest.approx(probabilities[0].max(), abs=1e-3))

    scored = cli("evaluate", fitted.model, "--data", fitted.root / "test", "--json").json()
    assert scored["confusion"] == confusion_matrix([path.split("/")[-2] for path in fitted.paths], labels).tolist()
    assert scored["balanced_accuracy"] > 80 and scored["shared_images"] == 0


def test_evaluate_leaves_out_images_that_were_fitted_on(fitted, tmp_path):
    shutil.copytree(fitted.root / "test", tmp_path / "test")
    shutil.copy(fitted.root / "c2_000.png", tmp_path / "test" / "rare")
    ended = cli("evaluate", fitted.model, "--data", tmp_path / "test")
    assert "left out 1 image" in ended.err and "balanced accuracy" in ended.out


@pytest.mark.slow
def test_onnx_and_mlflow_give_the_same_labels_and_probabilities(fitted, tmp_path):
    import mlflow
    import onnxruntime

    classifier, paths = cdcls.load(fitted.model, device="cpu"), fitted.paths[::5]
    cli("export", fitted.model, "--out", tmp_path / "onnx", "--format", "onnx")
    images = classifier.module.prepare(np.stack(list(classifier.views(paths)))).contiguous().numpy()
    session = onnxruntime.InferenceSession(tmp_path / "onnx" / "model.onnx")
    frame = mlflow.pyfunc.load_model(str(fitted.model)).predict(paths)
    for labels, probabilities in (
        session.run(["labels", "probabilities"], {"images": images}),
        (frame["label"], frame[[f"probability_{name}" for name in NAMES]]),
    ):
        assert list(labels) == classifier.predict(paths).tolist()
        np.testing.assert_allclose(probabilities, classifier.predict_proba(paths), atol=1e-3)
    assert json.loads((tmp_path / "onnx" / "classes.json").read_text()) == NAMES


def test_an_image_unlike_all_training_images_is_unfamiliar(fitted, tmp_path):
    stripes = np.tile(np.array([[0, 255, 0], [0, 0, 255]], np.uint8).repeat(2, 0), (20, 5, 1))
    Image.fromarray(stripes).save(stranger := tmp_path / "stripes.png")
    predict = ["predict", fitted.model, stranger, *fitted.paths]
    familiar = [each["familiar"] for each in cli(*predict, "--json").json()["predictions"]]
    assert familiar[0] is False and np.mean(familiar[1:]) > 0.8
    assert cdcls.load(fitted.model).is_familiar([stranger, *fitted.paths]).tolist() == familiar

    plain, marked = cli(*predict), cli(*predict, "--unknown", "other")
    assert plain.out.startswith("path,label,score,familiar") and "other" not in plain.out
    assert [json.loads(row["familiar"]) for row in csv.DictReader(plain.out.splitlines())] == familiar
    assert [row["label"] != "other" for row in csv.DictReader(marked.out.splitlines())] == familiar


def test_a_classifier_of_an_earlier_release_labels_but_cannot_tell_what_is_familiar(fitted, tmp_path):
    export = load_model(fitted.model)
    export.extras = {name: export.extras[name] for name in ("fit.weight", "fit.bias")}
    export.origin = Origin(fit=export.origin.fit)
    export.save(tmp_path)
    (found,) = cli("predict", tmp_path, fitted.paths[0], "--json").json()["predictions"]
    assert (found["label"], found["familiar"]) == ("+ve", None)
    assert "Fit it again" in cli("predict", tmp_path, fitted.paths[0], "--unknown", "?", status=2).err
    assert "backbone was not recorded" in (tmp_path / "README.md").read_text("utf-8")


@pytest.mark.parametrize(("width", "most"), [(8, 10_000), (1500, 10_000), (8, 300)])
def test_one_new_image_in_twenty_is_unfamiliar_even_if_the_training_images_are_copies(width, most, monkeypatch):
    monkeypatch.setattr(validation, "MOST_REFERENCES", most)
    torch.manual_seed(0)
    axes, units, piece = torch.randn(8, width), np.arange(1600) // 2, Piece(1, "cls")
    x, new = 50 + torch.randn(800, 8)[units] @ axes, 50 + torch.randn(2000, 8) @ axes
    familiarity = validation.fit_familiarity(Embedded({piece: x}, units % 2, units), (piece,), 0)
    assert familiarity(new).float().mean() == pytest.approx(0.95, abs=0.025)
    if most > len(x):
        nearest = NearestNeighbors(n_neighbors=1).fit(x.double()).kneighbors(new.double())[0][:, 0]
        np.testing.assert_allclose(familiarity.distances(new).amin(1), nearest, rtol=1e-3 if width == 8 else 0.06)


@pytest.mark.parametrize("crop", ["whole", "center"])
def test_the_card_names_the_backbone_and_its_steps_give_the_models_input(toys, tmp_path, crop):
    cli("fit", toys.far, "--out", model := tmp_path / "model", "--model", toys.backbone, "--crop", crop, "--blocks", 1)
    card = (model / "README.md").read_text("utf-8")
    assert "Its backbone is backbone, with its weights unchanged" in card
    assert "dino" not in card and "epochs" not in card and str(tmp_path.parent) not in card
    assert all(words in card for words in ("EXIF orientation", "transparency onto white", "more than 8 bits"))
    side, cut = int(re.search(r"Resize it to (\d+) ×", card)[1]), re.search(r"Crop (\d+) .*from (\d+) px", card)
    size, margin = map(int, cut.groups()) if cut else (side, 0)

    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    pixels = np.random.default_rng(0).integers(0, 256, (30, 40, 4), np.uint8)
    Image.fromarray(pixels).save(path := tmp_path / "turned.png", exif=exif)
    upright = ImageOps.exif_transpose(Image.open(path))
    flat = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")
    cropped = flat.resize((side, side), Image.Resampling.BILINEAR).crop((margin, margin, margin + size, margin + size))
    np.testing.assert_array_equal(cropped, next(cdcls.load(model).views([path])))


def test_force_replaces_a_classifier_but_a_failed_fit_keeps_it(toys, fitted, tmp_path, monkeypatch):
    out = shutil.copytree(fitted.model, tmp_path / "model")
    out.chmod(0o700)
    (out / "notes.txt").write_text("mine")
    monkeypatch.chdir(out)
    cli("fit", toys.far, "--out", out, "--model", out, "--force", "--blocks", 9, status=2)
    assert cdcls.load(out).classes_.tolist() == NAMES
    cli("fit", toys.far, "--out", ".", "--model", out, "--force", "--blocks", 1)
    assert Path("notes.txt").read_text() == "mine" and out.stat().st_mode & 0o777 == 0o700
    assert cdcls.load(out).classes_[0] == "class0" and list(tmp_path.iterdir()) == [out]
    assert "Its backbone is backbone," in (out / "README.md").read_text("utf-8")


def test_misuse_is_named(toys, fitted, tmp_path):
    for arguments, message in [
        (["predict", toys.backbone, fitted.paths[0]], "Give examples with --support"),
        (["predict", fitted.model, fitted.paths[0], "--image-size", 20], "fitted at 16 px"),
        (["predict", fitted.model, fitted.paths[0], "--views", "flip"], "fitted at 16 px"),
        (["predict", fitted.model, fitted.paths[0], "--method", "transductive"], "Leave out --method"),
        (["evaluate", fitted.model, "--data", toys.near], "no example of: 'class0'"),
        (["evaluate", fitted.model, "--data", toys.near, "--shot", 1], "uses no episodes"),
        (["export", fitted.model, "--out", tmp_path / "timm", "--format", "timm"], "cannot hold a fitted classifier"),
        (["fit", toys.near, "--out", fitted.model], "Replace it with --force"),
        (["fit", toys.near, "--out", toys.far, "--force"], "not an empty folder"),
        (["fit", toys.near, "--out", fitted.model / "README.md" / "model"], "not a writable folder"),
        (["predict", fitted.model, fitted.paths[0], "--support", toys.near, "--unknown", "?"], "needs a classifier"),
    ]:
        assert message in cli(*arguments, status=2).err


def test_three_images_a_class_suffice_but_copies_do_not_count(toys, tmp_path):
    data = write_dataset(tmp_path / "data", classes=3, per_class=3)
    shutil.copy(data / "class2" / "c2_000.png", data / "class2" / "c2_001.png")
    fit = ["fit", data, "--out", tmp_path / "model", "--model", toys.backbone, "--json"]
    assert "Too small: class2 (2 of 3 images)" in cli(*fit, status=2).err
    assert [path.name for path in tmp_path.iterdir()] == ["data"]
    result = cli(*fit, "--skip-small-classes").json()
    assert np.sum(result["confusion"], axis=1).tolist() == [3, 3] and result["high"] - result["low"] > 45


def test_a_classifier_keeps_the_scale_of_its_16_bit_images(toys, tmp_path):
    data = write_levels(tmp_path / "data", 770, 3080)  # scaled one by one, both classes would look alike
    cli("fit", data, "--out", tmp_path / "model", "--model", toys.backbone)
    classifier = cdcls.load(tmp_path / "model")
    assert classifier.scale.spans == {"integer": (0, 4095)}
    assert [classifier.predict([data / name / "0.png"])[0] for name in ("dim", "bright")] == ["dim", "bright"]


def test_a_transductive_export_labels_images_on_their_own_unless_the_call_asks(toys, tmp_path):
    export = load_model(toys.backbone)
    export.settings = export.settings.replace({"adapt.method": "transductive", "adapt.cls": "fix"})
    export.save(tmp_path)
    one_class, support = toys.near / "class0", ["--support", toys.near]
    ended = cli("predict", tmp_path, one_class, *support)
    assert ended.out == cli("predict", toys.backbone, one_class, *support).out and "prototypes are used" in ended.err
    assert cli("predict", tmp_path, one_class, *support, "--method", "transductive").out != ended.out
    assert cli("evaluate", tmp_path, "--data", toys.far, *support, "--json").json()["method"] == "prototypes"
    paths = sorted(toys.near.glob("*/*"))
    classifier = cdcls.FewShotClassifier(tmp_path).fit(paths, [path.parent.name for path in paths])
    assert classifier.predict(paths[:1]) == ["class0"]


@pytest.mark.parametrize("most", [1000, 40])
def test_nested_cross_validation_equals_a_plain_loop_over_scikit_learn(most, monkeypatch):
    monkeypatch.setattr(validation, "MOST_TO_CHOOSE_ON", most)
    rng, labels = np.random.default_rng(0), np.repeat([0, 1, 2], [40, 15, 6])
    pieces = [rng.lognormal(size=8) * (rng.normal(size=(61, 8)) + rng.normal(0, 0.5, (3, 8))[labels]) for _ in range(4)]
    found, rng, everything = validated(pieces, labels, np.arange(61)), np.random.default_rng(0), np.ones(61, bool)
    folds = assign_folds(labels, np.arange(61), rng)
    chooses = thinned(labels, folds, most, rng)

    def standardised(x, weights):
        spread = weights @ np.square(x - weights @ x)
        return x / np.sqrt(spread + spread.mean())

    def logits(x, train, method, penalty):
        weights, y = class_balance(labels[train]), labels[train]
        x = x - weights @ x[train]
        alpha, weights = penalty * weights @ np.square(x[train]).sum(1), weights * train.sum()
        if method == "ridge":
            return Ridge(alpha).fit(x[train], np.eye(3)[y] - 1 / 3, weights).predict(x)
        return LogisticRegression(C=1 / alpha, fit_intercept=False).fit(x[train], y, weights).decision_function(x)

    def refitted(train, block, *head):
        weights = np.zeros(61)
        weights[train] = class_balance(labels[train])
        return logits(standardised(pieces[block], weights), train, *head)

    def choice(among):
        def loss(candidate):
            x, held_out = standardised(pieces[candidate[0]], chooses / chooses.sum()), np.zeros((61, 3))
            for fold in set(folds[among]):
                held_out[folds == fold] = logits(x, among & (folds != fold), *candidate[1:])[folds == fold]
            return validation.calibrated_brier(held_out[among], labels[among])

        block = min(range(4), key=lambda block: loss((block, *HEADS_AND_PENALTIES[0])))
        return min(((block, *head) for head in HEADS_AND_PENALTIES), key=loss)

    chosen, choices = choice(chooses), [choice(chooses & (folds != fold)) for fold in range(FOLDS)]
    assert len(set(choices)) > 1 and (found.candidate.pieces[0].block, *found.candidate[1:]) == chosen
    for fold, candidate in enumerate(choices):
        expected = refitted(folds != fold, *candidate).argmax(1)
        assert found.predicted[folds == fold].tolist() == expected[folds == fold].tolist()
    ours, theirs = pieces[chosen[0]] @ found.weight.numpy().T + found.bias.numpy(), refitted(everything, *chosen)
    np.testing.assert_allclose(ours / ours.std(), theirs / theirs.std(), atol=5e-3)


@pytest.mark.slow
def test_large_fits_hold_out_what_small_ones_do(monkeypatch):
    rng, labels = np.random.default_rng(0), np.repeat([0, 1, 2], [150, 60, 20])
    pieces = [4 + rng.normal(size=(230, 30)) + rng.normal(0, 0.3, (3, 30))[labels] for _ in range(2)]
    small = validated(pieces, labels, np.arange(230))
    monkeypatch.setattr(candidates, "MOST_FOR_GRAM", 100)
    large = validated(pieces, labels, np.arange(230))
    assert np.mean(large.predicted == small.predicted) > 0.99
    np.testing.assert_allclose(large.probabilities, small.probabilities, atol=0.01)
    np.testing.assert_allclose(large.bias, small.bias, rtol=0.02, atol=0.05)


def test_with_many_classes_the_choice_is_made_on_some():
    rng, labels = np.random.default_rng(0), np.arange(3600) // 12
    kept = to_choose_on(labels, assign_folds(labels, np.arange(3600), rng), 600, rng)
    assert np.unique(labels[kept], return_counts=True)[1].tolist() == [10] * 60


@pytest.mark.slow
def test_many_classes_get_a_short_report(toys, tmp_path, monkeypatch):
    monkeypatch.setattr(validation, "MOST_TO_CHOOSE_ON", 40)
    data = write_dataset(tmp_path / "data", classes=45, per_class=4)
    text = cli("fit", data, "--out", tmp_path / "model", "--model", toys.backbone).out
    assert "lowest recall" in text and "180 images of 45 classes" in text and len(text.splitlines()) < 40
    assert float(re.search(r"same kind: ([\d.]+)%", text)[1]) > 50


def test_past_its_limits_fit_refuses_before_it_embeds(toys, tmp_path, monkeypatch):
    fit, piece_bytes = ["fit", toys.far, "--out", tmp_path / "model", "--model", toys.backbone], 48 * 16 * 4
    for limit, value, message in [
        ("MOST_IMAGES", 47, "has 48 images, and fit takes at most 47"),
        ("MOST_CLASSES", 3, "has 4 classes, and fit takes at most 3"),
        ("MOST_FEATURE_BYTES", piece_bytes - 1, "as with --blocks last"),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(candidates, limit, value)
            said = cli(*fit, status=2).err
        assert message in said and "Embedding" not in said
    monkeypatch.setattr(candidates, "MOST_FEATURE_BYTES", 4 * piece_bytes)
    ended = cli(*fit)
    assert "Not trying --blocks" in ended.err and "features --blocks last " in ended.out


@pytest.mark.slow
def test_a_long_step_shows_its_progress(toys, tmp_path, monkeypatch):
    fit = ["fit", toys.far, "--out", tmp_path / "model", "--model", toys.backbone, "--force", "--json"]
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", -1)
    assert "Choosing the features and the head: 50%" in cli(*fit).err
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    ended = cli(*fit)
    assert re.search("Choosing the features and the head.*━", ended.err) and ended.json()["images"] == 48


def test_groups_that_look_alike_do_not_pass_for_skill():
    rng, units = np.random.default_rng(0), np.repeat(np.arange(100), 3)
    labels, x = units % 2, rng.normal(size=(100, 200))[units] + 0.1 * rng.normal(size=(300, 200))
    grouped, blind = (validated([x], labels, each) for each in (units, np.arange(300)))
    assert np.mean(grouped.predicted == labels) < 0.65 and grouped.probabilities.max(1).mean() < 0.65
    assert np.mean(blind.predicted == labels) > 0.9


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 12)), min_size=1, max_size=40))
def test_folds_cut_no_unit_and_spread_lone_images_evenly(images):
    labels, units = np.transpose(images + [(4, 20 + unit) for unit in range(FOLDS)])
    folds = assign_folds(labels, units, np.random.default_rng(0))
    assert all(len(set(folds[units == unit])) == 1 for unit in units)
    assert len(set(folds)) == FOLDS
    folds = assign_folds(labels, np.arange(len(labels)), np.random.default_rng(0))
    assert all(np.ptp(np.bincount(folds[labels == label], minlength=FOLDS)) <= 1 for label in labels)


def test_thinning_takes_from_the_large_classes():
    rng, labels = np.random.default_rng(0), np.repeat([0, 1, 2], [900, 300, 20])
    kept = thinned(labels, assign_folds(labels, np.arange(1220), rng), 220, rng)
    assert np.bincount(labels[kept]).tolist() == [100, 100, 20]


def test_calibration_finds_the_factor_that_the_labels_were_drawn_with():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(5000, 4))
    labels = rng.multinomial(1, softmax(3 * logits, axis=1)).argmax(1)
    assert calibration_factor(logits, labels) == pytest.approx(3, rel=0.05)
    flawless = np.eye(2)[[0, 1] * 4]
    assert softmax(calibration_factor(flawless, flawless.argmax(1)) * flawless[0])[0] == pytest.approx(0.9, abs=0.01)


def test_the_interval_is_clopper_and_pearsons_and_covers_with_groups_and_uneven_classes():
    rng, many = np.random.default_rng(0), np.arange(2000)
    exact = stats.binomtest(1600, 2000).proportion_ci()
    assert balanced_interval(many < 1600, many % 2, many) == pytest.approx(exact, abs=1e-4)
    units = np.repeat(np.arange(24), 8)
    labels, recalls, covered = (units < 6).astype(int), np.array([0.9] * 18 + [0.6] * 6)[::-1], 0
    for _ in range(300):
        low, high = balanced_interval(rng.random(192) < rng.beta(2 * recalls, 2 - 2 * recalls)[units], labels, units)
        covered += low <= 0.75 <= high
    assert covered >= 279
