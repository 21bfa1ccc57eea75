"""The commands that make a classifier, and label images with one."""

import json
import logging
import os
import shlex
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Context, Option

from cdcls.cli import options as o
from cdcls.cli.console import print_json, printable, text_table
from cdcls.cli.evaluate import confusion_text
from cdcls.errors import InputError, counted, first_few
from cdcls.markup import csv_table
from cdcls.settings import Precision
from cdcls.storage import atomic_write, refuse_address, require_empty_folder, require_writable

log = logging.getLogger(__name__)


# `cdcls fit`: a classifier on a frozen backbone's features, chosen by cross-validation and exported.

_MOST_IN_A_MATRIX = 40  # classes


@o.reads_data
def fit(
    context: Context,
    data: Annotated[str, Argument(help="Labelled images: a folder per class, or a label file.")],
    out: Annotated[Path, Option(help="A new folder for the classifier.")],
    model: Annotated[str, Option(help="An export, a checkpoint file, or a backbone's name.")] = "facebook/dinov2-small",
    image_size: o.ImageSize = None,
    crop: Annotated[Literal["center", "whole"], Option(help="center cuts 6.5% off each side.")] = "whole",
    views: o.Views = None,
    blocks: Annotated[str | None, Option(help="Read these, as in last4 or 6,12. Default: choose.")] = None,
    parts: Annotated[str | None, Option(help="Read these of each block, as in cls,mean. Default: choose.")] = None,
    unlabelled: o.Unlabelled = None,
    neighbours: Annotated[
        int | None, Option(min=0, help="Mix features with so many nearest unlabelled images'. Default: choose 0 or 10.")
    ] = None,
    seed: Annotated[int, Option(min=0, help="Random seed of the folds.")] = 0,
    backbone: o.BackboneName = None,
    precision: Annotated[Precision, Option(help="The precision in which images are embedded.")] = "fp32",
    device: o.Device = None,
    skip_small_classes: o.SkipSmall = False,
    ignore_near_copies: Annotated[
        bool, Option("--ignore-near-copies", help="Let images that pass for near copies fall into different folds.")
    ] = False,
    part: Annotated[
        Literal["test", "all"], Option(help="test: estimate on the groups that --model has not met. all: on all.")
    ] = "test",
    force: Annotated[bool, Option("--force", help="Replace the classifier in --out, once the new is whole.")] = False,
    as_json: o.Json = False,
) -> None:
    """Make a classifier from your images, and estimate its accuracy on new ones."""
    _check_out(out, force)
    dataset = o.read_dataset(context, data)

    import numpy as np

    from cdcls import hardware
    from cdcls.fitting import fit_classifier, named
    from cdcls.model import write_export

    hardware.keep_freed_memory()
    export, encoder = o.load_encoder(context, model)
    fixed = o.given(context, ("blocks", "parts", "neighbours"))
    pool = o.read_unlabelled(context, dataset, [(dataset, np.arange(len(dataset)))])
    classifier, result = fit_classifier(
        named(export, model), encoder, dataset, fixed, seed, not ignore_near_copies, part == "all", pool
    )
    with atomic_write(out.resolve(), replace_folder=force) as draft:
        write_export(classifier, draft)
    if as_json:
        for caution in result["cautions"]:
            log.warning("%s", caution)
        print_json({"path": str(out)} | result)
    else:
        print(printable(_text(result, out)))


def _check_out(out: Path, force: bool) -> None:
    """Fail now, and not after the work, if the classifier cannot be written to `out`."""
    if not _holds_classifier(out):
        require_empty_folder(out)
    elif not force:
        raise InputError(f"{out} holds a classifier already. Replace it with --force, or choose another --out.")
    require_writable(out)


def _holds_classifier(folder: Path) -> bool:
    try:
        return bool(json.loads((folder / "cdcls.json").read_bytes())["classes"])
    except (OSError, ValueError, KeyError):
        return False


def _text(result: dict[str, Any], out: Path) -> str:
    """What `cdcls fit` prints. The answer comes last, so that it stays in view."""
    blocks = [confusion_text(result) if result["classes"] <= _MOST_IN_A_MATRIX else _weakest_classes(result)]
    if rows := [[row["least_score"], f"{row['kept']:.0f}%", f"{row['accuracy']:.1f}%"] for row in result["confidence"]]:
        blocks.append(text_table(["score at least", "share of images", "accuracy on those"], rows))
    if rows := [[row["label"], row["predicted"], f"{row['score']:.2f}", row["path"]] for row in result["mislabelled"]]:
        table = text_table(["label", "looks like", "score", "image"], rows[:10])
        blocks.append(f"Most likely to be mislabelled:\n{table}")
    blocks += [f"Caution: {caution}" for caution in result["cautions"]]
    settings = result["settings"]
    read = {name: settings[f"features.{name}"] for name in ("blocks", "parts")}
    shown = {name: ",".join(map(str, value)) if isinstance(value, list) else value for name, value in read.items()}
    mixed = f" --neighbours {settings['features.neighbours']}" if settings["features.neighbours"] else ""
    blocks.append(
        f"From {result['images']:,} images of {result['classes']} classes, chose the head {settings['adapt.method']} "
        f"with penalty {settings['adapt.penalty']:g}, and the features --blocks {shown['blocks']} --parts "
        f"{shown['parts']}{mixed}.\n"
        f"Balanced accuracy on new images of the same kind: {result['balanced_accuracy']:.1f}% (95% interval "
        f"{result['low']:.1f} to {result['high']:.1f}). Plain accuracy: {result['accuracy']:.1f}%.\n"
        f"Use it with: cdcls predict {shlex.quote(str(out))} IMAGE_OR_FOLDER"
    )
    return "\n\n".join(blocks)


