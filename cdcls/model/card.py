"""The model card of an export."""

from typing import Any

from cdcls.data.episodes import accuracy_text
from cdcls.markup import markdown_table, markdown_text
from cdcls.schema import flatten

_USAGE = {
    "cdcls": """import cdcls

model = cdcls.load("PATH/TO/THIS/FOLDER")
features = model.embed(["a.jpg", "b.jpg"])
labels = cdcls.FewShotClassifier(model).fit(["a.jpg", "b.jpg"], ["ok", "faulty"]).predict(["c.jpg"])""",
    "timm": """import timm

model = timm.create_model("local-dir:PATH/TO/THIS/FOLDER", pretrained=True).eval()
features = model(images)  # images: float32 (batch, 3, size, size), preprocessed as below""",
    "onnx": """import onnxruntime

session = onnxruntime.InferenceSession("PATH/TO/THIS/FOLDER/model.onnx")
(features,) = session.run(None, {"images": images})  # float32 (batch, 3, size, size), preprocessed as below""",
    "onnx-numeric": """import cv2

net = cv2.dnn.readNetFromONNX("PATH/TO/THIS/FOLDER/model.onnx")
net.setInput(image)  # float32 (1, 3, size, size), preprocessed as below
features = net.forward()""",
}
_CLASSIFIER_USAGE = {
    "cdcls": """import cdcls

classifier = cdcls.load("PATH/TO/THIS/FOLDER")
labels = classifier.predict(["a.jpg", "b.jpg"])
probabilities = classifier.predict_proba(["a.jpg", "b.jpg"])
familiar = classifier.is_familiar(["a.jpg", "b.jpg"])  # False for an image that is unlike all training images""",
    "onnx": _USAGE["onnx"].replace("(features,)", "labels, probabilities"),
    "onnx-numeric": _USAGE["onnx-numeric"].replace("features", "probabilities") + "  # columns as in classes.json",
}


def model_card(described: dict[str, Any], format_name: str) -> str:
    architecture, classes = described["architecture"], described["classes"]
    origin = {key: value for key, value in flatten(described["origin"]).items() if key != "source_classes"}
    job = (
        f"sorts an image into {len(classes)} classes"
        if classes
        else f"turns an image into {described['width']} features"
    )
    return f"""# Image {"classifier" if classes else "feature extractor"}

A Vision Transformer that {job}. {_backbone(described)}
It has {architecture["depth"]} blocks of width {architecture["width"]}, and patches of {architecture["patch_size"]} px.
Its CLS token joins at block {described["block"]}.{_pools(described)}
The terms of the backbone and of the images that it learned from apply to these weights.

## Use

```python
{(_CLASSIFIER_USAGE if classes else _USAGE)[format_name]}
```

## Preprocessing

{_preprocessing(described["preprocessing"])}

## Accuracy

{_estimate(described["scores"]) if classes else _episodes(described["scores"], described["evaluation"])}

## Settings

{markdown_table(["setting", "value"], _settings(described).items())}
## Origin

{markdown_table(["", "value"], origin.items())}"""


def _backbone(described: dict[str, Any]) -> str:
    origin, settings = described["origin"], described["settings"]
    if "backbone" in origin:
        return f"Its backbone is {markdown_text(origin['backbone'])}, with its weights unchanged."
    if "study" not in origin:
        return "The name of its backbone was not recorded."
    # Where a study gave only weights, the name is the default and says nothing.
    name = settings["backbone"]["weights"] or settings["backbone"]["name"]
    trained = "trained further" if settings["train"]["epochs"] else "not trained further"
    return f"Its backbone is {markdown_text(name)}, {trained} in the study {markdown_text(origin['study'])}."


def _pools(described: dict[str, Any]) -> str:
    """What it holds of unlabelled images."""
    pools = [f"{pool['images']:,} of {markdown_text(pool['target'])}" for pool in described["pools"]]
    if not pools:
        return ""
    sentences = [
        f"\nIt holds the features of unlabelled images ({', '.join(pools)}), and mixes an image's features with those "
        "of the nearest. Its accuracy therefore does not compare with figures from the paper's protocol."
    ]
    if len(pools) > 1:
        sentences.append(
            "Given labelled examples, it takes the pool that is most like them. `embed` and a server use none: for "
            "those, export it with --target."
        )
    return " ".join(sentences)


def _settings(described: dict[str, Any]) -> dict[str, Any]:
    """The settings that made the model. Without a study there was no training, and its defaults would mislead."""
    settings = flatten(described["settings"])
    if "study" in described["origin"]:
        return settings
    used = ("features.", "adapt.method", "adapt.penalty", "adapt.standardize", "train.precision")
    return {key: value for key, value in settings.items() if key.startswith(used)}


def _preprocessing(steps: dict[str, Any]) -> str:
    resized, size = steps["resize"], steps["image_size"]
    margin = round((resized - size) / 2)
    crop = f" Crop {size} × {size}, from {margin} px below and right of its top left corner." if margin else ""
    return f"""`cdcls` does all of this itself. Another program has to do the same, in this order:

1. Turn the image upright by its EXIF orientation, as Pillow's `ImageOps.exif_transpose` does.
2. Bring it to 8 bits. Of images with more than 8 bits, {steps["sixteen_bit_grey"]}.
   That range becomes 0..255, rounded, and values outside it are clipped. For DICOM, take the modality's units without
   a window, and invert MONOCHROME1.
3. Composite transparency onto white, and convert to RGB in that channel order. Grey gives three equal channels.
4. Resize it to {resized} × {resized} whatever its proportions, with Pillow's bilinear filter, which
   antialiases.{crop}
5. Divide by 255, subtract {list(steps["mean"])} and divide by {list(steps["std"])}."""


def _episodes(scores: dict[str, Any], evaluation: dict[str, Any]) -> str:
    intervals = {(each["target"], str(each["shot"])): each for each in scores.get("intervals", [])}

    def quoted(accuracy: float, interval: dict[str, Any]) -> str:
        return accuracy_text(accuracy, interval.get("low"), interval.get("high"))

    rows = [
        [part, target, shot, quoted(accuracy, intervals.get((target, str(shot)), {}) if part == "test" else {})]
        for part in ("test", "select", "test, uneven queries", "select, uneven queries")
        for target, shots in scores.get(part, {}).items()
        for shot, accuracy in shots.items()
    ]
    if overall := intervals.get((None, "None")):
        rows.insert(0, ["test", "mean", "", quoted(overall["accuracy"], overall)])
    return f"""In {evaluation["way"]}-way episodes with {evaluation["queries"]} queries a class.
In brackets, the 95% interval for other images of the same kind.
The model was chosen on the `select` images, so those figures flatter it. None of them says how it does on other data.

{markdown_table(["images", "target", "shots", "accuracy"], rows) if rows else "Not measured."}
{markdown_text(scores.get("summary", ""))}"""


def _estimate(scores: dict[str, Any]) -> str:
    rows = [
        [name, sum(counts), f"{scores['recall'][name]:.1f}"]
        for name, counts in zip(scores["labels"], scores["confusion"], strict=True)
    ]
    return f"""Balanced accuracy {scores["balanced_accuracy"]:.1f}%, by nested cross-validation.
Its 95% interval, {scores["low"]:.1f} to {scores["high"]:.1f}, holds for new images of the same kind. The probabilities
are in the order below, and are calibrated for classes that are equally common.

{markdown_table(["class", "images", "recall"], rows)}"""
