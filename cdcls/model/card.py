"""The model card of an export."""

from typing import Any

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
}
_CLASSIFIER_USAGE = {
    "cdcls": """import cdcls

classifier = cdcls.load("PATH/TO/THIS/FOLDER")
labels = classifier.predict(["a.jpg", "b.jpg"])
probabilities = classifier.predict_proba(["a.jpg", "b.jpg"])""",
    "onnx": _USAGE["onnx"].replace("(features,)", "labels, probabilities"),
}


def model_card(described: dict[str, Any], format_name: str) -> str:
    steps, classes = described["preprocessing"], described["classes"]
    origin = {key: value for key, value in flatten(described["origin"]).items() if key != "source_classes"}
    width = len(described["features"]) * described["architecture"]["width"]
    job = f"sorts an image into {len(classes)} classes" if classes else f"turns an image into {width} features"
    return f"""# CD-CLS {"classifier" if classes else "feature extractor"}

A Vision Transformer that {job}. Its CLS token joins at block {described["block"]}.
The terms of the backbone and of the images that it learned from apply to these weights.

## Use

```python
{(_CLASSIFIER_USAGE if classes else _USAGE)[format_name]}
```

Convert an image to RGB, resize it to {steps["resize"]} × {steps["resize"]} (Pillow's bilinear filter), crop
the central {steps["image_size"]} × {steps["image_size"]}, divide by 255, subtract {list(steps["mean"])} and
divide by {list(steps["std"])}. Of images with more than 8 bits, {steps["sixteen_bit_grey"]}.

## Accuracy

{_estimate(described["scores"]) if classes else _episodes(described["scores"], described["evaluation"])}

## Settings

{markdown_table(["setting", "value"], flatten(described["settings"]).items())}
## Origin

{markdown_table(["", "value"], origin.items())}"""


def _episodes(scores: dict[str, Any], evaluation: dict[str, Any]) -> str:
    accuracies = [
        [part, target, shot, f"{accuracy:.2f}"]
        for part in ("select", "test", "select, uneven queries", "test, uneven queries")
        for target, shots in scores.get(part, {}).items()
        for shot, accuracy in shots.items()
    ]
    return f"""Percent, in {evaluation["way"]}-way episodes with {evaluation["queries"]} queries a class.
The model was chosen on the `select` images, so those figures flatter it. None of them says how it does on other data.

{markdown_table(["images", "target", "shots", "accuracy"], accuracies) if accuracies else "Not measured."}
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