def _weakest_classes(result: dict[str, Any]) -> str:
    weakest = sorted(result["recall"].items(), key=lambda item: item[1])[:10]
    table = text_table(["class", "recall"], [[name, f"{recall:.1f}"] for name, recall in weakest])
    return f"The classes with the lowest recall (--json has all, and the confusion matrix):\n{table}"


# `cdcls predict`: labelling new images with a fitted classifier, or from a few labelled examples.


@o.reads_data
def predict(
    context: Context,
    model: o.Model,
    inputs: Annotated[list[str], Argument(metavar="IMAGE_OR_FOLDER...", help="The images to label.")],
    support: Annotated[str | None, Option(help="Labelled examples. A classifier needs none.")] = None,
    unknown: Annotated[
        str | None, Option(metavar="LABEL", help="The label for images that are unlike all training images.")
    ] = None,
    method: o.MethodChoice = None,
    normalize: o.Normalize = None,
    penalty: o.Penalty = None,
    standardize: o.Standardize = None,
    cls: o.Cls = None,
    steps: o.Steps = None,
    lr: o.Lr = None,
    cls_lr: o.ClsLr = None,
    blocks: o.Blocks = None,
    parts: o.Parts = None,
    views: o.Views = None,
    crop: o.Crop = None,
    unlabelled: o.Unlabelled = None,
    neighbours: o.NeighbourCount = None,
    backbone: o.BackboneName = None,
    image_size: o.ImageSize = None,
    precision: o.PrecisionChoice = None,
    device: o.Device = None,
    skip_unreadable: o.SkipUnreadable = False,
    as_json: o.Json = False,
) -> None:
    """Label images with a classifier, or from a few examples of each class. Prints CSV: path,label,score,familiar."""
    if unknown is not None and support is not None:
        raise InputError("--unknown needs a classifier. Make one with `cdcls fit`, and leave out --support.")
    context.params["group_column"] = "none"
    examples = None if support is None else o.read_dataset(context, support)
    paths = _readable_images(inputs, skip_unreadable)

    from cdcls.fewshot.classifier import fit_support
    from cdcls.fewshot.evaluate_model import encoder_for

    export, encoder = o.load_encoder(context, model)
    if examples is None:
        classifier, classes = o.as_classifier(context, encoder), export.classes
        if unknown is not None and classifier.familiarity is None:
            raise InputError(f"{model} is from an earlier cdcls, and cannot tell what is unfamiliar. Fit it again.")
        probabilities, familiar = classifier.classify(paths)
    else:
        classes, familiar = examples.classes, None
        pool = o.read_unlabelled(context, examples, [])
        encoder = encoder_for(encoder, export, examples, pool, neighbours)
        probabilities = fit_support(encoder, examples, method).predict_proba(paths)
    found = [
        {
            "path": path,
            "label": classes[row.argmax()],
            "score": float(row.max()),
            "familiar": None if familiar is None else bool(familiar[number]),
            "probabilities": dict(zip(classes, row.tolist(), strict=True)),
        }
        for number, (path, row) in enumerate(zip(paths, probabilities, strict=True))
    ]
    for each in found:
        if each["familiar"] is False and unknown is not None:
            each["label"] = unknown
    if as_json:
        print_json({"labels": classes, "calibrated": examples is None, "predictions": found})
    else:
        shown = {True: "true", False: "false", None: ""}
        rows = [(each["path"], each["label"], f"{each['score']:.4f}", shown[each["familiar"]]) for each in found]
        _print_csv(csv_table(["path", "label", "score", "familiar"], rows))


def _print_csv(table: str) -> None:
    # A carriage return stays: it is quoted, and spreadsheets have such labels.
    shown = "\r".join(printable(part) for part in table.split("\r"))
    if shown != table:
        log.warning("Control characters in names are printed as ?. With --json the names are exact.")
    print(shown, end="")


def _readable_images(inputs: list[str], skip_unreadable: bool) -> list[str]:
    from cdcls.data.layouts import walk_images
    from cdcls.data.scan import scan_files

    for given in inputs:
        refuse_address(given)
    paths = [path for given in inputs for path in (walk_images(given) if os.path.isdir(given) else [given])]
    scans = scan_files([os.path.abspath(path) for path in paths], inputs[0])
    problems = [f"{path}: {scan.problem}" for path, scan in zip(paths, scans, strict=True) if scan.problem]
    listed = f"{counted(len(problems), 'image')} cannot be read:\n  " + first_few(problems, 10, "\n  ")
    if problems and not skip_unreadable:
        raise InputError(f"{listed}\nFix them, or leave them out with --skip-unreadable.")
    if problems:
        log.warning("%s", listed)
    if len(problems) == len(paths):
        raise InputError(f"There is no image in {first_few(inputs)}. Give image files, or folders that hold some.")
    return [path for path, scan in zip(paths, scans, strict=True) if not scan.problem]
