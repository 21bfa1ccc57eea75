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


def model_card(described: dict[str, Any], format_name: str) -> str:
    steps, scores, evaluation = described["preprocessing"], described["scores"], described["evaluation"]
    accuracies = [
        [part, target, shot, f"{accuracy:.2f}"]
        for part in ("select", "test", "select, uneven queries", "test, uneven queries")
        for target, shots in scores.get(part, {}).items()
        for shot, accuracy in shots.items()
    ]
    origin = {key: value for key, value in flatten(described["origin"]).items() if key != "source_classes"}
    width = len(described["features"]) * described["architecture"]["width"]
    return f"""# CD-CLS feature extractor

A Vision Transformer that turns an image into {width} features for few-shot
classification. Its CLS token joins at block {described["block"]}. The terms of the backbone and of the source
images apply to these weights.

## Use

```python
{_USAGE[format_name]}
```

Convert an image to RGB, resize it to {steps["resize"]} × {steps["resize"]} (Pillow's bilinear filter), crop
the central {steps["image_size"]} × {steps["image_size"]}, divide by 255, subtract {list(steps["mean"])} and
divide by {list(steps["std"])}. Of images with more than 8 bits, {steps["sixteen_bit_grey"]}.

## Accuracy

Percent, in {evaluation["way"]}-way episodes with {evaluation["queries"]} queries a class. The model was chosen
on the `select` images, so those figures flatter it. None of them says how it does on other data.

{markdown_table(["images", "target", "shots", "accuracy"], accuracies) if accuracies else "Not measured."}
{markdown_text(scores.get("summary", ""))}

## Settings

{markdown_table(["setting", "value"], flatten(described["settings"]).items())}
## Origin

{markdown_table(["", "value"], origin.items())}"""
