"""Exports in other people's programs: `mlflow models serve`, MLflow's Python model, and OpenCV."""

import base64
import json
import sys
from importlib.metadata import packages_distributions, requires
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import requests
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from PIL import Image

import cdcls
import search
from cdcls.data import Scale, read_image
from tests.system.servers import mlflow_command
from tests.toys import ROOT, cli, write_dataset


@pytest.fixture(scope="module")
def fitted(toys, tmp_path_factory):
    """A classifier, JPEGs of which the last is like no class, and what `predict` says of them."""
    root = tmp_path_factory.mktemp("served")
    write_dataset(root / "train", classes=4, per_class=15, seed=2, suffix="jpg")
    (root / "new").mkdir()
    paths = [path.rename(root / "new" / path.name) for path in sorted(root.glob("train/*/*_00[012].jpg"))]
    Image.fromarray(255 * (np.indices((20, 20)).sum(0) // 3 % 2).astype(np.uint8)).convert("RGB").save(root / "odd.jpg")
    paths.append(root / "odd.jpg")
    cli("fit", root / "train", "--out", model := root / "model", "--model", toys.backbone, "--views", "dihedral")
    expected = pd.DataFrame(cli("predict", model, *paths, "--json").json()["predictions"])
    assert expected.label.nunique() == 4 and expected.familiar.any() and not expected.familiar.iloc[-1]
    return SimpleNamespace(model=model, paths=paths, expected=expected)


def assert_as_predict(answer, expected):
    answer = pd.DataFrame(answer)
    assert list(answer.label) == list(expected.label) and list(answer.familiar) == list(expected.familiar)
    np.testing.assert_allclose(answer.score, expected.score, atol=1e-4)


def modules_outside(requirements):
    """The installed modules that an environment with just these requirements would lack."""
    pending, needed = [(text, "") for text in requirements], set()
    while pending:
        text, extra = pending.pop()
        requirement = Requirement(text)
        if requirement.marker is None or requirement.marker.evaluate({"extra": extra}):
            for key in {(canonicalize_name(requirement.name), each) for each in ("", *requirement.extras)} - needed:
                needed.add(key)
                pending += [(each, key[1]) for each in requires(key[0]) or ()]
    names = {name for name, _ in needed}
    owners = packages_distributions()
    lacking = [module for module in owners if names.isdisjoint(map(canonicalize_name, owners[module]))]
    return sorted({"search", *lacking} - {"cdcls", *sys.stdlib_module_names})


def test_mlflow_serves_an_export_with_its_own_code_and_requirements(fitted, tmp_path):
    requirements = (fitted.model / "requirements.txt").read_text().split()
    lacking = modules_outside(requirements)
    assert {"ray", "optuna"} <= set(lacking) and not any("==" in each or "cdcls" in each for each in requirements)
    guard = f"""import sys
sys.modules.update(dict.fromkeys({lacking}))
def note_code(event, arguments):
    if event == "exec" and getattr(arguments[0], "co_filename", "").endswith("cdcls/model/pyfunc.py"):
        open({str(tmp_path / "code")!r}, "w").write(arguments[0].co_filename)
sys.addaudithook(note_code)
"""
    (tmp_path / "sitecustomize.py").write_text(guard)
    encoded = [base64.b64encode(path.read_bytes()).decode() for path in fitted.paths]
    serve = ["models", "serve", "--model-uri", fitted.model, "--env-manager=local"]
    with mlflow_command(tmp_path, *serve, PYTHONPATH=str(tmp_path)) as address:

        def post(**body):
            return requests.post(f"{address}/invocations", timeout=120, **body)

        for inputs in (encoded, {"image": encoded}, [{"image": f"data:image/jpeg;base64,{each}"} for each in encoded]):
            assert_as_predict(post(json={"inputs": inputs}).json()["predictions"], fitted.expected)
        for header, count in ((["image"], None), (["data"], None), ([], None), ([], 1)):
            answer = post(data="\n".join([*header, *encoded[:count]]), headers={"Content-Type": "text/csv"})
            assert_as_predict(answer.json()["predictions"], fitted.expected[:count])
        for one in (encoded[0], np.asarray(Image.open(fitted.paths[0])).tolist()):
            assert_as_predict(post(json={"inputs": one}).json()["predictions"], fitted.expected[:1])

        for wrong, reason in ((str(fitted.paths[0]), "is not base64"), (encoded[0][:400], "truncated")):
            refused = post(json={"inputs": [wrong]})
            assert refused.status_code == 400 and reason in refused.text
    assert "code.zip" in (tmp_path / "code").read_text()


def test_the_python_model_takes_images_in_every_form_and_names_wrong_floats(fitted, monkeypatch):
    import mlflow

    monkeypatch.setattr(sys, "path", list(sys.path))  # MLflow adds the model's code
    model, classifier = mlflow.pyfunc.load_model(str(fitted.model)), cdcls.load(fitted.model, device="cpu")
    arrays = np.stack([Image.open(path) for path in fitted.paths])
    views = np.stack(list(classifier.views(fitted.paths)))
    for images in (
        fitted.paths,
        [path.read_bytes() for path in fitted.paths],
        [Image.open(path) for path in fitted.paths],
        pd.DataFrame({"id": range(len(arrays)), "path": map(str, fitted.paths)}),
        pd.DataFrame({str(fitted.paths[0]): map(str, fitted.paths[1:])}),  # a list of files, read as a CSV
        arrays,
        arrays.astype(float),
        list(arrays / np.float32(255)),
        classifier.module.prepare(views).numpy(),
    ):
        assert_as_predict(answer := model.predict(images), fitted.expected)
    assert model.metadata.get_output_schema().input_names() == list(answer.columns)
    assert model.metadata.get_input_schema().input_names() == ["image"]
    assert_as_predict(model.predict(arrays[0]), fitted.expected[:1])
    for top in (1, 255):
        with pytest.raises(cdcls.InputError, match="not normalised"):
            model.predict(views.transpose(0, 3, 1, 2) / 255 * top)


def test_a_feature_extractor_has_the_width_that_it_declares(toys, won, tmp_path, monkeypatch):
    import mlflow

    monkeypatch.setattr(sys, "path", list(sys.path))
    model, paths = (
        mlflow.pyfunc.load_model(search.export(won.folder, tmp_path / "m")),
        sorted(toys.near.glob("*/*"))[:2],
    )
    np.testing.assert_array_equal(features := model.predict(paths), cdcls.load(tmp_path / "m").embed(paths))
    assert model.metadata.get_output_schema().inputs[0].shape == (-1, features.shape[1])


def test_arrays_from_python_are_read_as_they_were_meant_or_refused(fitted):
    classifier, rng = cdcls.load(fitted.model), np.random.default_rng(0)
    dim = rng.integers(20, 50, (4, 20, 20, 3), np.uint8)  # a scale for measurements would stretch these
    for pixels in (dim[0], dim[0, ..., 0]):
        for floats in (pixels.astype(float), pixels / np.float32(255)):
            np.testing.assert_array_equal(read_image(floats, Scale()), read_image(pixels))
    assert np.ptp(read_image(rng.uniform(20, 30, (20, 20)))) == 255  # temperatures, say
    plain, floats = (cdcls.FewShotClassifier(classifier).fit(each, list("aabb")) for each in (dim, dim.astype(float)))
    np.testing.assert_array_equal(floats.predict_proba(dim / 255), plain.predict_proba(dim))

    for images, reason in (
        (dim[0], "Put a single image in a list"),
        (dim[0, ..., 0], "Put a single image in a list"),
        ([dim[0] / 10 - 3], "as after normalising"),
        ([[1, 2, 3]], "got a list"),
    ):
        with pytest.raises(cdcls.InputError, match=reason):
            classifier.predict(images)
    with pytest.raises(cdcls.InputError, match="reads floats from 0 to 1"):
        read_image(dim[0].astype(float), Scale(spans={"float": (0, 1)}))


def test_opencv_labels_images_as_predict_does(fitted, tmp_path):
    cv2 = pytest.importorskip("cv2", reason="needs OpenCV: pip install opencv-python-headless")

    exported = cli("export", fitted.model, "--out", tmp_path, "--format", "onnx-numeric")
    assert "Exported a classifier of 4 classes." in exported.err
    content = (tmp_path / "model.onnx").read_bytes()
    assert not any(path.encode() in content for path in (str(ROOT), sys.prefix, "site-packages"))

    steps, classes = (json.loads((tmp_path / name).read_text()) for name in ("preprocessing.json", "classes.json"))
    side, size = steps["resize"], steps["image_size"]
    crop = slice(margin := round((side - size) / 2), margin + size)
    images = [cv2.resize(cv2.imread(path), (side, side), interpolation=cv2.INTER_AREA) for path in fitted.paths[:-1]]
    images = (np.stack(images)[:, crop, crop, ::-1] / 255 - steps["mean"]) / steps["std"]
    net = cv2.dnn.readNetFromONNX(tmp_path / "model.onnx")

    def probabilities(images):
        for image in images:
            net.setInput(np.ascontiguousarray(image[None], np.float32))
            yield net.forward()[0]

    labels = [classes[row.argmax()] for row in probabilities(images.transpose(0, 3, 1, 2))]
    assert labels == list(fitted.expected.label[:-1])
    classifier = cdcls.load(fitted.model, device="cpu")  # with the same pixels, the same probabilities
    same = classifier.module.prepare(np.stack(list(classifier.views(fitted.paths)))).numpy()
    np.testing.assert_allclose(list(probabilities(same)), classifier.predict_proba(fitted.paths), atol=1e-3)
