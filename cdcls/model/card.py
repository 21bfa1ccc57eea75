"""What an export says of itself: its origin, scores and preprocessing, and the model card that shows them."""

from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ConfigDict, Field

from cdcls.data.episodes import Accuracies, Accuracy, accuracy_text
from cdcls.data.scale import Scale
from cdcls.markup import markdown_table, markdown_text
from cdcls.schema import flatten
from cdcls.settings import EvaluationSettings

if TYPE_CHECKING:
    from cdcls.model.export import Export


class _Section(BaseModel):
    """A part of `cdcls.json`. It is written with the keys that it was given, also those that no field names."""

    model_config = ConfigDict(extra="allow", validate_by_name=True, serialize_by_alias=True)

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_unset=True)


class Origin(_Section):
    """A study's trial, or a backbone's name. A plain backbone that was never exported has neither."""

    study: str | None = None
    study_id: str | None = None
    trial: int | None = None
    name: str | None = None
    kind: str | None = None
    versions: dict[str, str] = {}
    source_images: int = 0
    source_classes: list[str] = []
    backbone: str | None = None
    fit: dict[str, str | int] | None = None  # of a classifier: the release, the number of images and the seed

    def __bool__(self) -> bool:
        return bool(self.model_fields_set)


class EpisodeScores(_Section):
    select: Accuracies = {}
    test: Accuracies = {}
    select_uneven: Accuracies = Field(default={}, alias="select, uneven queries")
    test_uneven: Accuracies = Field(default={}, alias="test, uneven queries")
    score: float | None = None
    last_cls_score: float | None = Field(default=None, alias="score, last CLS token")
    intervals: list[Accuracy] = []  # on the test images
    summary: str = ""


class ClassifierScores(_Section):
    """The estimate of `cdcls fit`."""

    balanced_accuracy: float
    low: float
    high: float
    labels: list[str]
    recall: dict[str, float]
    confusion: list[list[int]]


class Preprocessing(_Section):
    orientation: str
    transparency: str
    resize: int
    interpolation: str
    image_size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    sixteen_bit_grey: str
    scale: Scale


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


def model_card(export: "Export", format_name: str) -> str:
    architecture, classes, scores = export.backbone.architecture, export.classes, export.scores
    described = export.description()  # which holds no local paths
    origin = {key: value for key, value in flatten(described["origin"]).items() if key != "source_classes"}
    job = f"sorts an image into {len(classes)} classes" if classes else f"turns an image into {export.width} features"
    return f"""# Image {"classifier" if classes else "feature extractor"}

A Vision Transformer that {job}. {_backbone(Origin(**described["origin"]), described["settings"])}
It has {architecture.depth} blocks of width {architecture.width}, and patches of {architecture.patch_size} px.
Its CLS token joins at block {export.block}.{_pools(export)}
The terms of the backbone and of the images that it learned from apply to these weights.

## Use

```python
{(_CLASSIFIER_USAGE if classes else _USAGE)[format_name]}
```

## Preprocessing

{_preprocessing(export.preprocessing)}

## Accuracy

{_estimate(scores) if isinstance(scores, ClassifierScores) else _episodes(scores, export.evaluation)}

## Settings

{markdown_table(["setting", "value"], _settings(export.origin, described["settings"]).items())}
## Origin

{markdown_table(["", "value"], origin.items())}"""


def _backbone(origin: Origin, settings: dict[str, Any]) -> str:
    if origin.backbone:
        return f"Its backbone is {markdown_text(origin.backbone)}, with its weights unchanged."
    if origin.study is None:
        return "The name of its backbone was not recorded."
    # Where a study gave only weights, the name is the default and says nothing.
    name = settings["backbone"]["weights"] or settings["backbone"]["name"]
    trained = "trained further" if settings["train"]["epochs"] else "not trained further"
    return f"Its backbone is {markdown_text(name)}, {trained} in the study {markdown_text(origin.study)}."


def _pools(export: "Export") -> str:
    """What it holds of unlabelled images."""
    pools = [f"{len(pool.tensors['pool']):,} of {markdown_text(target)}" for target, pool in export.pools.items()]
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


def _settings(origin: Origin, nested: dict[str, Any]) -> dict[str, Any]:
    """The settings that made the model. Without a study there was no training, and its defaults would mislead."""
    settings = flatten(nested)
    if origin.study is not None:
        return settings
    used = ("features.", "adapt.method", "adapt.penalty", "adapt.standardize", "train.precision")
    return {key: value for key, value in settings.items() if key.startswith(used)}


def _preprocessing(steps: Preprocessing) -> str:
    resized, size = steps.resize, steps.image_size
    margin = round((resized - size) / 2)
    crop = f" Crop {size} × {size}, from {margin} px below and right of its top left corner." if margin else ""
    return f"""`cdcls` does all of this itself. Another program has to do the same, in this order:

1. Turn the image upright by its EXIF orientation, as Pillow's `ImageOps.exif_transpose` does.
2. Bring it to 8 bits. Of images with more than 8 bits, {steps.sixteen_bit_grey}.
   That range becomes 0..255, rounded, and values outside it are clipped. For DICOM, take the modality's units without
   a window, and invert MONOCHROME1.
3. Composite transparency onto white, and convert to RGB in that channel order. Grey gives three equal channels.
4. Resize it to {resized} × {resized} whatever its proportions, with Pillow's bilinear filter, which
   antialiases.{crop}
5. Divide by 255, subtract {list(steps.mean)} and divide by {list(steps.std)}."""


def _episodes(scores: EpisodeScores, evaluation: EvaluationSettings) -> str:
    quoted = {(each.target, each.shot): accuracy_text(each.accuracy, each.low, each.high) for each in scores.intervals}
    parts = {
        "test": scores.test,
        "select": scores.select,
        "test, uneven queries": scores.test_uneven,
        "select, uneven queries": scores.select_uneven,
    }
    rows: list[list[Any]] = [["test", "mean", "", quoted[None, None]]] if (None, None) in quoted else []
    for part, accuracies in parts.items():
        for target, shots in accuracies.items():
            for shot, accuracy in shots.items():
                with_interval = quoted.get((target, shot)) if part == "test" else None
                rows.append([part, target, shot, with_interval or accuracy_text(accuracy, None, None)])
    return f"""In {evaluation.way}-way episodes with {evaluation.queries} queries a class.
In brackets, the 95% interval for other images of the same kind.
The model was chosen on the `select` images, so those figures flatter it. None of them says how it does on other data.

{markdown_table(["images", "target", "shots", "accuracy"], rows) if rows else "Not measured."}
{markdown_text(scores.summary)}"""


def _estimate(scores: ClassifierScores) -> str:
    rows = [
        [name, sum(counts), f"{scores.recall[name]:.1f}"]
        for name, counts in zip(scores.labels, scores.confusion, strict=True)
    ]
    return f"""Balanced accuracy {scores.balanced_accuracy:.1f}%, by nested cross-validation.
Its 95% interval, {scores.low:.1f} to {scores.high:.1f}, holds for new images of the same kind. The probabilities
are in the order below, and are calibrated for classes that are equally common.

{markdown_table(["class", "images", "recall"], rows)}"""
